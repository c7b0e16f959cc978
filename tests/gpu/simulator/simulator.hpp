/* A stand-in for libcuda.so.1 that tests indexing, order and clean-up. It says nothing about speed
 * or about a real driver. Where a real driver may tolerate a mistake, this one ends the process. */
#ifndef TESTS_GPU_SIMULATOR_HPP
#define TESTS_GPU_SIMULATOR_HPP

#include <cuda.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

constexpr uint64_t GRANULARITY = 2 << 20;

/* Memory of one GPU, counted against it in every process for as long as `descriptor` or a copy of
 * it is open anywhere. */
struct Allocation {
    int physical = 0;
    int descriptor = -1;
    uint64_t bytes = 0;
    char *backing = nullptr;
    bool exportable = false;
    Allocation() = default;
    Allocation(const Allocation &) = delete;
    ~Allocation();
};

struct Card {
    uint64_t capacity = 0;
    int architecture = 90;
    CUcomputemode mode = CU_COMPUTEMODE_DEFAULT;
    bool taken = false; /* by a process outside the simulation */
};

/* A visible GPU, which is also its primary context. */
struct CUctx_st {
    int ordinal = 0, physical = 0;
    int retained = 0;
    int exclusive_lock = -1;
    bool lost = false;
    bool broken = false;    /* by a sticky error: every later call in it fails */
    bool capturing = false; /* the embedding program captures a graph */
    std::vector<std::shared_ptr<Allocation>> overhead;
};

/* Work waits here until something that the caller does requires it to have run. */
struct CUstream_st {
    CUcontext context = nullptr;
    bool blocking = false, destroyed = false;
    uint64_t completed = 0;
    std::deque<std::function<void()>> work;
};

struct CUevent_st {
    CUcontext context = nullptr;
    std::shared_ptr<CUstream_st> stream;
    uint64_t position = 0;
};

/* Device addresses are reserved in the host's address space with no access, and `allocation` holds
 * their bytes elsewhere. */
struct Mapping {
    uint64_t address, bytes;
    std::shared_ptr<Allocation> allocation;
    bool readable, writable, from_malloc;
};

struct Pin {
    uint64_t bytes;
    CUcontext only_for; /* null if portable */
};

struct Injection {
    std::string call; /* "*" for any */
    int ordinal = -1;
    long countdown = 0;
    bool repeats = false, sticky = false;
};

struct Driver {
    std::mutex lock;
    int started_in = 0;
    std::string folder; /* shared by the processes of one simulation */
    std::vector<Card> cards;
    std::deque<CUctx_st> gpus;
    std::map<CUstream, std::shared_ptr<CUstream_st>> streams;
    std::map<CUevent, std::unique_ptr<CUevent_st>> events;
    std::map<uint64_t, Mapping> mappings;
    std::map<uint64_t, uint64_t> reservations;
    std::map<CUmemGenericAllocationHandle, std::shared_ptr<Allocation>> handles;
    std::map<uintptr_t, Pin> pins;
    Injection injection;
    std::map<std::string, long> counters;
};

Driver &driver();

/* Reports a mistake of the caller's, and ends the process. */
[[noreturn]] void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define REQUIRE(condition, ...) ((condition) ? (void)0 : fault(__VA_ARGS__))

/* One driver call: holds the lock, and decides whether the call fails. */
struct Call {
    std::unique_lock<std::mutex> guard;
    CUresult result = CUDA_SUCCESS;
    CUcontext context = nullptr;
    Call(const char *name, bool needs_context, CUresult failure);
};

/* A call that fails does nothing. */
#define BEGIN(needs_context, failure)            \
    Call call(__func__, needs_context, failure); \
    if (call.result != CUDA_SUCCESS)             \
    return call.result
#define IN_CONTEXT() BEGIN(true, CUDA_ERROR_UNKNOWN)
#define ALLOCATING() BEGIN(true, CUDA_ERROR_OUT_OF_MEMORY)
/* Waits and releases do their work even when they report a failure, as the real ones do when they
 * report that of an earlier call. They end with `return call.result`. */
#define ALWAYS_RUNS(needs_context)                          \
    Call call(__func__, needs_context, CUDA_ERROR_UNKNOWN); \
    if (call.result == CUDA_ERROR_NOT_INITIALIZED)          \
    return call.result

int driver_version();
/* Adds to NAME and to NAME@ORDINAL. */
void count_on(CUcontext context, const std::string &name, size_t amount);
CUresult find_gpus(const char *cards);

std::vector<std::string> split(const std::string &text, char separator);
uint64_t parse_size(const std::string &text);
uint64_t free_bytes_of(int physical);
/* Null if the GPU has no room. */
std::shared_ptr<Allocation> allocate_on(int physical, uint64_t bytes, bool exportable);
std::shared_ptr<Allocation> allocation_behind(int descriptor);

/* The mapping that holds the whole range, if the context may use it in that way. */
const Mapping &mapping_for(CUcontext context, uint64_t address, uint64_t bytes, bool writing);
char *backing_of(CUcontext context, uint64_t address, uint64_t bytes, bool writing);

CUstream_st &stream_in(CUcontext context, CUstream stream);
void enqueue(CUcontext context, CUstream stream, std::function<void()> work);
void run_streams(CUcontext context, bool blocking_only);

/* Copies the argument now, and gives the work that runs the grid. */
std::function<void()> kernel_launch(CUcontext context, unsigned blocks, unsigned threads,
                                    const void *argument);

#endif
