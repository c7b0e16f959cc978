#include "host/base/checked.h"
#include "host/device/device.h"
#include "host/device/host_limits.h"
#include "tests/support/support.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

static const uint64_t sizes[] = {0, 1, 5000, 2 * LDR_MIB, 5 * LDR_MIB + 1};

START_TEST(blocks_are_aligned_and_writable) {
    ldr_block block;
    assert_ok(ldr_block_allocate(LDR_HOST, sizes[_i], false, &block, &test_error));
    ck_assert_uint_eq(block.bytes, sizes[_i]);
    ck_assert_ptr_nonnull(block.data);
    ck_assert_uint_eq((uintptr_t)block.data % (sizes[_i] < 2 * LDR_MIB ? 256 : 2 * LDR_MIB), 0);
    memset(block.data, 7, block.bytes);
    assert_fails(ldr_block_seal(&block, &test_error), LDR_ERROR_USAGE,
                 "not allocated to be shared");
    ldr_block_free(&block);
    ldr_block_free(&block);
}
END_TEST

START_TEST(shared_blocks_are_sealed_and_copied_on_write) {
    ldr_block owner, first, second;
    int descriptor;
    uint64_t bytes = sizes[_i];
    assert_ok(ldr_block_allocate(LDR_HOST, bytes, true, &owner, &test_error));
    const void *address = memset(owner.data, 7, bytes);
    assert_fails(ldr_block_share(&owner, &descriptor, &test_error), LDR_ERROR_USAGE, "sealed");
    assert_ok(ldr_block_seal(&owner, &test_error));
    ck_assert_ptr_eq(owner.data, address);
    assert_ok(ldr_block_share(&owner, &descriptor, &test_error));
    ck_assert(write(descriptor, "x", 1) < 0 && ftruncate(descriptor, 0) < 0);
    ck_assert(mmap(NULL, 1, PROT_WRITE, MAP_SHARED, descriptor, 0) == MAP_FAILED);
    assert_ok(ldr_block_attach(LDR_HOST, bytes, descriptor, &first, &test_error));
    ck_assert(memcmp(first.data, owner.data, bytes) == 0);
    memset(first.data, 8, bytes);
    memset(owner.data, 9, bytes);
    ldr_block_free(&owner);
    assert_ok(ldr_block_attach(LDR_HOST, bytes, descriptor, &second, &test_error));
    close(descriptor);
    ck_assert(!memchr(second.data, 8, bytes) && !memchr(second.data, 9, bytes));
    ck_assert(bytes == 0 || ((char *)second.data)[bytes - 1] == 7);
    ldr_block_free(&first);
    ldr_block_free(&second);
}
END_TEST

START_TEST(unsealed_or_short_memory_is_not_attached) {
    ldr_block owner, attached;
    int descriptor = memfd_create("loose", 0);
    ck_assert_int_eq(ftruncate(descriptor, 4096), 0);
    assert_fails(ldr_block_attach(LDR_HOST, 1, descriptor, &attached, &test_error), LDR_ERROR_IO,
                 "not sealed");
    assert_ok(ldr_block_allocate(LDR_HOST, 1, true, &owner, &test_error));
    assert_ok(ldr_block_seal(&owner, &test_error));
    assert_ok(ldr_block_share(&owner, &descriptor, &test_error));
    assert_fails(ldr_block_attach(LDR_HOST, LDR_MIB, descriptor, &attached, &test_error),
                 LDR_ERROR_IO, "1.00 MiB is expected");
    ck_assert_ptr_null(attached.data);
    ldr_block_free(&owner);
}
END_TEST

START_TEST(too_large_a_block_fails_with_figures) {
    ldr_block block;
    assert_fails(ldr_block_allocate(LDR_HOST, 1024 * 1024 * LDR_GIB, true, &block, &test_error),
                 LDR_ERROR_MEMORY, "is free now");
    assert_fails(ldr_block_allocate(LDR_HOST, UINT64_MAX, false, &block, &test_error),
                 LDR_ERROR_MEMORY, "no device holds");
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){LDR_MIB, LDR_MIB});
    assert_fails(ldr_block_allocate(LDR_HOST, 2 * LDR_MIB, true, &block, &test_error),
                 LDR_ERROR_MEMORY, "ulimit -f");
}
END_TEST

