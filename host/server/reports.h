/* The API's answers. Those that give JSON give NULL when memory runs out. */
#ifndef LDR_SERVER_REPORTS_H
#define LDR_SERVER_REPORTS_H

#include "host/server/state.h"

#include <stdio.h>

json_t *report_error(const ldr_error *error);
/* Without the password and the query that a URL may have. Null for NULL. */
json_t *report_path(const json_t *path);
/* The report of loaded weights, and the list of their tensors. */
ldr_status report_weights(const ldr_weights *weights, json_t **report, json_t **tensors,
                          ldr_error *error);

/* "loading", "ready" or "failed". */
const char *entry_state(const entry *named);
/* With `in_full`, the load's report and its tensors too. */
json_t *report_entry(const server_state *server, const entry *named, bool in_full);
json_t *report_models(const server_state *server);

/* In Prometheus's text format. */
void write_metrics(const server_state *server, size_t connections, FILE *out);

#endif
