/* Simulated GPUs for C tests. docs/gpu.md describes the simulated driver. */
#ifndef TESTS_SUPPORT_GPUS_H
#define TESTS_SUPPORT_GPUS_H

#include <check.h>
#include <stdbool.h>

/* False in a CPU-only build. Ask in add_tests, and leave out or skip what needs GPUs. */
bool can_simulate_gpus(void);

/* Gives this test, and every program that it starts, GPUs of these sizes: "1GiB,256MiB". Call it in
 * the test, before anything looks for a GPU. A leak or a misuse of the driver fails the process. */
void simulate_gpus(const char *sizes);
/* Starts it afresh in this process, unless the library still holds it. */
void reload_simulated_driver(void);

/* simulate_gpus, unless LOADER_TEST_DRIVER=system asks for the machine's own driver and GPUs. */
void use_gpus(const char *simulated_sizes);
/* Adds a test that calls simulate_gpus, or says that it is skipped if that driver is asked for. */
void add_simulated_test(TCase *tests, const TTest *test);
void add_simulated_loop_test(TCase *tests, const TTest *test, int count);
void say_skipped(const TTest *test, const char *why);

/* "CALL[@ORDINAL]:N[+]" fails the Nth such call from now, and with + all later ones. With ! in
 * place of +, its context fails from then on. CALL is a name such as cuMemAlloc, or * for any; ""
 * ends the failures. Other programs take the same text in LOADER_SIMULATED_FAIL. */
void simulated_fail(const char *injection);
/* Has the embedding program capture a graph on that GPU; -1 ends that. */
void simulated_capture(int ordinal);
/* A total for this process: a call's name, or one of the counts that docs/gpu.md lists. */
long simulated_count(const char *name);

#endif
