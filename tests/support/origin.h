/* A web server on the loopback, with no help from the library. It serves the current folder:
 *
 *     /PATH                  as plain files, without index pages
 *     /hub, as HF_ENDPOINT   the folder NAME as the repository org/NAME
 *     /s3, as an endpoint    the folder NAME as the bucket NAME, in pages of three keys
 *
 * A hook sees each request first, and may spoil the answer. */
#ifndef TESTS_SUPPORT_ORIGIN_H
#define TESTS_SUPPORT_ORIGIN_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define ORIGIN_COMMIT "0123456789abcdef0123456789abcdef01234567"

typedef struct origin_exchange {
    struct origin *origin;
    int number;         /* of the request, from 1 */
    char request[8192]; /* all of it */
    char path[2048];    /* unescaped, and without the query */
    char query[2048];
    bool ranged; /* a hook may change the range, and the answer then announces that one */
    uint64_t first, last;

    /* For the hook to set. With a status, `headers` and `body` are the whole answer. */
    int status;
    char headers[2048], body[2048];
    uint64_t cut_after; /* bytes of a file, before the connection is reset */
    bool stalls;        /* there it falls silent instead */
    bool closes;        /* or hangs up in good order */
    bool versionless, chunked;
    bool old;     /* an answer that is no file is of HTTP/1.0 */
    bool damaged; /* every bit of the body is flipped */
    bool bare;    /* the hub's revision lists names alone, as some mirrors' does */
    int delay_milliseconds;
    uint64_t bytes_per_second;
} origin_exchange;

typedef void origin_hook(origin_exchange *exchange);

/* In memory that the server's process shares. */
typedef struct origin {
    char url[32]; /* http://127.0.0.1:PORT */
    char log[32]; /* the file that gets every request, if it logs */
    int port;
    atomic_int requests, connections;
    atomic_uint_fast64_t sent; /* bytes of files */
    atomic_int stage;          /* for a test and its hook */
} origin;

/* Starts it in a process that ends with this one. `address` is of the loopback. It aborts on
 * failure. */
origin *start_origin(const char *address, origin_hook *hook, bool logs);

/* For hooks: a whole answer. `headers` is a format for lines that end in \r\n. */
__attribute__((format(printf, 4, 5))) void answer_with(origin_exchange *exchange, int status,
                                                       const char *body, const char *headers, ...);

#endif
