/* The client's half of the attach protocol. */
#ifndef LDR_ATTACH_CLIENT_H
#define LDR_ATTACH_CLIENT_H

#include "host/attach/stream.h"
#include "host/base/progress.h"

/* What a server answered. */
typedef struct ldr_wire_answer {
    ldr_wire_reader reader; /* with the connection, which is 0 if there is none, and descriptors */
    json_t *warnings;       /* a list of texts, after a failure too */
    json_t *server, *weights;
} ldr_wire_answer;

/* Sends the request to the server at `socket_path` and waits for the weights. The server's error
 * becomes this call's. Free the answer after a failure too. */
ldr_status ldr_wire_ask(const char *socket_path, const json_t *request, ldr_progress *progress,
                        ldr_wire_answer *answer, ldr_error *error);
void ldr_wire_answer_free(ldr_wire_answer *answer);

/* Drop *message after a failure too. */
ldr_status ldr_wire_parse(const char *line, size_t length, json_t **message, ldr_error *error);

/* One request without a body to the server's HTTP API. Drop *result after a failure too. */
ldr_status ldr_wire_call(const char *socket_path, const char *method, const char *target,
                         json_t **result, ldr_error *error);

#endif
