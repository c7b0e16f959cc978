/* What a client asks a server for. The server has another folder, environment and numbering of
 * GPUs, so whatever depends on those is settled here. */
#ifndef LDR_API_ATTACH_REQUEST_H
#define LDR_API_ATTACH_REQUEST_H

#include "host/options/settings.h"

typedef struct ldr_attach_request {
    json_t *body;
    const char *path; /* as given, or a hub name's folder; NULL with the `name` option */
    /* The current folder and a slash, if that was put before a relative path; else NULL. */
    const char *prefix;
} ldr_attach_request;

/* Strings go in `arena`. Free the body after a failure too. */
ldr_status ldr_attach_request_make(const char *path, const ldr_options *options,
                                   const ldr_settings *settings, ldr_arena *arena,
                                   ldr_attach_request *request, ldr_error *error);

/* Makes the paths in a message of the server's relative again, as they were given. */
void ldr_attach_request_restore_paths(const ldr_attach_request *request, char *message);

#endif
