/* Start-up, the current context, injected failures, counts and the check for leaks. */
#include "tests/gpu/simulator/simulator.hpp"

#include <cstdarg>
#include <cstdlib>
#include <cstring>
#include <fcntl.h>
#include <sstream>
#include <unistd.h>

constexpr int EXIT_FAULT = 70;
static thread_local std::vector<CUcontext> context_stack;
static thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static bool started;

/* Once it has started it is never destroyed, because other libraries may call in while the process
 * exits. One that did not start is unloaded. */
Driver &driver() {
    static Driver *const state = new Driver;
    return *state;
}

void fault(const char *format, ...) {
    char message[500];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "simulated driver: %s\n", message);
    if (!driver().folder.empty()) {
        int log = open((driver().folder + "/faults").c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
        dprintf(log, "%s: %s\n", program_invocation_short_name, message);
    }
    _exit(EXIT_FAULT);
}

std::vector<std::string> split(const std::string &text, char separator) {
    std::vector<std::string> items;
    std::istringstream stream(text);
    for (std::string item; std::getline(stream, item, separator);)
        items.push_back(item);
    return items;
}

uint64_t parse_size(const std::string &text) {
    static const std::map<std::string, double> units = {
        {"", 1},     {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30},
        {"KB", 1e3}, {"MB", 1e6},     {"GB", 1e9}};
    char *unit = nullptr;
    double number = strtod(text.c_str(), &unit);
    REQUIRE(unit != text.c_str() && number >= 0 && number < 0x1p50 && units.count(unit),
            "\"%s\" is not a size such as 24GiB", text.c_str());
    return (uint64_t)(number * units.at(unit));
}

/* "CALL[@ORDINAL]:N[+|!]": the Nth such call fails. With + each one after it does too, and with !
 * every later call in its context. */
static Injection parse_injection(const std::string &text) {
    Injection injection;
    size_t at = text.find('@'), colon = text.find(':');
    if (text.empty())
        return injection;
    REQUIRE(colon != std::string::npos, "\"%s\" is not CALL[@ORDINAL]:N[+|!]", text.c_str());
    injection.call = text.substr(0, std::min(at, colon));
    if (at < colon)
        injection.ordinal = (int)strtol(&text[at + 1], nullptr, 10);
    injection.countdown = strtol(&text[colon + 1], nullptr, 10);
    injection.repeats = text.back() == '+';
    injection.sticky = text.back() == '!';
    return injection;
}

static void drop_work(CUcontext context) {
    for (auto &entry : driver().streams)
        if (entry.second->context == context)
            entry.second->work.clear();
}

void count_on(CUcontext context, const std::string &name, size_t amount) {
    driver().counters[name] += (long)amount;
    driver().counters[name + "@" + std::to_string(context->ordinal)] += (long)amount;
}

/* The calls that end another thread's capture, unless this thread is in the relaxed mode. */
static bool breaks_capture(const std::string &name, CUcontext context) {
    for (const char *unsafe :
         {"cuMemAlloc", "cuMemFree", "cuMemHostRegister", "cuMemHostUnregister", "cuMemcpyDtoH",
          "cuModuleLoadData", "cuModuleUnload", "cuStreamSynchronize", "cuEventSynchronize"})
        if (name == unsafe)
            return context && context->capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return false;
}

static bool fails_now(const char *symbol, CUcontext context) {
    std::string name(symbol, strcspn(symbol, "_"));
    Injection &injection = driver().injection;
    driver().counters[name]++;
    driver().counters["captures broken"] += breaks_capture(name, context);
    if ((injection.call != "*" && injection.call != name) ||
        (injection.ordinal >= 0 && (!context || context->ordinal != injection.ordinal)))
        return false;
    injection.countdown--;
    bool fails = injection.countdown == 0 || (injection.repeats && injection.countdown < 0);
    driver().counters["failures"] += fails;
    if (fails && injection.sticky && context) {
        context->broken = true;
        drop_work(context);
    }
    return fails;
}

Call::Call(const char *name, bool needs_context, CUresult failure) : guard(driver().lock) {
    if (driver().started_in != getpid()) {
        result = CUDA_ERROR_NOT_INITIALIZED;
        return;
    }
    context = context_stack.empty() ? nullptr : context_stack.back();
    REQUIRE(!needs_context || (context && context->retained), "%s with no current context", name);
    if (fails_now(name, context))
        result = failure;
    if (needs_context && context->broken)
        result = CUDA_ERROR_ILLEGAL_ADDRESS;
}

/* The driver is down while the simulation's folder has a file of this name. Like a real one, it
 * repeats that answer until it is unloaded. */
static bool is_down() {
    static bool down = false;
    const char *folder = getenv("LOADER_SIMULATED_STATE");
    down |= !started && folder && access((std::string(folder) + "/down").c_str(), F_OK) == 0;
    return down;
}

CUresult cuInit(unsigned int flags) {
    if (is_down())
        return CUDA_ERROR_SYSTEM_NOT_READY;
    Driver &state = driver();
    std::lock_guard<std::mutex> guard(state.lock);
    REQUIRE(flags == 0, "cuInit with flags");
    if (state.started_in)
        return state.started_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
    const char *sizes = getenv("LOADER_SIMULATED_GPUS"), *folder = getenv("LOADER_SIMULATED_STATE");
    REQUIRE(sizes && folder, "start this program with tests/gpu/simulate");
    state.folder = folder;
    const char *injection = getenv("LOADER_SIMULATED_FAIL");
    if (injection && state.injection.call.empty())
        state.injection = parse_injection(injection);
    CUresult result = fails_now(__func__, nullptr) ? CUDA_ERROR_UNKNOWN : find_gpus(sizes);
    started = result == CUDA_SUCCESS;
    if (started)
        state.started_in = getpid();
    return result;
}

