/* The steps with AVX2, F16C and FMA. Only these functions are compiled for them, so the library
 * starts on any x86-64 processor. */
#include "kernels/cpu/steps.h"

#ifdef __x86_64__
#include <immintrin.h>

#define STEPS ldr_avx2_steps
#define OP(name) _mm256_##name
#define NOT_INLINED static __attribute__((target("avx2,f16c,fma")))
#define INLINED NOT_INLINED LDR_SPECIALISED

typedef __m256i vector;
typedef __m256 floats;

INLINED floats load_floats(const char *in, ldr_element type) {
    if (type == LDR_ELEMENT_F32)
        return (floats)_mm256_loadu_si256((const __m256i_u *)in);
    __m128i halves = _mm_loadu_si128((const __m128i_u *)in);
    if (type == LDR_ELEMENT_F16)
        return _mm256_cvtph_ps(halves);
    /* From memory the broadcast is free, which leaves one shuffle. */
    const vector to_top = _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                            0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
    return (floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), to_top);
}

INLINED vector to_f16(floats first, floats second) {
    return _mm256_set_m128i(_mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT));
}

/* From the low half of each 32 bits. */
INLINED vector to_bf16(vector first, vector second) {
    return _mm256_permute4x64_epi64(_mm256_packus_epi32(first, second), 0xd8);
}

INLINED vector load_lanes(const char *in, int64_t pitch) {
    return _mm256_loadu2_m128i((const __m128i_u *)(in + pitch), (const __m128i_u *)in);
}

INLINED void stream(char *out, vector value) {
    _mm256_stream_si256((vector *)out, value);
}

INLINED vector load_bytes(const uint8_t *in) {
    return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i_u *)in));
}

INLINED vector load_signed_bytes(const uint8_t *in) {
    return _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i_u *)in));
}

/* To 16 bits. */
INLINED __m128i widen_signed_bytes(const uint8_t *in) {
    return _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i_u *)in));
}

/* The low (0) or high (1) half of each 32 bits, in an order that in_order puts right. */
INLINED vector halves_of(floats first, floats second, short half) {
    const vector apart = _mm256_setr_epi32(0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a,
                                           0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a);
    vector a = _mm256_shuffle_epi8((vector)first, apart);
    vector b = _mm256_shuffle_epi8((vector)second, apart);
    return half ? _mm256_unpackhi_epi64(a, b) : _mm256_unpacklo_epi64(a, b);
}

INLINED vector in_order(vector halves) {
    return _mm256_permute4x64_epi64(halves, 0xd8);
}

/* In each lane, the word of eight nibbles that holds the lane's. */
INLINED vector load_nibble_words(const uint8_t *in) {
    int32_t word;
    memcpy(&word, in, sizeof word);
    return _mm256_set1_epi32(word);
}

INLINED floats look_up(const float table[16], vector codes) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), codes),
                            _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), codes),
                            (floats)_mm256_slli_epi32(codes, 28));
}

INLINED uint32_t highest_lane(vector lanes) {
    __m128i most = _mm_max_epu32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
    most = _mm_max_epu32(most, _mm_shuffle_epi32(most, 0x4e));
    return (uint32_t)_mm_cvtsi128_si32(_mm_max_epu32(most, _mm_shuffle_epi32(most, 0xb1)));
}

/* A bit for each lane. */
INLINED uint32_t equal_lanes(vector first, vector second) {
    return (uint32_t)_mm256_movemask_ps((floats)_mm256_cmpeq_epi32(first, second));
}

INLINED void store_low_bytes(uint8_t *out, vector lanes) {
    vector bytes = _mm256_shuffle_epi8(lanes, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64((__m128i_u *)out, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes),
                                                          _mm256_extracti128_si256(bytes, 1)));
}

#include "kernels/cpu/vector_steps.h"

#include "kernels/cpu/nibble_tables.h"
#endif
