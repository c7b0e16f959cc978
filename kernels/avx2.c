/* The steps with AVX2, F16C and FMA. Only these functions are compiled for them, so the library
 * starts on any x86-64 processor. */
#include "kernels/steps.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <stdatomic.h>

#define VECTOR static __attribute__((target("avx2,f16c,fma")))
#define INLINED VECTOR inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

enum { LANES = 8, LINE_BYTES = 64 };

/* Four rows of sixteen columns: eight independent sums keep both FMA units busy. */
INLINED void accumulate_block(ldr_tile_update *update, int64_t row, int64_t column, int64_t depth,
                              bool first) {
    __m256 sums[8];
    UNROLLED
    for (int i = 0; i < 8; i++)
        sums[i] = first ? _mm256_setzero_ps()
                        : _mm256_load_ps(&update->sums[row + i / 2][column + i % 2 * LANES]);
    for (int64_t k = 0; k < depth; k++) {
        UNROLLED
        for (int i = 0; i < 8; i++)
            sums[i] = _mm256_fmadd_ps(
                _mm256_set1_ps(update->row_factors[k][row + i / 2]),
                _mm256_load_ps(&update->column_factors[k][column + i % 2 * LANES]), sums[i]);
    }
    UNROLLED
    for (int i = 0; i < 8; i++)
        _mm256_store_ps(&update->sums[row + i / 2][column + i % 2 * LANES], sums[i]);
}

VECTOR void accumulate(ldr_tile_update *update, int64_t rows, int64_t columns, int64_t depth,
                       bool first) {
    for (int64_t column = 0; column < columns; column += 2 * (int64_t)LANES)
        for (int64_t row = 0; row < rows; row += 4)
            accumulate_block(update, row, column, depth, first);
}

