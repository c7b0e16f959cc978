/* An embedding program may flush subnormals to zero or round another way, and threads inherit that.
 * Kernels therefore run in the default mode, and put the caller's back. */
#ifndef LDR_KERNELS_CPU_FLOAT_MODE_H
#define LDR_KERNELS_CPU_FLOAT_MODE_H

#ifdef __x86_64__
#include <xmmintrin.h>

typedef unsigned ldr_float_mode;

static inline ldr_float_mode ldr_float_mode_reset(void) {
    ldr_float_mode earlier = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK);
    return earlier;
}

static inline void ldr_float_mode_restore(ldr_float_mode mode) {
    _mm_setcsr(mode);
}
#else
#include <fenv.h>

typedef fenv_t ldr_float_mode;

static inline ldr_float_mode ldr_float_mode_reset(void) {
    ldr_float_mode earlier;
    fegetenv(&earlier);
    fesetenv(FE_DFL_ENV);
    return earlier;
}

static inline void ldr_float_mode_restore(ldr_float_mode mode) {
    fesetenv(&mode);
}
#endif

#endif
