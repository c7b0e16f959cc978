/* Accounts for memory, and makes room for a load by evicting idle models. */
#ifndef LDR_SERVER_ADMISSION_H
#define LDR_SERVER_ADMISSION_H

#include "host/server/state.h"

/* Memory that is being freed does not count: no load starts until it is gone. */
holdings admission_holdings(const server_state *server);

/* Evicts the idle model that was used least recently, of those with memory on a device that
 * `slots` marks (NULL for any). False if there is none. */
bool admission_evict_oldest(server_state *server, const bool *slots);

/* Makes room for a load that has been placed. If it cannot fit, nothing is evicted. */
ldr_status admission_admit(resident *model, ldr_error *error);

/* Adds to a refusal what holds the memory that the load could not have. */
void admission_explain(const resident *model, ldr_error *error);

#endif
