/* Every access of the kernel to device memory. The simulated driver brings its own, which check
 * bounds and alignment. */
#ifndef LDR_KERNELS_CUDA_MEMORY_CUH
#define LDR_KERNELS_CUDA_MEMORY_CUH

#include <stdint.h>

/* For memory that no thread of the launch writes. */
template <typename T> static __device__ __forceinline__ T load_global(uint64_t address) {
    return __ldg(reinterpret_cast<const T *>(address));
}

template <typename T>
static __device__ __forceinline__ void store_global(uint64_t address, T value) {
    *reinterpret_cast<T *>(address) = value;
}

static __device__ __forceinline__ void set_global_bits(uint64_t address, uint32_t bits) {
    atomicOr(reinterpret_cast<unsigned int *>(address), bits);
}

#endif
