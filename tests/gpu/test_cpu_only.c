/* A build without CUDA. This links that build's half of device/, so it runs in every build. */
#include "host/device/device.h"
#include "host/device/upload.h"
#include "tests/support/support.h"

START_TEST(a_cpu_only_build_says_so) {
    ldr_block block;
    ldr_uploader *uploader;
    ck_assert_int_eq(ldr_gpu_count(&test_error), 0);
    assert_contains(test_error.message, "built without CUDA");
    assert_fails(ldr_block_allocate(0, 1, false, &block, &test_error), LDR_ERROR_DEVICE,
                 "built without CUDA");
    assert_fails(ldr_uploader_new(NULL, 1, 1, &uploader, &test_error), LDR_ERROR_DEVICE,
                 "built without CUDA");
    assert_ok(ldr_block_allocate(LDR_HOST, 1, false, &block, &test_error));
    ldr_block_free(&block);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, a_cpu_only_build_says_so);
}
