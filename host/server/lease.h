/* A client that attaches. Its connection is its hold on the model, which ends when it closes. */
#ifndef LDR_SERVER_LEASE_H
#define LDR_SERVER_LEASE_H

#include "host/server/state.h"

/* Requests the model and answers on `connection`. Calls `ended` once, perhaps before it returns,
 * when the connection is to be closed. */
void lease_start(server_state *server, int connection, int protocol, json_t *body, job_fn ended,
                 void *context);
/* Ends every lease. The clients' weights stay valid. */
void leases_end(server_state *server);
/* The process ids of a load's clients. */
json_t *leases_processes(const resident *model);

#endif