int driver_version() {
    const char *stated = getenv("LOADER_SIMULATED_VERSION");
    return stated ? (int)strtol(stated, nullptr, 10) : CUDA_VERSION;
}

CUresult cuDriverGetVersion(int *version) {
    *version = driver_version();
    return CUDA_SUCCESS;
}

static CUresult describe(CUresult result, const char **name, const char **text) {
    const std::map<CUresult, std::pair<const char *, const char *>> known = {
        {CUDA_ERROR_INVALID_VALUE, {"CUDA_ERROR_INVALID_VALUE", "invalid argument"}},
        {CUDA_ERROR_OUT_OF_MEMORY, {"CUDA_ERROR_OUT_OF_MEMORY", "out of memory"}},
        {CUDA_ERROR_NOT_INITIALIZED, {"CUDA_ERROR_NOT_INITIALIZED", "initialization error"}},
        {CUDA_ERROR_NOT_SUPPORTED, {"CUDA_ERROR_NOT_SUPPORTED", "operation not supported"}},
        {CUDA_ERROR_INVALID_DEVICE, {"CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"}},
        {CUDA_ERROR_SYSTEM_NOT_READY, {"CUDA_ERROR_SYSTEM_NOT_READY", "system not ready"}},
        {CUDA_ERROR_DEVICE_UNAVAILABLE, {"CUDA_ERROR_DEVICE_UNAVAILABLE", "device unavailable"}},
        {CUDA_ERROR_ILLEGAL_ADDRESS, {"CUDA_ERROR_ILLEGAL_ADDRESS", "illegal memory access"}},
        {CUDA_ERROR_UNKNOWN, {"CUDA_ERROR_UNKNOWN", "injected failure"}}};
    auto found = known.find(result);
    *name = found == known.end() ? nullptr : found->second.first;
    *text = found == known.end() ? nullptr : found->second.second;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult result, const char **name) {
    const char *text = nullptr;
    return describe(result, name, &text);
}

CUresult cuGetErrorString(CUresult result, const char **text) {
    const char *name = nullptr;
    return describe(result, &name, text);
}

/* A push fails only if the context is gone, and then its work and its resources are gone too. */
CUresult cuCtxPushCurrent_v2(CUcontext context) {
    ALWAYS_RUNS(false);
    REQUIRE(context && context->retained, "a context is pushed that is not retained");
    if (call.result == CUDA_SUCCESS && !context->lost) {
        context_stack.push_back(context);
        return CUDA_SUCCESS;
    }
    context->lost = true;
    drop_work(context);
    return CUDA_ERROR_UNKNOWN;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    ALWAYS_RUNS(true);
    *context = call.context;
    context_stack.pop_back();
    return call.result;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    BEGIN(false, CUDA_ERROR_UNKNOWN);
    *context = call.context;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
}

/* Contexts, modules and one pinned range may last for the process, and are not counted. */
static std::string live_resources() {
    const Driver &state = driver();
    size_t streams = 0, queued = 0;
    for (const auto &entry : state.streams) {
        streams += !entry.second->destroyed;
        queued += entry.second->work.size();
    }
    const std::pair<size_t, const char *> counts[] = {
        {state.mappings.size(), "allocations"},
        {state.reservations.size(), "reservations"},
        {state.handles.size(), "handles"},
        {state.pins.size() > 1 ? state.pins.size() : 0, "pinned ranges"},
        {state.events.size(), "events"},
        {streams, "streams"},
        {queued, "queued operations"}};
    std::string list;
    for (const auto &count : counts)
        if (count.first > 0)
            list += (list.empty() ? "" : ", ") + std::to_string(count.first) + " " + count.second;
    return list;
}

__attribute__((destructor)) static void check_for_leaks() {
    if (!started)
        delete &driver();
    if (!started || driver().started_in != getpid())
        return;
    std::lock_guard<std::mutex> guard(driver().lock);
    for (const auto &counter : driver().counters)
        if (getenv("LOADER_SIMULATED_COUNTS") && counter.second != 0)
            dprintf(STDERR_FILENO, "%-32s %ld\n", counter.first.c_str(), counter.second);
    for (const CUctx_st &gpu : driver().gpus)
        if (gpu.lost)
            return;
    std::string leaks = live_resources();
    if (!leaks.empty()) {
        fflush(nullptr);
        fault("leaked at exit: %s", leaks.c_str());
    }
}

extern "C" void ldr_simulated_fail(const char *injection) {
    std::lock_guard<std::mutex> guard(driver().lock);
    driver().injection = parse_injection(injection);
}

extern "C" void ldr_simulated_capture(int ordinal) {
    std::lock_guard<std::mutex> guard(driver().lock);
    for (CUctx_st &gpu : driver().gpus)
        gpu.capturing = gpu.ordinal == ordinal;
}

extern "C" long ldr_simulated_count(const char *name) {
    std::lock_guard<std::mutex> guard(driver().lock);
    return driver().counters[name];
}
