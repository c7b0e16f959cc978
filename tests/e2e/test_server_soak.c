/* Sixteen clients load, attach and unload at once, LOADER_SOAK_ROUNDS times each. */
#include "tests/support/server.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CLIENTS = 16, MODELS = 6, NAMES = 10, DEFAULT_ROUNDS = 10 };
/* The allocator's arenas fill by chance, each up to the most that its threads held at once. */
enum { HEAP_SLACK_KIB = 8 << 10 };

static uint64_t digests[MODELS];

static long stated_rounds(void) {
    const char *rounds = getenv("LOADER_SOAK_ROUNDS");
    return rounds ? strtol(rounds, NULL, 10) : DEFAULT_ROUNDS;
}

static void run_round(uint64_t *random) {
    char path[16], name[16], target[32];
    int model = (int)random_between(random, 0, MODELS - 1);
    snprintf(path, sizeof path, "m%d", model);
    snprintf(name, sizeof name, "n%d", (int)random_between(random, 0, NAMES - 1));
    snprintf(target, sizeof target, "/v1/models/%s", name);
    http_answer answer = put_model(name, path, "");
    ck_assert_msg(answer.status == 200 || answer.status == 409, "%s", answer.text);
    ldr_weights *weights = attach(path, "device=cpu");
    int status = http("DELETE", target, NULL).status;
    ck_assert(status == 200 || status == 404);
    ck_assert(digest_of(weights) == digests[model]);
    snprintf(target, sizeof target, "/v1/models/%s",
             ldr_info_text(ldr_weights_info(weights), "server.name", name));
    http("DELETE", target, NULL);
    ldr_weights_free(weights);
}

static void run_clients(long rounds, uint64_t seed) {
    pid_t clients[CLIENTS];
    for (int i = 0; i < CLIENTS; i++) {
        if ((clients[i] = fork()) != 0)
            continue;
        uint64_t random = seed * CLIENTS + (uint64_t)i;
        for (long round = 0; round < rounds; round++)
            run_round(&random);
        _exit(0);
    }
    for (int i = 0; i < CLIENTS; i++) {
        int status = -1;
        waitpid(clients[i], &status, 0);
        ck_assert_int_eq(status, 0);
    }
    wait_until(metric("clients") == 0);
    ck_assert_int_eq(metric("memory_bytes{device=\"cpu\"}"), 0);
}

static int count_in(pid_t process, const char *folder) {
    DIR *listing = opendir(text_of("/proc/%d/%s", process, folder));
    ck_assert_ptr_nonnull(listing);
    int count = 0;
    for (const struct dirent *found; (found = readdir(listing));)
        count += found->d_name[0] != '.';
    closedir(listing);
    return count;
}

static long figure_of(const char *command) {
    return strtol(run_command("%s", command).out, NULL, 10);
}

static long heap_kib(pid_t process) {
    return figure_of(text_of("sed -n 's/^RssAnon://p' /proc/%d/status", process));
}

START_TEST(descriptors_and_memory_stay_flat) {
    for (int i = 0; i < MODELS; i++) {
        write_small_model(text_of("m%d", i), (uint64_t)i + 1);
        digests[i] = expected_digest(text_of("m%d", i), "device=cpu");
    }
    pid_t server = start_server("--device cpu");
    int descriptors = count_in(server, "fd");
    long rounds = stated_rounds();
    run_clients(rounds / 5 + 1, 1);
    long warm = heap_kib(server);
    run_clients(rounds, 2);
    wait_until(count_in(server, "fd") <= descriptors);
    wait_until(figure_of(text_of("grep -c memfd: /proc/%d/maps", server)) == 0);
    long last = heap_kib(server);
    printf("%ld rounds from each of %d clients, %ld loads: descriptors %d to %d, heap %ld to %ld "
           "KiB\n",
           rounds, CLIENTS, (long)metric("loads_total{result=\"loaded\"}"), descriptors,
           count_in(server, "fd"), warm, last);
#ifndef LDR_SANITIZED /* which keeps freed memory, and checks for leaks at the server's exit */
    ck_assert_int_le(last, warm + HEAP_SLACK_KIB);
#endif
    stop_server(server);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_set_timeout(tests, 120 + (double)stated_rounds());
    tcase_add_test(tests, descriptors_and_memory_stay_flat);
}
