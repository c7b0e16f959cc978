/* What a copy does to one element, for C, C++ and CUDA. Casts use only integer operations, so no
 * rounding mode or flush-to-zero setting reaches them. Every NaN that passes through fp32 comes
 * out as the positive quiet NaN with no payload, since processors disagree about the rest. */
#ifndef LDR_KERNELS_CONVERT_H
#define LDR_KERNELS_CONVERT_H

#include "kernels/copy.h"

#include <math.h>
#include <string.h>

#define LDR_F32_MAGNITUDE 0x7fffffffU
#define LDR_F32_INFINITY 0x7f800000U
#define LDR_F32_NAN 0x7fc00000U

/* value / 2^shift, to the nearest and ties to even, for a shift from 1 to 63. */
LDR_ELEMENTWISE uint64_t ldr_shift_rounding(uint64_t value, int shift) {
    return (value + ((uint64_t)1 << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

LDR_ELEMENTWISE uint32_t ldr_f16_to_f32(uint32_t half) {
    uint32_t sign = (half & 0x8000U) << 16, magnitude = half & 0x7fffU, rebias = 112;
    if (magnitude >= 0x7c00U)
        return sign | LDR_F32_INFINITY | (magnitude << 13);
    if (!magnitude)
        return sign;
    for (; magnitude < 0x400U; rebias--)
        magnitude <<= 1;
    return sign | ((magnitude << 13) + (rebias << 23));
}

LDR_ELEMENTWISE uint32_t ldr_f32_to_f16(uint32_t single) {
    uint32_t sign = (single >> 16) & 0x8000U, magnitude = single & LDR_F32_MAGNITUDE;
    int exponent = (int)(magnitude >> 23);
    if (magnitude > LDR_F32_INFINITY)
        return 0x7e00U;
    if (exponent >= 143)
        return sign | 0x7c00U;
    if (exponent >= 113)
        return sign | (uint32_t)ldr_shift_rounding(magnitude - (112U << 23), 13);
    if (exponent < 102)
        return sign;
    return sign | (uint32_t)ldr_shift_rounding((magnitude & 0x7fffffU) | 0x800000U, 126 - exponent);
}

LDR_ELEMENTWISE uint32_t ldr_f32_to_bf16(uint32_t single) {
    if ((single & LDR_F32_MAGNITUDE) > LDR_F32_INFINITY)
        return LDR_F32_NAN >> 16;
    return (single + 0x7fffU + ((single >> 16) & 1)) >> 16;
}

LDR_ELEMENTWISE uint32_t ldr_f64_to_f32(uint64_t bits) {
    const uint64_t one = 1, magnitude = bits & ((one << 63) - 1);
    uint32_t sign = (uint32_t)(bits >> 63) << 31;
    int exponent = (int)(magnitude >> 52);
    if (magnitude > (uint64_t)0x7ff << 52)
        return LDR_F32_NAN;
    if (exponent >= 1151)
        return sign | LDR_F32_INFINITY;
    if (exponent >= 897)
        return sign | (uint32_t)ldr_shift_rounding(magnitude - ((uint64_t)896 << 52), 29);
    if (exponent < 873)
        return sign;
    uint64_t significand = (magnitude & ((one << 52) - 1)) | (one << 52);
    return sign | (uint32_t)ldr_shift_rounding(significand, 926 - exponent);
}

LDR_ELEMENTWISE uint64_t ldr_f32_to_f64(uint32_t single) {
    uint64_t sign = (uint64_t)(single >> 31) << 63, magnitude = single & LDR_F32_MAGNITUDE;
    uint64_t rebias = 896;
    if (magnitude > LDR_F32_INFINITY)
        return (uint64_t)0x7ff8 << 48;
    if (magnitude == LDR_F32_INFINITY)
        return sign | (uint64_t)0x7ff << 52;
    if (!magnitude)
        return sign;
    for (; magnitude < 0x800000U; rebias--)
        magnitude <<= 1;
    return sign | ((magnitude << 29) + (rebias << 52));
}

/* The bits of a float of that type, as the bits of an fp32. */
LDR_ELEMENTWISE uint32_t ldr_to_f32(ldr_element type, uint64_t bits) {
    switch (type) {
    case LDR_ELEMENT_F16:
        return ldr_f16_to_f32((uint32_t)bits);
    case LDR_ELEMENT_BF16:
        return (uint32_t)bits << 16;
    case LDR_ELEMENT_F64:
        return ldr_f64_to_f32(bits);
    default:
        return (uint32_t)bits;
    }
}

/* The bits of an fp32, as the bits of a float of that type. */
LDR_ELEMENTWISE uint64_t ldr_from_f32(ldr_element type, uint32_t single) {
    switch (type) {
    case LDR_ELEMENT_F16:
        return ldr_f32_to_f16(single);
    case LDR_ELEMENT_BF16:
        return ldr_f32_to_bf16(single);
    case LDR_ELEMENT_F64:
        return ldr_f32_to_f64(single);
    default:
        return (single & LDR_F32_MAGNITUDE) > LDR_F32_INFINITY ? LDR_F32_NAN : single;
    }
}

/* Negative if the float is finite, 0 if it is infinite, and positive for a NaN. */
LDR_ELEMENTWISE int64_t ldr_beyond_infinity(ldr_element type, uint64_t bits) {
    switch (type) {
    case LDR_ELEMENT_F16:
        return (int64_t)(bits & 0x7fffU) - 0x7c00;
    case LDR_ELEMENT_BF16:
        return (int64_t)(bits & 0x7fffU) - 0x7f80;
    case LDR_ELEMENT_F64:
        return (int64_t)(bits << 1 >> 1) - ((int64_t)0x7ff << 52);
    default:
        return (int64_t)(bits & LDR_F32_MAGNITUDE) - LDR_F32_INFINITY;
    }
}

/* Applies an update of a rank above 0 to element (row, column). This alone is arithmetic on floats:
 * it needs the default floating-point mode, and a compiler that contracts nothing. */
LDR_ELEMENTWISE uint32_t ldr_updated(const ldr_update *update, int64_t row, int64_t column,
                                     uint32_t single) {
    float value, sum = 0;
    memcpy(&value, &single, sizeof value);
    for (int64_t k = 0; k < update->rank; k++)
        sum = fmaf(update->row_factors[row + k * update->row_pitch],
                   update->column_factors[column + k * update->column_pitch], sum);
#ifdef __CUDA_ARCH__
    value = __fadd_rn(value, __fmul_rn(sum, update->scale));
#else
    value += sum * update->scale;
#endif
    value *= (update->row_gains ? update->row_gains[row] : 1.0F) *
             (update->column_gains ? update->column_gains[column] : 1.0F);
    memcpy(&single, &value, sizeof single);
    return single;
}

/* The destination's bits for element (row, column), from the source's. Sets *overflowed if a finite
 * value became infinite, and otherwise leaves it. */
LDR_ELEMENTWISE uint64_t ldr_converted(ldr_element from, ldr_element to, const ldr_update *update,
                                       int64_t row, int64_t column, uint64_t bits,
                                       bool *overflowed) {
    if (from == to && !update->rank)
        return bits;
    uint32_t single = ldr_to_f32(from, bits);
    if (update->rank)
        single = ldr_updated(update, row, column, single);
    uint64_t result = ldr_from_f32(to, single);
    if (ldr_beyond_infinity(to, result) == 0 && ldr_beyond_infinity(from, bits) < 0)
        *overflowed = true;
    return result;
}

#endif
