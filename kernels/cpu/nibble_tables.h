/* Decodes 4-bit codes to 16-bit floats by table. A group has only 16 values, so they are scaled and
 * rounded once, and byte shuffles then look up 32 codes at a time. avx2.c includes this after its
 * steps, and processors with AVX-512 run the same code. */

enum {
    LOOKED_UP = LDR_DECODED_COLUMNS,
    KEPT_TABLES = 16,
    LEAD_FACTOR = 4,     /* a row takes that much less time than in the other decoders */
    TURNED_OUTPUTS = 64, /* a vector of AWQ's words */
    TURNED_PITCH = LDR_TILE_ROWS / 2
};

/* The low and the high bytes of the 16 results, in both lanes. */
typedef struct result_table {
    vector low, high;
} result_table;

/* Scales that are powers of two repeat, so a table is kept for each of a few exponents. */
typedef struct result_tables {
    result_table kept[KEPT_TABLES];
    uint64_t keys[KEPT_TABLES];
    floats levels[2];
    sink rounding;
} result_tables;

INLINED void start_tables(result_tables *tables, const ldr_copy *tile) {
    const float *levels = tile->decoding.scales->levels;
    for (int i = 0; i < 2; i++)
        tables->levels[i] = levels ? load_singles(levels + i * FLOATS)
                                   : to_floats(lane_numbers() + (uint32_t)(i * FLOATS));
    /* Each has the exponent of another slot, so no scale matches it. */
    for (uint64_t slot = 0; slot < KEPT_TABLES; slot++)
        tables->keys[slot] = (slot + 1) << 23;
    tables->rounding = sink_of(tile);
}

INLINED result_table table_of(result_tables *tables, const ldr_scales *how, int64_t at) {
    uint64_t key = ldr_bits_of(how->scales[at]);
    if (how->zeros)
        key |= (uint64_t)ldr_bits_of(how->zeros[at]) << 32;
    const uint64_t slot = (key >> 23) % KEPT_TABLES;
    if (tables->keys[slot] == key)
        return tables->kept[slot];
    const float scale = how->scales[at], zero = how->zeros ? how->zeros[at] : how->zero;
    vector results;
    tables->rounding.row = (char *)&results;
    put(&tables->rounding, 0, (tables->levels[0] - zero) * scale,
        (tables->levels[1] - zero) * scale);
    const vector apart = _mm256_setr_epi32(0x06040200, 0x0e0c0a08, 0x07050301, 0x0f0d0b09,
                                           0x06040200, 0x0e0c0a08, 0x07050301, 0x0f0d0b09);
    const vector bytes = _mm256_shuffle_epi8(results, apart);
    tables->keys[slot] = key;
    return tables->kept[slot] = (result_table){_mm256_permute4x64_epi64(bytes, 0x88),
                                               _mm256_permute4x64_epi64(bytes, 0xdd)};
}

INLINED void look_up_codes(result_table table, const uint8_t *cells, bool high_first,
                           bool streaming, char *out) {
    /* A byte to each 16 bits, in the order that unpacking within lanes undoes. */
    const vector spread =
        _mm256_setr_epi8(0, -1, 1, -1, 2, -1, 3, -1, 8, -1, 9, -1, 10, -1, 11, -1, 4, -1, 5, -1, 6,
                         -1, 7, -1, 12, -1, 13, -1, 14, -1, 15, -1);
    const halfwords pairs = (halfwords)_mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i_u *)cells)), spread);
    const vector codes =
        (vector)((high_first ? pairs >> 4 | pairs << 8 : pairs | pairs << 4) & 0x0f0f);
    const vector low = _mm256_shuffle_epi8(table.low, codes);
    const vector high = _mm256_shuffle_epi8(table.high, codes);
    const vector first = _mm256_unpacklo_epi8(low, high), second = _mm256_unpackhi_epi8(low, high);
    if (streaming) {
        stream(out, first);
        stream(out + VECTOR_BYTES, second);
    } else {
        store(out, first);
        store(out + VECTOR_BYTES, second);
    }
}

