#include "host/quant/packed.h"

#include "host/base/text.h"

const ldr_component *ldr_component_of(const ldr_packed *packed, ldr_component_kind kind) {
    for (size_t i = 0; i < packed->count; i++)
        if (packed->components[i].kind == kind)
            return &packed->components[i];
    return NULL;
}

size_t ldr_stem_length(const char *weight, int dropped_words) {
    size_t length = strlen(weight);
    for (int i = 0; i < dropped_words; i++) {
        length -= i > 0 && length > 0;
        while (length > 0 && weight[length - 1] != '.')
            length--;
    }
    return length;
}

const char *ldr_component_name(ldr_arena *arena, const char *weight, int dropped_words,
                               const char *suffix) {
    return ldr_arena_format(arena, "%.*s%s", (int)ldr_stem_length(weight, dropped_words), weight,
                            suffix);
}

ldr_piece ldr_component_piece(const ldr_packed *packed, const ldr_component *component) {
    const ldr_stored *stored = component->stored;
    ldr_piece piece = {.source = stored->pieces[0].source,
                       .offset = stored->pieces[0].offset,
                       .rows = ldr_grains(packed->outputs, component->grain.outputs)};
    piece.columns = stored->pieces[0].rows * stored->pieces[0].columns / piece.rows;
    piece.strides = ldr_component_transposed(component) ? (ldr_strides){1, piece.rows}
                                                        : (ldr_strides){piece.columns, 1};
    return piece;
}

ldr_copy ldr_packed_copy(const ldr_packed *packed, const ldr_piece *piece) {
    int64_t output = packed->transposed ? piece->row / packed->inputs * piece->columns : piece->row;
    return (ldr_copy){
        .rows = piece->rows,
        .columns = piece->columns,
        .source_strides = piece->strides,
        .source_type = LDR_ELEMENT_BITS8,
        .decoding = {.codec = (uint8_t)packed->codec,
                     .output = (int32_t)output,
                     .output_step = 1,
                     .input_step = 1,
                     .transposed = packed->transposed},
    };
}