INLINED __m256 load_floats(const char *in, ldr_element type) {
    if (type == LDR_ELEMENT_F32)
        return _mm256_castsi256_ps(_mm256_loadu_si256((const __m256i_u *)in));
    __m128i halves = _mm_loadu_si128((const __m128i_u *)in);
    if (type == LDR_ELEMENT_F16)
        return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

INLINED __m256i rounded_to_bf16(__m256 values) {
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    bits = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
    return _mm256_srli_epi32(bits, 16);
}

INLINED void store_floats(char *out, const __m256 values[2], ldr_element type) {
    if (type == LDR_ELEMENT_F32) {
        _mm256_storeu_ps((float *)out, values[0]);
        _mm256_storeu_ps((float *)out + LANES, values[1]);
    } else if (type == LDR_ELEMENT_F16) {
        _mm_storeu_si128((__m128i_u *)out, _mm256_cvtps_ph(values[0], _MM_FROUND_TO_NEAREST_INT));
        _mm_storeu_si128((__m128i_u *)out + 1,
                         _mm256_cvtps_ph(values[1], _MM_FROUND_TO_NEAREST_INT));
    } else {
        __m256i packed =
            _mm256_packus_epi32(rounded_to_bf16(values[0]), rounded_to_bf16(values[1]));
        _mm256_storeu_si256((__m256i_u *)out, _mm256_permute4x64_epi64(packed, 0xd8));
    }
}

INLINED __m256 updated(const ldr_tile_update *update, int64_t row, int64_t column, __m256 values) {
    __m256 sums = _mm256_loadu_ps(&update->sums[row][column]);
    values = _mm256_add_ps(values, _mm256_mul_ps(sums, _mm256_set1_ps(update->scale)));
    return _mm256_mul_ps(values, _mm256_mul_ps(_mm256_set1_ps(update->row_gains[row]),
                                               _mm256_loadu_ps(&update->column_gains[column])));
}

/* Casts sixteen elements of a row, and gives the highest magnitudes so far, shifted left by one. */
INLINED __m256i cast_group(const char *in, char *out, const ldr_tile_update *update, int64_t row,
                           int64_t column, ldr_element from, ldr_element to, __m256i highest) {
    __m256 values[2];
    UNROLLED
    for (int i = 0; i < 2; i++) {
        values[i] = load_floats(in + (column + i * LANES) * ldr_element_bytes(from), from);
        if (update)
            values[i] = updated(update, row, column + i * LANES, values[i]);
        __m256i bits = _mm256_castps_si256(values[i]);
        highest = _mm256_max_epu32(highest, _mm256_add_epi32(bits, bits));
    }
    store_floats(out + column * ldr_element_bytes(to), values, to);
    return highest;
}

INLINED bool cast_rows(const ldr_copy *tile, const ldr_tile_update *update, ldr_element from,
                       ldr_element to) {
    const int64_t rows = tile->rows, last = tile->columns - 2 * (int64_t)LANES;
    const int64_t in_pitch = tile->source_strides.row * ldr_element_bytes(from);
    const int64_t out_pitch = tile->destination_strides.row * ldr_element_bytes(to);
    const char *source = tile->source;
    char *destination = tile->destination;
    __m256i highest = _mm256_setzero_si256();
    for (int64_t row = 0; row < rows; row++) {
        const char *in = source + row * in_pitch;
        char *out = destination + row * out_pitch;
        for (int64_t column = 0; column < last; column += 2 * (int64_t)LANES)
            highest = cast_group(in, out, update, row, column, from, to, highest);
        /* The last group may overlap the one before. */
        highest = cast_group(in, out, update, row, last, from, to, highest);
    }
    __m256i threshold = _mm256_set1_epi32((int)(ldr_overflow_threshold(to) << 1));
    __m256i reached = _mm256_cmpeq_epi32(_mm256_max_epu32(highest, threshold), highest);
    return _mm256_testz_si256(reached, reached);
}

VECTOR bool cast(const ldr_copy *tile, const ldr_tile_update *update) {
    if (tile->columns < 2 * (int64_t)LANES)
        return ldr_portable_steps.cast(tile, update);
    if (update)
        return LDR_CAST_BY_TYPES(cast_rows, tile, update);
    return LDR_CAST_BY_TYPES(cast_rows, tile, NULL);
}

INLINED void interleave(__m256i a, __m256i b, int bytes, __m256i out[2]) {
    out[0] = bytes == 2 ? _mm256_unpacklo_epi16(a, b) : _mm256_unpacklo_epi32(a, b);
    out[1] = bytes == 2 ? _mm256_unpackhi_epi16(a, b) : _mm256_unpackhi_epi32(a, b);
}

/* With n elements to 16 bytes, turns n columns of 2n rows into a vector for each column. The two
 * halves of a vector each hold a square, which log2(n) perfect shuffles transpose. */
INLINED void load_columns(const char *in, int64_t pitch, int bytes, __m256i columns[8]) {
    const int n = 16 / bytes;
    UNROLLED
    for (int i = 0; i < n; i++)
        columns[i] = _mm256_loadu2_m128i((const __m128i_u *)(in + (i + n) * pitch),
                                         (const __m128i_u *)(in + i * pitch));
    UNROLLED
    for (int round = 0; round < __builtin_ctz((unsigned)n); round++) {
        __m256i shuffled[8];
        UNROLLED
        for (int i = 0; i < n / 2; i++)
            interleave(columns[i], columns[i + n / 2], bytes, &shuffled[2 * i]);
        UNROLLED
        for (int i = 0; i < n; i++)
            columns[i] = shuffled[i];
    }
}

/* Writes one cache line's worth to each of n destination rows. Lines that are written whole stream
 * past the cache, which saves reading each from memory first. */
INLINED void transpose_block(const char *in, int64_t in_pitch, char *out, int64_t out_pitch,
                             int bytes, bool streaming) {
    const int n = 16 / bytes;
    __m256i upper[8], lower[8];
    load_columns(in, in_pitch, bytes, upper);
    load_columns(in + 2 * n * in_pitch, in_pitch, bytes, lower);
    UNROLLED
    for (int i = 0; i < n; i++) {
        char *line = out + i * out_pitch;
        if (streaming) {
            _mm256_stream_si256((__m256i *)line, upper[i]);
            _mm256_stream_si256((__m256i *)line + 1, lower[i]);
        } else {
            _mm256_storeu_si256((__m256i_u *)line, upper[i]);
            _mm256_storeu_si256((__m256i_u *)line + 1, lower[i]);
        }
    }
}

INLINED void transpose_blocks(const ldr_copy *tile, int bytes) {
    const int64_t block_rows = LINE_BYTES / bytes, block_columns = 16 / bytes;
    const int64_t rows = tile->rows / block_rows * block_rows;
    const int64_t columns = tile->columns / block_columns * block_columns;
    const int64_t in_pitch = tile->source_strides.row * bytes;
    const int64_t out_pitch = tile->destination_strides.column * bytes;
    const char *in = tile->source;
    char *out = tile->destination;
    const bool streaming = ((uintptr_t)out | (uintptr_t)out_pitch) % LINE_BYTES == 0;
    for (int64_t column = 0; column < columns; column += block_columns)
        for (int64_t row = 0; row < rows; row += block_rows)
            transpose_block(in + row * in_pitch + column * bytes, in_pitch,
                            out + column * out_pitch + row * bytes, out_pitch, bytes, streaming);
    if (rows < tile->rows) {
        ldr_copy edge = ldr_copy_part(tile, rows, tile->rows - rows, 0, tile->columns);
        ldr_move_bits(&edge);
    }
    if (rows && columns < tile->columns) {
        ldr_copy edge = ldr_copy_part(tile, 0, rows, columns, tile->columns - columns);
        ldr_move_bits(&edge);
    }
}

VECTOR void transpose(const ldr_copy *tile) {
    switch (ldr_element_bytes(tile->source_type)) {
    case 2:
        transpose_blocks(tile, 2);
        break;
    case 4:
        transpose_blocks(tile, 4);
        break;
    default:
        ldr_move_bits(tile);
    }
}

static void finish(void) {
    _mm_sfence();
}

static bool supported(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

const ldr_steps *ldr_avx2_steps(void) {
    static const ldr_steps steps = {accumulate, cast, transpose, finish};
    /* Remembered, because CPUID traps to the hypervisor. 0 means not yet asked. */
    static atomic_int answer;
    if (!atomic_load(&answer))
        atomic_store(&answer, supported() ? 1 : -1);
    return atomic_load(&answer) > 0 ? &steps : NULL;
}
#else
const ldr_steps *ldr_avx2_steps(void) {
    return NULL;
}
#endif
