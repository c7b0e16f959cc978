/* What the tests of URLs share. */
#ifndef TESTS_SUPPORT_REMOTE_H
#define TESTS_SUPPORT_REMOTE_H

#include "tests/support/loading.h"
#include "tests/support/origin.h"
#include "tests/support/server.h"

/* Starts an origin at 127.0.0.1, and points HF_ENDPOINT and AWS_ENDPOINT_URL at it. The machine's
 * own tokens, credentials, caches and proxies are put out of reach. Waits between retries are a
 * tenth of the usual. */
origin *start_services(origin_hook *hook);

enum { BY_HTTP, BY_HUB, BY_S3, URL_KINDS };
/* That of a file or a folder below the current one. */
const char *url_of(const origin *server, int kind, const char *path);

/* In three shards of some megabytes, so that a load takes several workers and windows. */
void write_larger_model(const char *folder, uint64_t seed);
/* A request that reads weights, not a header. */
bool asks_for_weights(const origin_exchange *exchange);

/* Asserts that both give the same weights. */
void assert_loads_as(const char *url, const char *path, const char *settings);
ldr_status load_status(const char *url, const char *settings);

#endif
