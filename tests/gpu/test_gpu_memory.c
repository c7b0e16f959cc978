/* Finding GPUs, and allocating and sharing their memory. */
#include "host/base/checked.h"
#include "host/device/cuda/driver.h"
#include "host/device/device.h"
#include "tests/gpu/child.h"
#include "tests/gpu/loads.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

START_TEST(all_memory_that_is_measured_can_be_allocated) {
    simulate_gpus("64MiB,32MiB");
    ck_assert_int_eq(ldr_gpu_count(NULL), 2);
    for (int shareable = 0; shareable < 2; shareable++) {
        ldr_block all, more;
        assert_ok(ldr_block_allocate(1, free_on(1) - LDR_BLOCK_GRANULARITY - 1, shareable, &all,
                                     &test_error));
        assert_fails(ldr_block_allocate(1, 3 * LDR_MIB, shareable, &more, &test_error),
                     LDR_ERROR_MEMORY, "cuda:1: cannot allocate 3.00 MiB, and 2.00 MiB is free");
        assert_ok(ldr_block_allocate(1, 0, shareable, &more, &test_error));
        ck_assert_uint_eq(free_on(1), 0);
        ldr_block_free(&all);
        ldr_block_free(&more);
        ck_assert_uint_eq(free_on(0) - free_on(1), 32 * LDR_MIB);
    }
    assert_fails(ldr_device_free_bytes(2, &(uint64_t){0}, &test_error), LDR_ERROR_DEVICE,
                 "no GPU cuda:2");
}
END_TEST

START_TEST(visible_devices_renumber_the_gpus) {
    ldr_gpu_uuid uuid;
    simulate_gpus("16MiB,32MiB,64MiB");
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    ck_assert_int_eq(ldr_gpu_count(&test_error), 0);
    assert_contains(test_error.message, "CUDA_VISIBLE_DEVICES");
    setenv("CUDA_VISIBLE_DEVICES", "2,GPU-5100,7,1", 1);
    ck_assert_int_eq(ldr_gpu_count(NULL), 2);
    ck_assert_uint_eq(free_on(0) - free_on(1), 48 * LDR_MIB);
    assert_ok(ldr_gpu_uuid_of(0, &uuid, &test_error));
    ck_assert_str_eq(uuid.text, "GPU-51020000-0000-0000-0000-000000000082");
}
END_TEST

START_TEST(an_old_driver_is_named) {
    simulate_gpus("16MiB");
    setenv("LOADER_SIMULATED_VERSION", "10020", 1);
    ck_assert_int_eq(ldr_gpu_count(&test_error), 0);
    assert_contains(test_error.message, "too old: it supports CUDA 10.2");
}
END_TEST

START_TEST(an_absent_driver_is_named) {
    ck_assert_int_eq(ldr_gpu_count(&test_error), 0);
    assert_contains(test_error.message, "no NVIDIA driver is installed");
}
END_TEST

static int use_after_fork(void *block) {
    ldr_block_free(block);
    return ldr_gpu_count(&test_error) != 0 || !strstr(test_error.message, "forked");
}

START_TEST(a_forked_child_is_told_why_it_has_no_gpu) {
    ldr_block block;
    use_gpus("16MiB");
    assert_ok(ldr_block_allocate(0, 100, false, &block, &test_error));
    ck_assert_int_eq(in_child(use_after_fork, &block), 0);
    ldr_block_free(&block);
}
END_TEST

START_TEST(the_callers_context_stays_current) {
    use_gpus("16MiB,16MiB");
    int last = ldr_gpu_count(NULL) - 1;
    __typeof__(cuCtxGetCurrent) *get_current =
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetCurrent");
    CUcontext current = NULL;
    const ldr_gpu *own = NULL;
    free_on(last);
    ck_assert(get_current(&current) == CUDA_SUCCESS && !current);
    assert_ok(ldr_gpu_enter(0, &own, &test_error));
    ldr_block block;
    assert_ok(ldr_block_allocate(last, 100, true, &block, &test_error));
    ldr_block_free(&block);
    ck_assert(get_current(&current) == CUDA_SUCCESS && current == own->context);
    ldr_gpu_leave();
}
END_TEST

