/* Picks the steps for this processor. */
#include "kernels/cpu/steps.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <stdatomic.h>

static const ldr_steps *const all[] = {&ldr_avx512_steps, &ldr_avx2_steps, &ldr_portable_steps,
                                       NULL};

static const ldr_steps *const *supported(void) {
    unsigned eax, ebx, ecx, edx;
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
        !__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_F16C))
        return all + 2;
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") ? all : all + 1;
}

const ldr_steps *const *ldr_usable_steps(void) {
    /* Remembered, because CPUID traps to the hypervisor. */
    static const ldr_steps *const *_Atomic usable;
    if (!atomic_load(&usable))
        atomic_store(&usable, supported());
    return atomic_load(&usable);
}
#else
const ldr_steps *const *ldr_usable_steps(void) {
    static const ldr_steps *const portable[] = {&ldr_portable_steps, NULL};
    return portable;
}
#endif

bool ldr_copy_cpu(const ldr_copy *copy) {
    return ldr_copy_with(*ldr_usable_steps(), copy);
}
