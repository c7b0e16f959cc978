/* Allocation, the virtual-memory API and pinning. */
#include "tests/gpu/simulator/simulator.hpp"

#include <cinttypes>
#include <cstdlib>
#include <cstring>
#include <sys/mman.h>
#include <unistd.h>

/* cuMemAlloc promises no more than this, so it gives no more. */
constexpr uint64_t MALLOC_ALIGNMENT = 256;

static void *pointer_to(uint64_t address) {
    return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}

/* Addresses that fault if the host touches them, followed by a gap. 0 on failure. */
static uint64_t reserve_addresses(uint64_t bytes) {
    void *start = mmap(nullptr, bytes + 2 * GRANULARITY, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        return 0;
    uint64_t head = GRANULARITY - (uint64_t)start % GRANULARITY;
    munmap(start, head);
    if (head < GRANULARITY)
        munmap((char *)start + head + bytes + GRANULARITY, GRANULARITY - head);
    return (uint64_t)start + head;
}

static void release_addresses(uint64_t address, uint64_t bytes) {
    munmap(pointer_to(address), bytes + GRANULARITY);
}

static Mapping *mapping_at(uint64_t address) {
    auto after = driver().mappings.upper_bound(address);
    if (after == driver().mappings.begin())
        return nullptr;
    Mapping &mapping = std::prev(after)->second;
    return address - mapping.address < mapping.bytes ? &mapping : nullptr;
}

const Mapping &mapping_for(CUcontext context, uint64_t address, uint64_t bytes, bool writing) {
    const Mapping *mapping = mapping_at(address);
    const char *access = writing ? "write" : "read";
    REQUIRE(mapping && bytes <= mapping->address + mapping->bytes - address,
            "a %s of %" PRIu64 " bytes at %#" PRIx64 " is outside every allocation", access, bytes,
            address);
    REQUIRE(mapping->allocation->physical == context->physical,
            "a %s on cuda:%d touches the memory of another GPU", access, context->ordinal);
    REQUIRE(writing ? mapping->writable : mapping->readable,
            "a %s at %#" PRIx64 " is not permitted by cuMemSetAccess", access, address);
    return *mapping;
}

char *backing_of(CUcontext context, uint64_t address, uint64_t bytes, bool writing) {
    const Mapping &mapping = mapping_for(context, address, bytes, writing);
    return mapping.allocation->backing + (address - mapping.address);
}

/* LOADER_SIMULATED_VANISH=ORDINAL=SIZE: another program takes that just before the first
 * allocation, and so after any plan. */
static void let_memory_vanish() {
    static bool vanished = false;
    const char *text = getenv("LOADER_SIMULATED_VANISH");
    if (vanished || !text)
        return;
    vanished = true;
    char *rest = nullptr;
    size_t ordinal = strtoul(text, &rest, 10);
    REQUIRE(*rest == '=' && ordinal < driver().gpus.size(), "\"%s\" is not ORDINAL=SIZE", text);
    CUctx_st &gpu = driver().gpus[ordinal];
    gpu.overhead.push_back(allocate_on(gpu.physical, parse_size(rest + 1), false));
    REQUIRE(gpu.overhead.back(), "%s cannot vanish: less is free", rest + 1);
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total) {
    IN_CONTEXT();
    *free_bytes = free_bytes_of(call.context->physical);
    *total = driver().cards[call.context->physical].capacity;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    ALLOCATING();
    REQUIRE(bytes > 0, "cuMemAlloc of 0 bytes");
    let_memory_vanish();
    auto allocation = allocate_on(call.context->physical, bytes, false);
    uint64_t start = allocation ? reserve_addresses(allocation->bytes) : 0;
    if (!start)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *address = start + MALLOC_ALIGNMENT;
    driver().mappings[*address] = {*address, bytes, allocation, true, true, true};
    return CUDA_SUCCESS;
}

/* The real call only "may" wait for queued work, so this one does not. */
CUresult cuMemFree_v2(CUdeviceptr address) {
    ALWAYS_RUNS(true);
    const Mapping *mapping = mapping_at(address);
    REQUIRE(mapping && mapping->address == address && mapping->from_malloc,
            "cuMemFree of an address that cuMemAlloc did not give");
    release_addresses(address - MALLOC_ALIGNMENT, mapping->allocation->bytes);
    driver().mappings.erase(address);
    return call.result;
}

static int physical_at(const CUmemLocation &location) {
    REQUIRE(location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id >= 0 &&
                location.id < (int)driver().gpus.size(),
            "a memory location names no device");
    return driver().gpus[location.id].physical;
}

static int physical_for(const CUmemAllocationProp *properties) {
    REQUIRE(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED && !properties->win32HandleMetaData &&
                properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            "only pinned allocations with POSIX descriptors are simulated");
    return physical_at(properties->location);
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags /*option*/) {
    IN_CONTEXT();
    physical_for(properties);
    *granularity = GRANULARITY;
    return CUDA_SUCCESS;
}

static CUmemGenericAllocationHandle new_handle(const std::shared_ptr<Allocation> &allocation) {
    static CUmemGenericAllocationHandle last = 0;
    driver().handles[++last] = allocation;
    return last;
}

static const std::shared_ptr<Allocation> &allocation_of(CUmemGenericAllocationHandle handle) {
    REQUIRE(driver().handles.count(handle), "an allocation handle is unknown or released");
    return driver().handles[handle];
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    ALLOCATING();
    REQUIRE(bytes > 0 && bytes % GRANULARITY == 0 && flags == 0,
            "cuMemCreate with flags, or of a size that is no multiple of the granularity");
    let_memory_vanish();
    auto allocation = allocate_on(physical_for(properties), bytes, true);
    if (!allocation)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = new_handle(allocation);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ALWAYS_RUNS(true);
    allocation_of(handle);
    driver().handles.erase(handle);
    return call.result;
}

CUresult cuMemExportToShareableHandle(void *descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    IN_CONTEXT();
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && flags == 0,
            "an export with flags, or as a type that was not requested");
    int copy = dup(allocation_of(handle)->descriptor);
    memcpy(descriptor, &copy, sizeof copy);
    return copy < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *descriptor,
                                        CUmemAllocationHandleType type) {
    IN_CONTEXT();
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, "an import of another type");
    auto allocation = allocation_behind((int)(intptr_t)descriptor);
    if (!allocation)
        return CUDA_ERROR_INVALID_VALUE;
    *handle = new_handle(allocation);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment,
                             CUdeviceptr /*hint*/, unsigned long long flags) {
    ALLOCATING();
    REQUIRE(bytes > 0 && bytes % GRANULARITY == 0 && !(alignment & (alignment - 1)) && flags == 0,
            "cuMemAddressReserve with a bad size, alignment or flags");
    *address = reserve_addresses(bytes);
    if (!*address)
        return CUDA_ERROR_OUT_OF_MEMORY;
    driver().reservations[*address] = bytes;
    return CUDA_SUCCESS;
}

