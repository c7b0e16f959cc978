/* A `loader serve` of the test's own, at "socket" in the test's folder, and clients of it. */
#ifndef TESTS_SUPPORT_SERVER_H
#define TESTS_SUPPORT_SERVER_H

#include "host/json/info.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <sys/types.h>

/* Starts it with the test's folder as its root and these further flags, logging to "server.log",
 * and waits until it answers. It dies with the test. */
pid_t start_server(const char *flags);
/* Asserts that SIGTERM ends it with status 0, and so without a sanitizer's report. */
void stop_server(pid_t server);

/* Waits until the condition holds; after a minute the test fails. */
#define wait_until(condition)                                        \
    for (int waited = 0; !(condition); waited++) {                   \
        ck_assert_msg(waited < 30000, "never held: %s", #condition); \
        pause_briefly();                                             \
    }
void pause_briefly(void);

/* -1 if no one listens. */
int connect_to_server(void);
void send_text(int connection, const char *text);
/* Sends a request that ends its connection. `body` may be NULL. */
int start_http(const char *method, const char *target, const char *body);

/* Lasts until the thread's next reply. */
typedef struct http_answer {
    int status; /* 0 if the connection closed without an answer */
    const char *text, *body;
    json_t *json;
} http_answer;

/* Reads to the connection's end, and closes it. */
http_answer finish_http(int connection);
http_answer http(const char *method, const char *target, const char *body);
/* PUTs {"path": path, MORE}. */
http_answer put_model(const char *name, const char *path, const char *more);

/* A value in an answer, by a dotted path: -1 or "" if it is absent. */
int64_t number_in(http_answer answer, const char *path);
const char *text_in(http_answer answer, const char *path);
/* A sample of /metrics, named without "loader_": -1 if it is absent. */
int64_t metric(const char *name);

/* Options are "KEY=VALUE KEY=VALUE". Errors go to test_error. */
ldr_options *options_of(const char *options);
ldr_status try_attach(const char *path, const char *options, ldr_weights **weights);
ldr_weights *attach(const char *path, const char *options);

/* A hash of every name, type, shape and byte. */
uint64_t digest_of(const ldr_weights *weights);
/* That of a load with no server. */
uint64_t expected_digest(const char *path, const char *options);
/* Attaches, checks every byte against that, and gives the number of the load. */
int64_t check_attached(const char *path, const char *options);

/* A small model in which the seed decides every value. */
void write_small_model(const char *folder, uint64_t seed);
/* A LoRA that fits it. */
void write_small_adapter(const char *folder);
/* Zeros in a sparse file, which loads raw and takes long enough to be interrupted. */
void write_sparse_model(const char *file, uint64_t bytes);

#endif
