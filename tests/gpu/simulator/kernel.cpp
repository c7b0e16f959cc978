/* Runs the real copy.cu as C++, with one fiber per thread. A fiber runs until it ends or reaches a
 * barrier, so without the barrier it reads shared memory that the others have not written. */
#include "tests/gpu/simulator/simulator.hpp"

#include <cinttypes>
#include <cmath>
#include <cstring>
#include <ucontext.h>

/* The driver's lock is held throughout, so plain globals serve. */
static struct { unsigned x; } blockIdx, threadIdx;
static CUcontext running_in;

/* The allocation that the last read or write touched. */
struct Window {
    uint64_t address, bytes;
    char *backing;
};
static Window windows[2];

__attribute__((noinline)) static void move_window(uint64_t address, size_t bytes, bool writing) {
    REQUIRE(address % bytes == 0, "the kernel accesses %zu bytes at the misaligned %#" PRIx64,
            bytes, address);
    const Mapping &mapping = mapping_for(running_in, address, bytes, writing);
    windows[writing] = {mapping.address, mapping.bytes, mapping.allocation->backing};
}

static inline char *translate(uint64_t address, size_t bytes, bool writing) {
    const Window &window = windows[writing];
    if (address % bytes || address < window.address ||
        address - window.address + bytes > window.bytes)
        move_window(address, bytes, writing);
    return window.backing + (address - window.address);
}

template <typename To, typename From> static inline To same_bits(const From &from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <typename T> static inline T load_global(uint64_t address) {
    T value;
    memcpy(&value, translate(address, sizeof value, false), sizeof value);
    return value;
}

template <typename T> static inline void store_global(uint64_t address, T value) {
    memcpy(translate(address, sizeof value, true), &value, sizeof value);
}

static void set_global_bits(uint64_t address, uint32_t bits) {
    store_global(address, load_global<uint32_t>(address) | bits);
}

static void wait_at_barrier();

/* A GPU's arithmetic gives this one NaN, whatever went in. */
static inline float gpu_result(float value) {
    return std::isnan(value) ? same_bits<float>(0x7fffffffU) : value;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,bugprone-suspicious-include) */
#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __shared__ static
#define __syncthreads wait_at_barrier
#define __fadd_rn(a, b) gpu_result((a) + (b))
#define __fmul_rn(a, b) gpu_result((a) * (b))
#define __fmaf_rn(a, b, c) gpu_result(fmaf(a, b, c))
#define __uint_as_float same_bits<float>
#define __float_as_uint same_bits<uint32_t>
#include "kernels/cuda/copy.cu"
/* NOLINTEND(bugprone-reserved-identifier,bugprone-suspicious-include) */

/* The compiler's own jumps cost a few nanoseconds, where swapcontext costs two system calls, and
 * the sanitizers do not intercept them. */
struct Fiber {
    void *resume_at[5];
    bool at_barrier;
    /* Of an odd size, so that the fibers' frames do not fall in the same cache sets. */
    alignas(16) char stack[(64 << 10) + 320];
};

/* Callers must assume that these change every register and every global. */
#if __has_attribute(noipa)
#define OPAQUE __attribute__((noipa))
#else
#define OPAQUE __attribute__((noinline))
#endif

static Fiber fibers[LDR_CUDA_THREADS];
static void *scheduler[5];
static const ldr_cuda_batch *argument_now;

OPAQUE static void jump_to(void **target) {
    __builtin_longjmp(target, 1);
}

OPAQUE static void switch_to(void **target, void **saved) {
    if (__builtin_setjmp(saved) == 0)
        jump_to(target);
}

static void yield(bool at_barrier) {
    fibers[threadIdx.x].at_barrier = at_barrier;
    switch_to(scheduler, fibers[threadIdx.x].resume_at);
}

__attribute__((unused)) static void wait_at_barrier() {
    yield(true);
}

static void fiber_main() {
    for (;;) {
        yield(false);
        ldr_copy_batch(*argument_now);
    }
}

OPAQUE static void start_fiber(Fiber &fiber) {
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    makecontext(&start, fiber_main, 0);
    if (__builtin_setjmp(scheduler) == 0)
        setcontext(&start);
}

/* Threads take turns in one order in even blocks and in the other in odd ones. */
static void run_block(unsigned threads) {
    for (unsigned waiting = threads; waiting > 0;) {
        waiting = 0;
        for (unsigned turn = 0; turn < threads; turn++) {
            threadIdx.x = blockIdx.x % 2 ? threads - 1 - turn : turn;
            switch_to(fibers[threadIdx.x].resume_at, scheduler);
            waiting += fibers[threadIdx.x].at_barrier;
        }
        REQUIRE(waiting == 0 || waiting == threads, "only %u of %u threads reach a barrier",
                waiting, threads);
    }
}

static void run_grid(CUcontext context, unsigned blocks, unsigned threads,
                     const ldr_cuda_batch &argument) {
    if (!running_in)
        for (threadIdx.x = 0; threadIdx.x < LDR_CUDA_THREADS; threadIdx.x++)
            start_fiber(fibers[threadIdx.x]);
    running_in = context;
    argument_now = &argument;
    windows[0] = windows[1] = {};
    for (blockIdx.x = blocks; blockIdx.x-- > 0;)
        run_block(threads);
}

std::function<void()> kernel_launch(CUcontext context, unsigned blocks, unsigned threads,
                                    const void *argument) {
    return [=, batch = *(const ldr_cuda_batch *)argument] {
        run_grid(context, blocks, threads, batch);
    };
}