static void require_empty_reservation(uint64_t address, uint64_t bytes, const char *name) {
    auto found = driver().reservations.find(address);
    REQUIRE(found != driver().reservations.end() && found->second == bytes && !mapping_at(address),
            "%s of a range that is not one whole, unmapped reservation", name);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
    ALWAYS_RUNS(true);
    require_empty_reservation(address, bytes, __func__);
    release_addresses(address, bytes);
    driver().reservations.erase(address);
    return call.result;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ALLOCATING();
    REQUIRE(offset == 0 && flags == 0, "cuMemMap with an offset or flags");
    require_empty_reservation(address, bytes, __func__);
    if (bytes != allocation_of(handle)->bytes)
        return CUDA_ERROR_NOT_SUPPORTED;
    driver().mappings[address] = {address, bytes, allocation_of(handle), false, false, false};
    return CUDA_SUCCESS;
}

static Mapping &whole_mapping(uint64_t address, uint64_t bytes, const char *name) {
    Mapping *mapping = mapping_at(address);
    REQUIRE(mapping && mapping->address == address && mapping->bytes == bytes &&
                !mapping->from_malloc,
            "%s of a range that is not one whole mapping", name);
    return *mapping;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    ALWAYS_RUNS(true);
    whole_mapping(address, bytes, __func__);
    driver().mappings.erase(address);
    return call.result;
}

/* The simulated GPUs are no peers of each other. */
CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *access,
                        size_t count) {
    ALLOCATING();
    Mapping &mapping = whole_mapping(address, bytes, __func__);
    if (count != 1 || physical_at(access->location) != mapping.allocation->physical)
        return CUDA_ERROR_INVALID_DEVICE;
    mapping.readable = access->flags != CU_MEM_ACCESS_FLAGS_PROT_NONE;
    mapping.writable = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned int count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address) {
    IN_CONTEXT();
    const Mapping *mapping = mapping_at(address);
    int type = mapping ? CU_MEMORYTYPE_DEVICE : 0, ordinal = CU_DEVICE_INVALID;
    for (const CUctx_st &gpu : driver().gpus)
        if (mapping && gpu.physical == mapping->allocation->physical)
            ordinal = gpu.ordinal;
    for (unsigned i = 0; i < count; i++) {
        bool wants_type = attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
        REQUIRE(wants_type || attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                "pointer attribute %d is not simulated", attributes[i]);
        memcpy(values[i], wants_type ? &type : &ordinal, sizeof(int));
    }
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister_v2(void *memory, size_t bytes, unsigned int flags) {
    ALLOCATING();
    auto start = (uintptr_t)memory;
    REQUIRE(bytes > 0 && !(flags & ~CU_MEMHOSTREGISTER_PORTABLE) &&
                msync(memory, bytes, MS_ASYNC) == 0,
            "cuMemHostRegister with bad flags, or of memory that is not whole mapped pages");
    for (const auto &pin : driver().pins)
        REQUIRE(start + bytes <= pin.first || pin.first + pin.second.bytes <= start,
                "host memory is registered twice");
    driver().pins[start] = {bytes, flags ? nullptr : call.context};
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *memory) {
    ALWAYS_RUNS(true);
    auto pin = driver().pins.find((uintptr_t)memory);
    REQUIRE(pin != driver().pins.end(), "cuMemHostUnregister of memory that is not registered");
    REQUIRE(msync(memory, pin->second.bytes, MS_ASYNC) == 0, "memory was unmapped while pinned");
    driver().pins.erase(pin);
    return call.result;
}
