/* A request opens its model, joins the load with the same key or starts one, and waits for it. */
#ifndef LDR_SERVER_REQUEST_H
#define LDR_SERVER_REQUEST_H

#include "host/server/state.h"

/* `name` is NULL for a client that attaches, and `owner` is NULL if no one waits. `done` is never
 * called before this returns. The body must not change afterwards. `started` may be NULL. */
ldr_status request_start(server_state *server, const char *name, json_t *body, request_done_fn done,
                         void *owner, request **started, ldr_error *error);
/* Ends a request now, with this error. Its load is cancelled unless others wait for it. */
void request_abandon(request *self, const ldr_error *error);
/* Abandons the requests for a name, or all if it is NULL. */
void requests_abandon(server_state *server, entry *named, const ldr_error *error);

/* Lets queued requests open, as far as the limits allow, and answers those that wait for a name. */
void requests_advance(server_state *server);
/* Tells the requests that wait for a load that it is ready or has failed. */
void requests_conclude(resident *model);

#endif