START_TEST(a_range_off_its_gpu_is_refused) {
    ldr_block block;
    use_gpus("16MiB,16MiB");
    assert_ok(ldr_block_allocate(0, 100, false, &block, &test_error));
    assert_ok(ldr_device_check_range(0, block.data, 100, &test_error));
    assert_fails(ldr_device_check_range(0, &block, 1, &test_error), LDR_ERROR_USAGE,
                 "not GPU memory");
    assert_fails(ldr_device_check_range(0, block.data, 4096 * LDR_GIB, &test_error),
                 LDR_ERROR_USAGE, "not GPU memory");
    if (ldr_gpu_count(NULL) > 1)
        assert_fails(ldr_device_check_range(1, block.data, 100, &test_error), LDR_ERROR_USAGE,
                     "lies on cuda:0");
    ldr_block_free(&block);
}
END_TEST

/* The simulated cuMemFree does not wait, and work that runs on freed memory is a fault. */
START_TEST(freeing_waits_for_the_callers_kernels) {
    ldr_block block;
    CUstream stream;
    use_gpus("16MiB");
    assert_ok(ldr_block_allocate(0, LDR_MIB, _i, &block, &test_error));
    assert_ok(ldr_gpu_enter(0, NULL, &test_error));
    ck_assert(!ldr_cuda.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) &&
              !ldr_cuda.cuMemsetD8Async(ldr_cuda_address(block.data), 1, LDR_MIB, stream));
    ldr_block_free(&block);
    ck_assert(!ldr_cuda.cuStreamSynchronize(stream) && !ldr_cuda.cuStreamDestroy_v2(stream));
    ldr_gpu_leave();
}
END_TEST

START_TEST(a_descriptor_keeps_memory_counted) {
    ldr_block owner, attached;
    int descriptor;
    simulate_gpus("32MiB,32MiB");
    uint64_t before = free_on(0);
    assert_ok(ldr_block_allocate(0, 3 * LDR_MIB, true, &owner, &test_error));
    assert_ok(ldr_block_seal(&owner, &test_error));
    assert_ok(ldr_block_share(&owner, &descriptor, &test_error));
    ldr_block_free(&owner);
    ck_assert_uint_eq(free_on(0), before - 4 * LDR_MIB);
    assert_fails(ldr_block_attach(1, 3 * LDR_MIB, descriptor, &attached, &test_error),
                 LDR_ERROR_DEVICE, "cannot map");
    assert_fails(ldr_block_attach(0, 1, STDERR_FILENO, &attached, &test_error), LDR_ERROR_DEVICE,
                 "cannot import");
    assert_ok(ldr_block_attach(0, 3 * LDR_MIB, descriptor, &attached, &test_error));
    close(descriptor);
    ck_assert_uint_eq(free_on(0), before - 4 * LDR_MIB);
    ldr_block_free(&attached);
    ck_assert_uint_eq(free_on(0), before);
}
END_TEST

static int leak_a_block(void *unused) {
    static ldr_block block;
    (void)unused;
    close(STDERR_FILENO);
    return ldr_block_allocate(0, 1, false, &block, NULL);
}

static int touch_gpu_memory(void *unused) {
    static ldr_block block;
    (void)unused;
    signal(SIGSEGV, SIG_DFL);
    return ldr_block_allocate(0, 1, false, &block, NULL) || *(volatile char *)block.data;
}

START_TEST(the_simulator_catches_leaks_and_host_access) {
    simulate_gpus("16MiB");
    ck_assert_int_eq(in_child(leak_a_block, NULL), 70);
    ck_assert_int_eq(in_child(touch_gpu_memory, NULL), 128 + SIGSEGV);
}
END_TEST

/* Asked in a child: a driver that is loaded here would take the place of the simulated one. */
static int driver_is_installed(void *unused) {
    (void)unused;
    return dlopen("libcuda.so.1", RTLD_LAZY) != NULL;
}

void add_tests(TCase *tests) {
    tcase_add_test(tests, a_forked_child_is_told_why_it_has_no_gpu);
    tcase_add_test(tests, the_callers_context_stays_current);
    tcase_add_test(tests, a_range_off_its_gpu_is_refused);
    tcase_add_loop_test(tests, freeing_waits_for_the_callers_kernels, 0, 2);
    add_simulated_test(tests, all_memory_that_is_measured_can_be_allocated);
    add_simulated_test(tests, visible_devices_renumber_the_gpus);
    add_simulated_test(tests, an_old_driver_is_named);
    add_simulated_test(tests, a_descriptor_keeps_memory_counted);
    add_simulated_test(tests, the_simulator_catches_leaks_and_host_access);
    if (in_child(driver_is_installed, NULL))
        say_skipped(an_absent_driver_is_named, "a driver is installed");
    else
        tcase_add_test(tests, an_absent_driver_is_named);
}
