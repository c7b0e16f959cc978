/* What loads from URLs are measured against, and a server that is as slow as a cloud's. */
#include "host/base/checked.h"
#include "host/base/text.h"
#include "tests/bench/bench.h"
#include "tests/support/origin.h"

#include <curl/curl.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_CONNECTIONS = 256 };

/* One connection's equal share of the file. */
typedef struct range {
    const char *url;
    uint64_t next, end;
    char *memory;
    int file; /* where the bytes go instead, unless it is -1 */
} range;

static size_t store(char *bytes, size_t one, size_t length, void *context) {
    (void)one;
    range *part = context;
    if (length > part->end - part->next)
        return 0;
    if (part->file < 0)
        memcpy(part->memory + part->next, bytes, length);
    else if (pwrite(part->file, bytes, length, (off_t)part->next) != (ssize_t)length)
        return 0;
    part->next += length;
    return length;
}

static void *fetch(void *context) {
    range *part = context;
    char span[48];
    snprintf(span, sizeof span, "%" PRIu64 "-%" PRIu64, part->next, part->end - 1);
    CURL *easy = curl_easy_init();
    curl_easy_setopt(easy, CURLOPT_URL, part->url);
    curl_easy_setopt(easy, CURLOPT_RANGE, span);
    curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, store);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, part);
    if (curl_easy_perform(easy) != CURLE_OK || part->next != part->end)
        die("cannot fetch %s", part->url);
    curl_easy_cleanup(easy);
    return NULL;
}

static void fetch_ranges(const char *url, uint64_t size, uint64_t connections, const char *path) {
    curl_global_init(CURL_GLOBAL_DEFAULT);
    double start = now();
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int file = path ? open(path, O_WRONLY | O_CREAT | O_TRUNC, 0666) : -1;
    if (memory == MAP_FAILED || (path && file < 0) || connections - 1 >= MOST_CONNECTIONS)
        die("cannot start");
    madvise(memory, size, MADV_HUGEPAGE);
    range parts[MOST_CONNECTIONS];
    pthread_t threads[MOST_CONNECTIONS];
    for (uint64_t i = 0; i < connections; i++) {
        parts[i] = (range){url, size * i / connections, size * (i + 1) / connections, memory, file};
        if (pthread_create(&threads[i], NULL, fetch, &parts[i]) != 0)
            die("cannot start a thread");
    }
    for (uint64_t i = 0; i < connections; i++)
        pthread_join(threads[i], NULL);
    printf("{\"seconds\": %.6f, \"bytes\": %" PRIu64 ", \"peak_bytes\": 0}\n", now() - start, size);
}

static void be_slow(origin_exchange *exchange) {
    exchange->delay_milliseconds = 50;
    exchange->bytes_per_second = 100000000;
}

int main(int argc, char **argv) {
    if (argc == 2 && ldr_equal(argv[1], "serve")) {
        puts(start_origin("127.0.0.1", be_slow, false)->url);
        fflush(stdout);
        while (getchar() != EOF)
            continue;
    } else if (argc >= 5 && ldr_equal(argv[1], "ranges")) {
        fetch_ranges(argv[2], strtoull(argv[3], NULL, 10), strtoull(argv[4], NULL, 10), argv[5]);
    } else {
        die("usage: bench-remote serve | ranges URL BYTES CONNECTIONS [FILE]");
    }
    return EXIT_SUCCESS;
}