/* A row of the tile is inputs of one output, two to a byte. */
INLINED bool look_up_rows(const ldr_copy *tile, bool high_first, bool turned, bool streaming) {
    const ldr_decoding decoding = tile->decoding;
    const ldr_scales how = *decoding.scales;
    const int64_t rows = tile->rows, columns = tile->columns, pitch = tile->source_strides.row;
    const int64_t group = (uint32_t)decoding.input / how.group_inputs;
    const int64_t first_end = (group + 1) * how.group_inputs - decoding.input;
    const int64_t scale_bytes = (uint32_t)columns / how.group_inputs * (int64_t)sizeof(float);
    const int64_t scale_pitch = how.block_stride * (int64_t)sizeof(float);
    const uint8_t *cells = tile->source;
    char *out = tile->destination;
    result_tables tables;
    start_tables(&tables, tile);
    for (int64_t row = 0; row < rows; row++, cells += pitch, out += tables.rounding.pitch) {
        const uint32_t output = (uint32_t)(decoding.output + row * decoding.output_step);
        const int64_t block = how.block_outputs > 1 ? output / how.block_outputs : output;
        int64_t at = block * how.block_stride + group * how.group_stride - how.first;
        if (!turned) {
            prefetch_row(cells, columns / 2, LEAD_FACTOR * pitch);
            prefetch_row(how.scales + at, scale_bytes, LEAD_FACTOR * scale_pitch);
        }
        result_table table = table_of(&tables, &how, at);
        for (int64_t column = 0, end = first_end; column < columns; column += LOOKED_UP) {
            if (column == end) {
                table = table_of(&tables, &how, at += how.group_stride);
                end += how.group_inputs;
            }
            look_up_codes(table, cells + (uint64_t)column / 2, high_first, streaming,
                          out + 2 * column);
        }
    }
    return stayed_finite(&tables.rounding);
}

/* Word i of the four vectors becomes 16 bytes at out + i * pitch. */
INLINED void store_turned(const vector four[4], uint8_t *out, int64_t pitch) {
    const vector a = _mm256_unpacklo_epi32(four[0], four[1]);
    const vector b = _mm256_unpacklo_epi32(four[2], four[3]);
    const vector c = _mm256_unpackhi_epi32(four[0], four[1]);
    const vector d = _mm256_unpackhi_epi32(four[2], four[3]);
    const vector turned[] = {_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b),
                             _mm256_unpacklo_epi64(c, d), _mm256_unpackhi_epi64(c, d)};
    LDR_UNROLLED
    for (int64_t i = 0; i < 4; i++)
        _mm256_storeu2_m128i((__m128i_u *)(out + (4 + i) * pitch), (__m128i_u *)(out + i * pitch),
                             turned[i]);
}

/* In each lane, field f of word i changes places with field i of word f. */
INLINED void transpose_fields(words eight[8]) {
    LDR_UNROLLED
    for (int distance = 4; distance > 0; distance /= 2) {
        const uint32_t mask = distance == 4 ? 0x0000ffff : distance == 2 ? 0x00ff00ff : 0x0f0f0f0f;
        LDR_UNROLLED
        for (int i = 0; i < 8; i++) {
            if (i & distance)
                continue;
            const words change = (eight[i] >> 4 * distance ^ eight[i + distance]) & mask;
            eight[i + distance] ^= change;
            eight[i] ^= change << 4 * distance;
        }
    }
}

/* Both give 32 inputs of TURNED_OUTPUTS outputs as rows of nibbles. */
INLINED void turn_words(const uint8_t *in, int64_t pitch, uint8_t *out) {
    for (int64_t output = 0; output < TURNED_OUTPUTS; output += FLOATS) {
        vector four[4];
        LDR_UNROLLED
        for (int64_t i = 0; i < 4; i++) {
            prefetch((const char *)in + i * pitch + 4 * output, TILE_LEAD_BYTES);
            four[i] = load(in + i * pitch + 4 * output);
        }
        store_turned(four, out + output * TURNED_PITCH, TURNED_PITCH);
    }
}

