/* Arithmetic on sizes that come from files. */
#ifndef LDR_BASE_CHECKED_H
#define LDR_BASE_CHECKED_H

#include <stdbool.h>
#include <stdint.h>

/* True if the result fits the type of *result. */
#define ldr_add(a, b, result) (!__builtin_add_overflow((a), (b), (result)))
#define ldr_multiply(a, b, result) (!__builtin_mul_overflow((a), (b), (result)))

#define LDR_MIN(a, b) ((a) < (b) ? (a) : (b))
#define LDR_MAX(a, b) ((a) > (b) ? (a) : (b))

#define LDR_KIB ((uint64_t)1 << 10)
#define LDR_MIB ((uint64_t)1 << 20)
#define LDR_GIB ((uint64_t)1 << 30)
#define LDR_HUGE_PAGE ((size_t)2 << 20)

/* No tensor and no model is larger, so sums and roundings of checked sizes cannot overflow. */
#define LDR_MAX_BYTES ((uint64_t)1 << 56)

static inline uint64_t ldr_divide_up(uint64_t value, uint64_t divisor) {
    return value / divisor + (value % divisor != 0);
}

static inline uint64_t ldr_round_up(uint64_t value, uint64_t multiple) {
    return ldr_divide_up(value, multiple) * multiple;
}

#endif
