/* The encoding steps for x86 vectors of any width. vector_steps.h includes it after
 * vector_decode.h, and it also needs the functions highest_lane, equal_lanes and store_low_bytes.
 */

INLINED vector load_magnitudes(const float *values) {
    return (vector)((words)load(values) & LDR_F32_MAGNITUDE);
}

NOT_INLINED uint32_t largest(const float *values, int64_t count) {
    if (count < FLOATS)
        return ldr_reference_encoding.largest(values, count);
    vector most = load_magnitudes(values + count - FLOATS);
    for (int64_t i = 0; i < count - FLOATS; i += FLOATS)
        most = OP(max_epu32)(most, load_magnitudes(values + i));
    return highest_lane(most);
}

NOT_INLINED int first_of_magnitude(const float *values, uint32_t magnitude) {
    uint32_t found = 0;
    LDR_UNROLLED
    for (int i = 0; i < LDR_GGML_BLOCK; i += FLOATS)
        found |= equal_lanes(load_magnitudes(values + i), OP(set1_epi32)((int)magnitude)) << i;
    return __builtin_ctz(found);
}

NOT_INLINED void to_e4m3(const float *values, int64_t count, float factor, bool divides,
                         uint8_t *codes) {
    int64_t i = 0;
    for (; i + FLOATS <= count; i += FLOATS) {
        floats x = load_singles(values + i), scaled = divides ? x / factor + 0.0F : x * factor;
        floats magnitudes =
            OP(min_ps)((floats)((words)scaled & LDR_F32_MAGNITUDE), OP(set1_ps)(448));
        words bits = (words)magnitudes;
        words normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
        words code =
            choose(magnitudes < 1.0F / 64, (words)OP(cvtps_epi32)(magnitudes * 512), normal);
        store_low_bytes(codes + i, (vector)(code | (words)scaled >> 31 << 7));
    }
    ldr_reference_encoding.to_e4m3(values + i, count - i, factor, divides, codes + i);
}

/* Ties go away from zero: it adds the float just below a half, and truncates. What is not finite
 * converts to 0x80000000, whose low byte is the reference's 0. */
NOT_INLINED void to_q8_0(const float *values, float reciprocal, uint8_t *codes) {
    LDR_UNROLLED
    for (int i = 0; i < LDR_GGML_BLOCK; i += FLOATS) {
        floats scaled = load_singles(values + i) * reciprocal;
        floats nearly_half = (floats)(((words)scaled & ~LDR_F32_MAGNITUDE) | 0x3effffff);
        store_low_bytes(codes + i, OP(cvttps_epi32)(scaled + nearly_half));
    }
}

INLINED words q4_0_codes(const float *values, float reciprocal) {
    words codes = (words)OP(cvttps_epi32)(load_singles(values) * reciprocal + 8.5F) & 0xff;
    return (words)OP(min_epu32)((vector)codes, OP(set1_epi32)(15));
}

NOT_INLINED void to_q4_0(const float *values, float reciprocal, uint8_t *codes) {
    LDR_UNROLLED
    for (int i = 0; i < LDR_GGML_BLOCK / 2; i += FLOATS)
        store_low_bytes(codes + i, (vector)(q4_0_codes(values + i, reciprocal) |
                                            q4_0_codes(values + i + 16, reciprocal) << 4));
}

static const ldr_encoding_steps encoding = {largest, first_of_magnitude, to_e4m3, to_q8_0, to_q4_0};
