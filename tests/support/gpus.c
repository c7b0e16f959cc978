#include "tests/support/gpus.h"

#include "host/base/text.h"
#include "tests/support/support.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static void *simulator;

bool can_simulate_gpus(void) {
#ifdef TEST_HAS_CUDA
    return true;
#else
    return false;
#endif
}

/* Once it is loaded, the library's own dlopen of that name finds it. */
static void load_simulator(void) {
    simulator = dlopen(built("simulator/libcuda.so.1"), RTLD_NOW);
    ck_assert_msg(simulator, "%s", dlerror());
}

void reload_simulated_driver(void) {
    dlclose(simulator);
    load_simulator();
}

void simulate_gpus(const char *sizes) {
    char state[PATH_MAX];
    const char *folder = mkdtemp(text_of(".gpus-XXXXXX")), *search = getenv("LD_LIBRARY_PATH");
    ck_assert(folder && realpath(folder, state));
    setenv("LOADER_SIMULATED_STATE", state, 1);
    setenv("LOADER_SIMULATED_GPUS", sizes, 1);
    setenv("LD_LIBRARY_PATH",
           search ? text_of("%s:%s", built("simulator"), search) : built("simulator"), 1);
    unsetenv("CUDA_VISIBLE_DEVICES");
    load_simulator();
}

static bool wants_system_driver(void) {
    const char *driver = getenv("LOADER_TEST_DRIVER");
    return driver && ldr_equal(driver, "system");
}

void use_gpus(const char *simulated_sizes) {
    if (!wants_system_driver())
        simulate_gpus(simulated_sizes);
}

void say_skipped(const TTest *test, const char *why) {
    printf("skipped: %s: %s\n", test->name, why);
    fflush(stdout);
}

void add_simulated_loop_test(TCase *tests, const TTest *test, int count) {
    if (wants_system_driver())
        say_skipped(test, "it steers the simulated driver");
    else
        tcase_add_loop_test(tests, test, 0, count);
}

void add_simulated_test(TCase *tests, const TTest *test) {
    add_simulated_loop_test(tests, test, 1);
}

static void *control(const char *name) {
    void *function = simulator ? dlsym(simulator, name) : NULL;
    if (!function)
        ck_abort_msg("%s needs simulate_gpus", name);
    return function;
}

void simulated_fail(const char *injection) {
    ((void (*)(const char *))control("ldr_simulated_fail"))(injection);
}

void simulated_capture(int ordinal) {
    ((void (*)(int))control("ldr_simulated_capture"))(ordinal);
}

long simulated_count(const char *name) {
    return ((long (*)(const char *))control("ldr_simulated_count"))(name);
}