INLINED void turn_awq(const uint8_t *in, int64_t pitch, uint8_t *out) {
    words fields[4][8];
    for (int64_t word = 0; word < 4; word++) {
        LDR_UNROLLED
        for (int64_t i = 0; i < 8; i++) {
            prefetch((const char *)in + (8 * word + i) * pitch, 2 * LDR_LINE_BYTES);
            fields[word][i] = (words)load(in + (8 * word + i) * pitch);
        }
        transpose_fields(fields[word]);
    }
    for (int64_t output = 0; output < 8; output++) {
        const int field = ldr_awq_field((int)output);
        const vector four[] = {(vector)fields[0][field], (vector)fields[1][field],
                               (vector)fields[2][field], (vector)fields[3][field]};
        store_turned(four, out + output * TURNED_PITCH, 8 * (int64_t)TURNED_PITCH);
    }
}

/* GPTQ and AWQ store the transpose of what engines want. Turning the codes moves a quarter of the
 * bytes that turning the results would. */
INLINED bool look_up_turned(const ldr_copy *tile) {
    const bool awq = tile->decoding.codec == LDR_CODEC_AWQ;
    const int64_t pitch = tile->source_strides.row;
    LDR_LINE_ALIGNED uint8_t nibbles[TURNED_OUTPUTS * TURNED_PITCH];
    ldr_copy turned = ldr_copy_swapped(tile);
    turned.rows = TURNED_OUTPUTS;
    turned.source = nibbles;
    turned.source_strides.row = TURNED_PITCH;
    const int64_t out_pitch = 2 * turned.destination_strides.row;
    const bool whole_lines =
        ((uintptr_t)turned.destination | (uintptr_t)out_pitch) % LDR_LINE_BYTES == 0;
    for (int64_t output = 0; output < tile->columns; output += TURNED_OUTPUTS) {
        const uint8_t *in = (const uint8_t *)tile->source + (awq ? output / 2 : 4 * output);
        for (int64_t input = 0; input < tile->rows; input += LOOKED_UP) {
            if (awq)
                turn_awq(in + input * pitch, pitch, nibbles + input / 2);
            else
                turn_words(in + input / 8 * pitch, pitch, nibbles + input / 2);
        }
        if (!look_up_rows(&turned, false, true, whole_lines))
            return false;
        turned.destination = (char *)turned.destination + TURNED_OUTPUTS * out_pitch;
        turned.decoding.output += TURNED_OUTPUTS;
    }
    return true;
}

__attribute__((target("avx2,f16c,fma"))) bool ldr_decode_by_tables(const ldr_copy *tile) {
    const ldr_decoding *decoding = &tile->decoding;
    const ldr_scales *how = decoding->scales;
    const ldr_codec codec = decoding->codec;
    const int64_t inputs = decoding->transposed ? tile->rows : tile->columns;
    if (!how || how->groups || ldr_field_width(codec) != 4 || decoding->input_step != 1 ||
        ldr_element_bytes(tile->destination_type) != 2 ||
        tile->source_strides.column != ldr_cell_of(codec).bytes ||
        (decoding->input | inputs) % LOOKED_UP != 0 ||
        (how->group_inputs % LOOKED_UP != 0 && how->group_inputs < decoding->input + inputs))
        return false;
    if (ldr_cell_of(codec).bytes == 4)
        return decoding->transposed && tile->destination_strides.row == 1 &&
               inputs <= LDR_TILE_ROWS && decoding->output_step == 1 && decoding->output % 8 == 0 &&
               tile->columns % TURNED_OUTPUTS == 0 && look_up_turned(tile);
    if (decoding->transposed || tile->destination_strides.column != 1)
        return false;
    return codec == LDR_CODEC_NIBBLES ? look_up_rows(tile, false, false, false)
                                      : look_up_rows(tile, true, false, false);
}
