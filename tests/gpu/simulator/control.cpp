/* Start-up, devices, contexts, injected failures and the check for leaks. */
#include "tests/gpu/simulator/simulator.hpp"

#include <cstdarg>
#include <cstdlib>
#include <cstring>
#include <fcntl.h>
#include <sstream>
#include <unistd.h>

constexpr int EXIT_FAULT = 70;
static thread_local std::vector<CUcontext> context_stack;

/* Never destroyed, because other libraries may call in while the process exits. */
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

static std::vector<std::string> split(const char *commas) {
    std::vector<std::string> items;
    std::istringstream stream(commas);
    for (std::string item; std::getline(stream, item, ',');)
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

/* "CALL[@ORDINAL]:N[+]": the Nth such call fails, and with + each one after it too. */
static Injection parse_injection(const std::string &text) {
    Injection injection;
    size_t at = text.find('@'), colon = text.find(':');
    if (text.empty())
        return injection;
    REQUIRE(colon != std::string::npos, "\"%s\" is not CALL[@ORDINAL]:N[+]", text.c_str());
    injection.call = text.substr(0, std::min(at, colon));
    if (at < colon)
        injection.ordinal = (int)strtol(&text[at + 1], nullptr, 10);
    injection.countdown = strtol(&text[colon + 1], nullptr, 10);
    injection.repeats = text.back() == '+';
    return injection;
}

static bool fails_now(const char *symbol, CUcontext context) {
    std::string name(symbol, strcspn(symbol, "_"));
    Injection &injection = driver().injection;
    driver().counters[name]++;
    if ((injection.call != "*" && injection.call != name) ||
        (injection.ordinal >= 0 && (!context || context->ordinal != injection.ordinal)))
        return false;
    injection.countdown--;
    bool fails = injection.countdown == 0 || (injection.repeats && injection.countdown < 0);
    driver().counters["failures"] += fails;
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
}

static CUuuid uuid_of(int physical) {
    CUuuid uuid = {};
    uuid.bytes[0] = 0x51;
    uuid.bytes[1] = (char)physical;
    uuid.bytes[15] = (char)(0x80 + physical);
    return uuid;
}

/* An index, or the start of a UUID. -1 if it is neither. */
static int physical_named(const std::string &name) {
    for (int physical = 0; physical < (int)driver().capacities.size(); physical++) {
        char uuid[48];
        snprintf(uuid, sizeof uuid, "GPU-51%02x0000-0000-0000-0000-0000000000%02x", physical & 0xff,
                 (0x80 + physical) & 0xff);
        if (name == std::to_string(physical) ||
            (name.size() >= 8 && strncmp(uuid, name.c_str(), name.size()) == 0))
            return physical;
    }
    return -1;
}

/* As in the real driver, the list ends at its first bad entry, and a repeat is an error. */
static CUresult choose_visible_gpus() {
    std::vector<std::string> names;
    if (const char *visible = getenv("CUDA_VISIBLE_DEVICES"))
        names = split(visible);
    else
        for (size_t i = 0; i < driver().capacities.size(); i++)
            names.push_back(std::to_string(i));
    driver().gpus.clear();
    for (const std::string &name : names) {
        CUctx_st gpu;
        gpu.ordinal = (int)driver().gpus.size();
        gpu.physical = physical_named(name);
        if (gpu.physical < 0)
            break;
        for (const CUctx_st &earlier : driver().gpus)
            if (earlier.physical == gpu.physical)
                return CUDA_ERROR_INVALID_DEVICE;
        driver().gpus.push_back(gpu);
    }
    return driver().gpus.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuInit(unsigned int flags) {
    Driver &state = driver();
    std::lock_guard<std::mutex> guard(state.lock);
    REQUIRE(flags == 0, "cuInit with flags");
    if (state.started_in)
        return state.started_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
    const char *sizes = getenv("LOADER_SIMULATED_GPUS"), *folder = getenv("LOADER_SIMULATED_STATE");
    REQUIRE(sizes && folder, "start this program with tests/gpu/simulate");
    state.folder = folder;
    state.capacities.clear();
    for (const std::string &size : split(sizes))
        state.capacities.push_back(parse_size(size));
    const char *injection = getenv("LOADER_SIMULATED_FAIL");
    if (injection && state.injection.call.empty())
        state.injection = parse_injection(injection);
    CUresult result = fails_now(__func__, nullptr) ? CUDA_ERROR_UNKNOWN : choose_visible_gpus();
    if (result == CUDA_SUCCESS)
        state.started_in = getpid();
    return result;
}

CUresult cuDriverGetVersion(int *version) {
    const char *stated = getenv("LOADER_SIMULATED_VERSION");
    *version = stated ? (int)strtol(stated, nullptr, 10) : CUDA_VERSION;
    return CUDA_SUCCESS;
}

static CUresult describe(CUresult result, const char **name, const char **text) {
    static const std::map<CUresult, std::pair<const char *, const char *>> known = {
        {CUDA_ERROR_INVALID_VALUE, {"CUDA_ERROR_INVALID_VALUE", "invalid argument"}},
        {CUDA_ERROR_OUT_OF_MEMORY, {"CUDA_ERROR_OUT_OF_MEMORY", "out of memory"}},
        {CUDA_ERROR_NOT_INITIALIZED, {"CUDA_ERROR_NOT_INITIALIZED", "initialization error"}},
        {CUDA_ERROR_NOT_SUPPORTED, {"CUDA_ERROR_NOT_SUPPORTED", "operation not supported"}},
        {CUDA_ERROR_INVALID_DEVICE, {"CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"}},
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

static CUctx_st &gpu_of(CUdevice device) {
    REQUIRE(device >= 0 && device < (int)driver().gpus.size(), "there is no device %d", device);
    return driver().gpus[device];
}

CUresult cuDeviceGetCount(int *count) {
    BEGIN(false, CUDA_ERROR_UNKNOWN);
    *count = (int)driver().gpus.size();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    BEGIN(false, CUDA_ERROR_UNKNOWN);
    *device = gpu_of(ordinal).ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    BEGIN(false, CUDA_ERROR_UNKNOWN);
    snprintf(name, length, "SIMULATED GPU %d", gpu_of(device).physical);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    BEGIN(false, CUDA_ERROR_UNKNOWN);
    *uuid = uuid_of(gpu_of(device).physical);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    BEGIN(false, CUDA_ERROR_UNKNOWN);
    gpu_of(device);
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
            "device attribute %d is not simulated", attribute);
    *value = 1;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    BEGIN(false, CUDA_ERROR_OUT_OF_MEMORY);
    CUctx_st &gpu = gpu_of(device);
    if (gpu.retained == 0) {
        auto own = allocate_on(gpu.physical, GRANULARITY, false);
        if (!own)
            return CUDA_ERROR_OUT_OF_MEMORY;
        gpu.overhead = {own};
    }
    gpu.retained++;
    *context = &gpu;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    ALWAYS_RUNS(false);
    CUctx_st &gpu = gpu_of(device);
    REQUIRE(gpu.retained > 0, "the context of device %d is released too often", device);
    if (--gpu.retained == 0)
        gpu.overhead.clear();
    return call.result;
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
    for (auto &entry : driver().streams)
        if (entry.second->context == context)
            entry.second->work.clear();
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

/* Contexts and modules last for the process, and are not counted. */
static std::string live_resources() {
    const Driver &state = driver();
    size_t streams = 0, queued = 0;
    for (const auto &entry : state.streams) {
        streams += !entry.second->destroyed;
        queued += entry.second->work.size();
    }
    const std::pair<size_t, const char *> counts[] = {
        {state.mappings.size(), "allocations"}, {state.reservations.size(), "reservations"},
        {state.handles.size(), "handles"},      {state.pins.size(), "pinned ranges"},
        {state.events.size(), "events"},        {streams, "streams"},
        {queued, "queued operations"}};
    std::string list;
    for (const auto &count : counts)
        if (count.first > 0)
            list += (list.empty() ? "" : ", ") + std::to_string(count.first) + " " + count.second;
    return list;
}

__attribute__((destructor)) static void check_for_leaks() {
    if (driver().started_in != getpid())
        return;
    std::lock_guard<std::mutex> guard(driver().lock);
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

extern "C" long ldr_simulated_count(const char *name) {
    std::lock_guard<std::mutex> guard(driver().lock);
    return driver().counters[name];
}