static uint64_t free_with(const char *groups, const char *mounts) {
    write_text("root/proc/meminfo", "MemFree: 1 kB\nMemAvailable:   1000 kB\nSwapFree: 2 kB\n");
    write_text("root/proc/self/cgroup", groups);
    write_text("root/proc/self/mountinfo", mounts);
    ldr_host_limits limits = ldr_host_limits_under("root");
    ck_assert_uint_eq(limits.free_swap_bytes, 2048);
    return limits.free_bytes;
}

START_TEST(the_tightest_cgroup_v2_parent_sets_the_limit) {
    const char *mounts = "21 1 8:1 / / rw - ext4 /dev/a rw\n"
                         "30 21 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";
    ck_assert_uint_eq(free_with("0::/a/b\n", mounts), 1024000);
    write_text("root/cg/a/b/memory.max", "max\n");
    write_text("root/cg/a/memory.max", "9000\n");
    write_text("root/cg/a/memory.current", "8000\n");
    write_text("root/cg/a/memory.stat", "file 7000\nshmem 3500\ninactive_file 3000\n"
                                        "active_file 500\n");
    ck_assert_uint_eq(free_with("0::/a/b\n", mounts), 4500);
    ck_assert_uint_eq(free_with("0::/other\n", mounts), 1024000);
    write_text("root/cg/memory.max", "100\n");
    ck_assert_uint_eq(free_with("0::/a/b\n", mounts), 100);
    write_text("root/cg/memory.current", "101\n");
    ck_assert_uint_eq(free_with("0::/\n", mounts), 0);
}
END_TEST

START_TEST(memory_high_limits_as_memory_max_does) {
    const char *mounts = "30 21 0:26 / /cg rw - cgroup2 cgroup2 rw\n";
    write_text("root/cg/a/memory.max", "max\n");
    write_text("root/cg/a/memory.high", "7000\n");
    write_text("root/cg/a/memory.current", "1000\n");
    ck_assert_uint_eq(free_with("0::/a\n", mounts), 6000);
    write_text("root/cg/a/memory.max", "5000\n");
    ck_assert_uint_eq(free_with("0::/a\n", mounts), 4000);
    write_text("root/cg/a/memory.high", "max\n");
    ck_assert_uint_eq(free_with("0::/a\n", mounts), 4000);
}
END_TEST

START_TEST(a_container_sees_its_cgroup_v1_at_the_mount_point) {
    const char *groups = "5:cpu,cpuacct:/elsewhere\n4:memory:/docker/ab/job\n0::/\n";
    const char *mounts = "30 21 0:26 /docker/ab /cg/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
                         "31 21 0:27 /docker/a /cg/wrong ro - cgroup cgroup rw,memory\n"
                         "32 21 0:27 /docker/ab /cg/memory ro - cgroup cgroup rw,memory\n"
                         "damaged - \n";
    write_text("root/cg/cpu/memory.limit_in_bytes", "1\n");
    write_text("root/cg/wrong/memory.limit_in_bytes", "1\n");
    write_text("root/cg/memory/job/memory.limit_in_bytes", "9223372036854771712\n");
    write_text("root/cg/memory/memory.limit_in_bytes", "9000\n");
    write_text("root/cg/memory/memory.usage_in_bytes", "8000\n");
    write_text("root/cg/memory/memory.stat",
               "inactive_file 1\ntotal_inactive_file 2000\ntotal_active_file 200\n");
    ck_assert_uint_eq(free_with(groups, mounts), 3200);
    ck_assert_uint_gt(ldr_host_limits_under("nowhere").free_bytes, LDR_MIB);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, blocks_are_aligned_and_writable, 0, LDR_COUNT(sizes));
    tcase_add_loop_test(tests, shared_blocks_are_sealed_and_copied_on_write, 0, LDR_COUNT(sizes));
    tcase_add_test(tests, unsealed_or_short_memory_is_not_attached);
    tcase_add_test(tests, too_large_a_block_fails_with_figures);
    tcase_add_test(tests, the_tightest_cgroup_v2_parent_sets_the_limit);
    tcase_add_test(tests, memory_high_limits_as_memory_max_does);
    tcase_add_test(tests, a_container_sees_its_cgroup_v1_at_the_mount_point);
}
