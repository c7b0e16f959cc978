/* A request's body, checked and put in the server's terms. These calls may block. */
#ifndef LDR_SERVER_RECIPE_H
#define LDR_SERVER_RECIPE_H

#include "host/server/memo.h"
#include "host/server/policy.h"

/* Its JSON never changes, so copies share it. */
typedef struct recipe {
    json_t *path;
    json_t *folder; /* with the tokenizer; two that link to the same weights share a load */
    json_t *options;
    json_t *identity; /* of the files, the plugin, and the options that shape the tensors */
    json_t *key;      /* with the options of placement and checking: equal keys share a load */
    bool remembered;  /* its files were not opened, being as they were for an earlier request */
    bool versioned;   /* otherwise an equal identity does not show that the files are unchanged */
    bool allow_overflow;
    bool states_budgets;
    bool devices[SERVER_SLOTS]; /* that it may be placed on */
} recipe;

/* Checks the body and opens its model, unless the memo says what that would find. `warnings` is a
 * list to add to. Free the recipe after a failure too. */
ldr_status recipe_read(server_policy *policy, memo *earlier, json_t *body, json_t *warnings,
                       recipe *result, ldr_error *error);
/* For a body with a name in place of a path: fails if it states a setting that what the name holds
 * does not have. `report` is that load's. It does not block. */
ldr_status recipe_check_held(const server_policy *policy, json_t *body, json_t *warnings,
                             const recipe *held, const json_t *report, ldr_error *error);
recipe recipe_copy(const recipe *original);
void recipe_free(recipe *self);

/* Opens the model for a shareable load. `budgets`, unless NULL, take the place of its devices. The
 * model adds to `warnings` for as long as it or its plan is used. */
ldr_status recipe_open(const recipe *self, const server_policy *policy, const char *budgets,
                       json_t *warnings, ldr_model **model, ldr_error *error);

#endif
