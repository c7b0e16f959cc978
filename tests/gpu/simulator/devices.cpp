/* The GPUs and their primary contexts. */
#include "tests/gpu/simulator/simulator.hpp"

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

/* "SIZE[:TRAIT...]" */
static Card parse_card(const std::string &text) {
    std::vector<std::string> words = split(text, ':');
    Card card;
    card.capacity = parse_size(words.at(0));
    for (size_t i = 1; i < words.size(); i++) {
        card.taken |= words[i] == "taken";
        if (words[i] == "exclusive" || words[i] == "taken")
            card.mode = CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
        else if (words[i] == "prohibited")
            card.mode = CU_COMPUTEMODE_PROHIBITED;
        else if (words[i].rfind("sm", 0) == 0)
            card.architecture = (int)strtol(&words[i][2], nullptr, 10);
        else
            fault("\"%s\" is not smNN, exclusive, taken or prohibited", words[i].c_str());
    }
    return card;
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
    for (int physical = 0; physical < (int)driver().cards.size(); physical++) {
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
CUresult find_gpus(const char *cards) {
    driver().cards.clear();
    for (const std::string &card : split(cards, ','))
        driver().cards.push_back(parse_card(card));
    std::vector<std::string> names;
    if (const char *visible = getenv("CUDA_VISIBLE_DEVICES"))
        names = split(visible, ',');
    else
        for (size_t i = 0; i < driver().cards.size(); i++)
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
    const Card &card = driver().cards[gpu_of(device).physical];
    const std::map<CUdevice_attribute, int> values = {
        {CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, card.architecture / 10},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, card.architecture % 10},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, card.mode}};
    REQUIRE(values.count(attribute), "device attribute %d is not simulated", attribute);
    *value = values.at(attribute);
    return CUDA_SUCCESS;
}

/* LOADER_SIMULATED_CONTEXT=SIZE[,MILLISECONDS] */
static std::vector<std::string> context_costs() {
    const char *stated = getenv("LOADER_SIMULATED_CONTEXT");
    return split(std::string(stated ? stated : "2MiB") + ",0", ',');
}

/* Other calls go on meanwhile. The wait ends early once every GPU is being opened, so that a test
 * of opening them together need not depend on timing. */
static void spend_opening_time(Call &call) {
    static auto *const changed = new std::condition_variable;
    static long opening = 0;
    long &most = driver().counters["contexts opened at once"];
    most = std::max(most, ++opening);
    changed->notify_all();
    changed->wait_for(call.guard, std::chrono::milliseconds(std::stol(context_costs()[1])),
                      [&] { return most == (long)driver().gpus.size(); });
    opening--;
}

/* A lock on a file, which ends with the process as a real context does. */
static bool take_exclusively(CUctx_st &gpu) {
    std::string path = driver().folder + "/exclusive-" + std::to_string(gpu.physical);
    gpu.exclusive_lock = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    return flock(gpu.exclusive_lock, LOCK_EX | LOCK_NB) == 0;
}

static void destroy_context(CUctx_st &gpu) {
    gpu.overhead.clear();
    gpu.broken = false;
    if (gpu.exclusive_lock >= 0)
        close(gpu.exclusive_lock);
    gpu.exclusive_lock = -1;
}

static CUresult create_context(CUctx_st &gpu) {
    const Card &card = driver().cards[gpu.physical];
    if (card.taken || card.mode == CU_COMPUTEMODE_PROHIBITED ||
        (card.mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS && !take_exclusively(gpu)))
        return CUDA_ERROR_DEVICE_UNAVAILABLE;
    gpu.overhead = {allocate_on(gpu.physical, parse_size(context_costs()[0]), false)};
    return gpu.overhead[0] ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    BEGIN(false, CUDA_ERROR_OUT_OF_MEMORY);
    CUctx_st &gpu = gpu_of(device);
    if (gpu.retained == 0)
        spend_opening_time(call);
    if (gpu.retained == 0) {
        CUresult result = create_context(gpu);
        if (result != CUDA_SUCCESS) {
            destroy_context(gpu);
            return result;
        }
        driver().counters["contexts"]++;
    }
    gpu.retained++;
    *context = &gpu;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    ALWAYS_RUNS(false);
    CUctx_st &gpu = gpu_of(device);
    REQUIRE(gpu.retained > 0, "the context of device %d is released too often", device);
    if (--gpu.retained == 0) {
        destroy_context(gpu);
        driver().counters["contexts"]--;
    }
    return call.result;
}
