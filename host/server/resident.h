/* A load's way from the queue to being freed. */
#ifndef LDR_SERVER_RESIDENT_H
#define LDR_SERVER_RESIDENT_H

#include "host/server/state.h"

/* Queues a load. NULL when memory runs out. */
resident *resident_new(server_state *server, const recipe *wish);
/* Starts whichever loads can be placed or run now. */
void residents_advance(server_state *server);

/* Cancels a load that no request waits for, or frees one that has no name and no client. */
void resident_release_if_unused(resident *model);
/* Takes the names off a load that has no job running, and frees it. */
void resident_discard(resident *model);

/* False if a cast made values infinite. */
bool resident_is_exact(const resident *model);
/* Its name or else its path, for the log. */
const char *resident_label(const resident *model);

#endif
