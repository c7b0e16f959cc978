/* The steps with AVX-512 F and BW, where a vector is a whole cache line. */
#include "kernels/cpu/steps.h"

#ifdef __x86_64__
#include <immintrin.h>

#define STEPS ldr_avx512_steps
#define OP(name) _mm512_##name
#define NOT_INLINED static __attribute__((target("avx512f,avx512bw,f16c")))
#define INLINED NOT_INLINED LDR_SPECIALISED

typedef __m512i vector;
typedef __m512 floats;

/* i in the upper half of 32-bit element i. */
INLINED vector counting(void) {
    return _mm512_slli_epi32(
        _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15), 16);
}

INLINED floats load_floats(const char *in, ldr_element type) {
    if (type == LDR_ELEMENT_F32)
        return _mm512_loadu_ps(in);
    __m256i halves = _mm256_loadu_si256((const __m256i_u *)in);
    if (type == LDR_ELEMENT_F16)
        return _mm512_cvtph_ps(halves);
    return (floats)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, counting(),
                                                  _mm512_castsi256_si512(halves));
}

INLINED vector to_f16(floats first, floats second) {
    vector low = _mm512_castsi256_si512(_mm512_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT));
    return _mm512_inserti64x4(low, _mm512_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT), 1);
}

/* From the low half of each 32 bits. */
INLINED vector to_bf16(vector first, vector second) {
    return _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7),
                                    _mm512_packus_epi32(first, second));
}

INLINED vector load_lanes(const char *in, int64_t pitch) {
    vector lanes = _mm512_castsi128_si512(_mm_load_si128((const __m128i *)in));
    lanes = _mm512_inserti32x4(lanes, _mm_load_si128((const __m128i *)(in + pitch)), 1);
    lanes = _mm512_inserti32x4(lanes, _mm_load_si128((const __m128i *)(in + 2 * pitch)), 2);
    return _mm512_inserti32x4(lanes, _mm_load_si128((const __m128i *)(in + 3 * pitch)), 3);
}

INLINED void stream(char *out, vector value) {
    _mm512_stream_si512((vector *)out, value);
}

INLINED vector load_bytes(const uint8_t *in) {
    return _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i_u *)in));
}

INLINED vector load_signed_bytes(const uint8_t *in) {
    return _mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i_u *)in));
}

/* To 16 bits. */
INLINED __m256i widen_signed_bytes(const uint8_t *in) {
    return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i_u *)in));
}

/* The low (0) or high (1) half of each 32 bits. */
INLINED vector halves_of(floats first, floats second, short half) {
    const vector even =
        _mm512_set_epi16(62, 60, 58, 56, 54, 52, 50, 48, 46, 44, 42, 40, 38, 36, 34, 32, 30, 28, 26,
                         24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
    return _mm512_permutex2var_epi16((vector)first, even | _mm512_set1_epi16(half), (vector)second);
}

INLINED vector in_order(vector halves) {
    return halves;
}

/* In each lane, the word of eight nibbles that holds the lane's. */
INLINED vector load_nibble_words(const uint8_t *in) {
    const vector which = _mm512_setr_epi32(0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1);
    return _mm512_permutexvar_epi32(which,
                                    _mm512_castsi128_si512(_mm_loadl_epi64((const __m128i_u *)in)));
}

INLINED floats look_up(const float table[16], vector codes) {
    return _mm512_permutexvar_ps(codes, _mm512_loadu_ps(table));
}

INLINED uint32_t highest_lane(vector lanes) {
    return _mm512_reduce_max_epu32(lanes);
}

/* A bit for each lane. */
INLINED uint32_t equal_lanes(vector first, vector second) {
    return _mm512_cmpeq_epi32_mask(first, second);
}

INLINED void store_low_bytes(uint8_t *out, vector lanes) {
    _mm_storeu_si128((__m128i_u *)out, _mm512_cvtepi32_epi8(lanes));
}

#include "kernels/cpu/vector_steps.h"
#endif
