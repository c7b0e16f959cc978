/* A client is libcurl's multi interface on a libuv loop, with the connections that it keeps open.
 * It has no thread: whichever thread holds it runs the loop. So TLS and copying spread over the
 * workers' cores, and nothing runs between calls. */
#ifndef LDR_STORAGE_REMOTE_CLIENT_H
#define LDR_STORAGE_REMOTE_CLIENT_H

#include "host/storage/remote/curl.h"

#include <uv.h>

typedef struct ldr_client {
    uv_loop_t loop;
    uv_timer_t curl_timer, tick;
    CURLM *multi;
    struct ldr_client *next_idle;
} ldr_client;

ldr_status ldr_client_new(ldr_client **client, ldr_error *error);
/* Lets libcurl handle what has happened. If nothing has, waits for it, a few milliseconds at most.
 */
void ldr_client_turn(ldr_client *client);
/* Its transfers must have been removed. */
void ldr_client_free(ldr_client *client);

#endif
