/* The names of models. */
#ifndef LDR_SERVER_CATALOG_H
#define LDR_SERVER_CATALOG_H

#include "host/server/state.h"

/* NULL if there is none. */
entry *catalog_find(const server_state *server, const char *name);
/* Finds or adds the name. At the limit of names, it drops a failed or an idle model's. */
ldr_status catalog_add(server_state *server, const char *name, entry **named, ldr_error *error);
/* Gives a load a name of the server's choice, unless it has one or is about to. */
ldr_status catalog_ensure_name(resident *model, ldr_error *error);
/* Makes the name stand for a load that is ready, in place of any other. */
void catalog_bind(entry *named, resident *model);

/* Removes a name that no request refers to, and frees its load unless something else holds it. */
void catalog_remove(server_state *server, entry *named);
/* Removes the name if it has nothing left to show. */
void catalog_tidy(server_state *server, entry *named);
/* Takes all names off a load. */
void catalog_forget(const resident *model);

/* The first of a load's names, or NULL. */
const char *catalog_name_of(const resident *model);
bool catalog_is_pinned(const resident *model);
/* What the name was asked to hold, which may be spelled otherwise than its load. NULL without one.
 */
const recipe *catalog_recipe_of(const entry *named);

#endif
