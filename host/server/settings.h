/* The server's own settings: the `serve` object of the configuration, and the flags of that name.
 */
#ifndef LDR_SERVER_SETTINGS_H
#define LDR_SERVER_SETTINGS_H

#include "host/base/error.h"

#include <jansson.h>

typedef struct server_settings {
    const char *socket, *metrics_listen;
    unsigned socket_mode;
    unsigned max_connections, max_clients, max_loads, max_models, max_request_bytes;
    unsigned idle_timeout; /* seconds */
    json_t *preload;       /* name: body; may be NULL */
} server_settings;

/* The settings borrow from `stated`, whose numbers may also be texts. */
ldr_status server_settings_read(json_t *stated, server_settings *settings, ldr_error *error);

#endif
