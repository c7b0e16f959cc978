#include "host/quant/window.h"

#include "host/base/checked.h"
#include "kernels/codecs.h"
#include "kernels/cpu/float_mode.h"

#include <inttypes.h>

/* A window's outputs start and end at such a multiple, so that it has whole words of zero points,
 * and so that copies of alternating outputs have the same one. */
enum { OUTPUT_MULTIPLE = 16, ALIGNMENT = 64 };

static uint64_t take(ldr_window *window, int64_t bytes) {
    uint64_t at = window->bytes;
    window->bytes += ldr_round_up((uint64_t)bytes, ALIGNMENT);
    return at;
}

/* Reads a rectangle of a component's grains, densely and in the stored order. Floats become fp32,
 * but for a narrow window's scales. */
static void read_grains(ldr_window *window, const ldr_component *component, ldr_piece wanted) {
    const ldr_dtype dtype = component->stored->dtype;
    const ldr_piece whole = ldr_component_piece(window->packed, component);
    const ldr_element from = ldr_dtype_of(dtype)->element;
    const bool stays =
        window->narrow && component->kind == LDR_COMPONENT_SCALES && from != LDR_ELEMENT_F64;
    const ldr_element to = ldr_dtype_castable(dtype) && !stays ? LDR_ELEMENT_F32 : from;
    window->reads[component->kind] = (ldr_window_read){
        .source = whole.source,
        .source_offset = whole.offset +
                         (uint64_t)ldr_byte_offset(whole.strides, from, wanted.row, wanted.column),
        .offset = take(window, wanted.rows * wanted.columns * ldr_element_bytes(to)),
        .copy = {.rows = wanted.rows,
                 .columns = wanted.columns,
                 .source_strides = whole.strides,
                 .destination_strides = ldr_component_transposed(component)
                                            ? (ldr_strides){1, wanted.rows}
                                            : (ldr_strides){wanted.columns, 1},
                 .source_type = from,
                 .destination_type = to}};
}

/* Elements `first` to `end` of a component that is one row. */
static void read_run(ldr_window *window, ldr_component_kind kind, int64_t first, int64_t end) {
    const ldr_component *component = ldr_component_of(window->packed, kind);
    if (component)
        read_grains(window, component,
                    (ldr_piece){.rows = 1, .column = first, .columns = end - first});
}

static int64_t common_divisor(int64_t a, int64_t b) {
    return b == 0 ? a : common_divisor(b, a % b);
}

static void set_grid(ldr_window *window, ldr_grain grain, bool transposed) {
    int64_t block_stride = transposed ? 1 : window->groups;
    int64_t group_stride = transposed ? window->blocks : 1;
    window->scales =
        (ldr_scales){.first = window->block * block_stride + window->group * group_stride,
                     .first_input = (int32_t)window->input,
                     .input_count = (uint32_t)window->inputs,
                     .count = (uint32_t)(window->blocks * window->groups),
                     .block_outputs = (uint32_t)grain.outputs,
                     .group_inputs = (uint32_t)grain.inputs,
                     .block_stride = (uint32_t)block_stride,
                     .group_stride = (uint32_t)group_stride,
                     .zero = window->packed->zero};
}

/* Where blocks run on across rows, the grid is as fine as every block's start needs. */
static void plan_flat(ldr_window *window) {
    const ldr_packed *packed = window->packed;
    const int64_t size = packed->flat.values, grain = common_divisor(packed->inputs, size);
    const int64_t first = window->output * packed->inputs / size;
    const int64_t end = ldr_grains((window->output + window->outputs) * packed->inputs, size);
    window->block = window->output;
    window->blocks = window->outputs;
    window->groups = packed->inputs / grain;
    window->input = 0;
    window->inputs = packed->inputs;
    set_grid(window, (ldr_grain){1, grain}, false);
    read_run(window, LDR_COMPONENT_SCALES, first, end);
    read_run(window, LDR_COMPONENT_LEVELS, 0, 16);
    read_run(window, LDR_COMPONENT_SCALE_LEVELS, 0, 256);
    if (packed->flat.scales)
        read_run(window, LDR_COMPONENT_OUTER_SCALES, first / packed->flat.scales,
                 ldr_grains(end, packed->flat.scales));
    window->scales_at = take(window, window->blocks * window->groups * (int64_t)sizeof(float));
}

static void plan_grid(ldr_window *window) {
    const ldr_packed *packed = window->packed;
    const ldr_component *scales = ldr_component_of(packed, LDR_COMPONENT_SCALES);
    const ldr_component *zeros = ldr_component_of(packed, LDR_COMPONENT_ZEROS);
    const ldr_grain grain = scales->grain;
    const int64_t end = window->output + window->outputs;
    window->block = window->output / grain.outputs;
    window->blocks = ldr_grains(end, grain.outputs) - window->block;
    window->group = window->input / grain.inputs;
    window->groups = ldr_grains(window->input + window->inputs, grain.inputs) - window->group;
    if (ldr_component_of(packed, LDR_COMPONENT_GROUPS)) {
        window->group = 0;
        window->groups = ldr_component_piece(packed, scales).columns;
    }
    set_grid(window, grain, ldr_component_transposed(scales));
    const int64_t bytes = window->blocks * window->groups * (int64_t)sizeof(float);
    ldr_piece wanted = {.row = window->block,
                        .rows = window->blocks,
                        .column = window->group,
                        .columns = window->groups};
    read_grains(window, scales, wanted);
    window->scales_at = window->narrow || ldr_dtype_castable(scales->stored->dtype)
                            ? window->reads[LDR_COMPONENT_SCALES].offset
                            : take(window, bytes);
    if (zeros) {
        wanted.row = window->output / zeros->grain.outputs;
        wanted.rows = ldr_grains(end, zeros->grain.outputs) - wanted.row;
        read_grains(window, zeros, wanted);
        window->zeros_at = take(window, bytes);
    }
    read_run(window, LDR_COMPONENT_GROUPS, window->input, window->input + window->inputs);
    read_run(window, LDR_COMPONENT_OUTER_SCALES, 0, 1);
    read_run(window, LDR_COMPONENT_SHAPE, 0, 2);
    window->levels_at = take(window, 16 * sizeof(float));
}

void ldr_window_plan(const ldr_packed *packed, const ldr_copy *copy, bool for_gpu,
                     ldr_window *window) {
    const ldr_decoding *decoding = &copy->decoding;
    int64_t outputs = decoding->transposed ? copy->columns : copy->rows;
    int64_t inputs = decoding->transposed ? copy->rows : copy->columns;
    int64_t last = decoding->output + (outputs - 1) * decoding->output_step;
    *window = (ldr_window){.packed = packed,
                           .narrow = for_gpu && !packed->flat.values,
                           .output = (int64_t)decoding->output / OUTPUT_MULTIPLE * OUTPUT_MULTIPLE,
                           .input = decoding->input,
                           .inputs = (inputs - 1) * decoding->input_step + 1};
    window->outputs =
        LDR_MIN((last / OUTPUT_MULTIPLE + 1) * OUTPUT_MULTIPLE, packed->outputs) - window->output;
    if (packed->flat.values)
        plan_flat(window);
    else
        plan_grid(window);
}

bool ldr_window_equal(const ldr_window *a, const ldr_window *b) {
    return a->packed == b->packed && a->narrow == b->narrow && a->output == b->output &&
           a->outputs == b->outputs && a->input == b->input && a->inputs == b->inputs;
}

/* ---- After the reads ---- */

/* NULL if the matrix has no such component. */
static const void *read_of(const ldr_window *window, const char *memory, ldr_component_kind kind) {
    return window->reads[kind].source ? memory + window->reads[kind].offset : NULL;
}

/* Double quantisation: block b's scale is levels[byte b] * outer[b / 256] + offset. */
static void spread_flat_scales(const ldr_window *window, const char *memory, float *scales) {
    const ldr_packed *packed = window->packed;
    const void *stored = read_of(window, memory, LDR_COMPONENT_SCALES);
    const float *levels = read_of(window, memory, LDR_COMPONENT_SCALE_LEVELS);
    const float *outer = read_of(window, memory, LDR_COMPONENT_OUTER_SCALES);
    const int64_t per_block = packed->flat.values / window->scales.group_inputs;
    const int64_t first = window->scales.first, count = window->scales.count;
    int64_t left = per_block - first % per_block;
    int64_t left_of_outer =
        outer ? packed->flat.scales - first / per_block % packed->flat.scales : 0;
    for (int64_t i = 0, block = 0; i < count; block++, left = per_block) {
        float scale = outer
                          ? levels[((const uint8_t *)stored)[block]] * *outer + packed->flat.offset
                          : ((const float *)stored)[block];
        for (; left > 0 && i < count; left--)
            scales[i++] = scale;
        if (outer && --left_of_outer == 0) {
            outer++;
            left_of_outer = packed->flat.scales;
        }
    }
}

/* A byte is E8M0, or for NVFP4 an E4M3 that is divided by the global scale before it is used. */
static void widen_byte_scales(const ldr_window *window, const char *memory, float *scales) {
    const uint8_t *bytes = read_of(window, memory, LDR_COMPONENT_SCALES);
    const float *global = read_of(window, memory, LDR_COMPONENT_OUTER_SCALES);
    float meanings[256];
    for (uint32_t byte = 0; byte < LDR_COUNT(meanings); byte++)
        meanings[byte] = global ? ldr_e4m3(byte) / *global : ldr_e8m0(byte);
    for (size_t i = 0, count = window->scales.count; i < count; i++)
        scales[i] = meanings[bytes[i]];
}

static void state_form(ldr_window *window, const char *memory) {
    const ldr_element type = window->reads[LDR_COMPONENT_SCALES].copy.destination_type;
    const float *global = read_of(window, memory, LDR_COMPONENT_OUTER_SCALES);
    if (type == LDR_ELEMENT_BITS8) {
        window->scales.form = global ? LDR_SCALES_E4M3 : LDR_SCALES_E8M0;
        window->scales.divisor = global ? *global : 1;
    } else if (type != LDR_ELEMENT_F32) {
        window->scales.form = type == LDR_ELEMENT_F16 ? LDR_SCALES_F16 : LDR_SCALES_BF16;
    }
}

/* A word holds the zero points of neighbouring outputs, in the order that the values have. */
static void unpack_zeros(const ldr_window *window, const char *memory, float *zeros) {
    const ldr_packed *packed = window->packed;
    const ldr_copy *read = &window->reads[LDR_COMPONENT_ZEROS].copy;
    const void *stored = read_of(window, memory, LDR_COMPONENT_ZEROS);
    if (read->source_type == LDR_ELEMENT_BITS8) {
        for (size_t i = 0; i < window->scales.count; i++)
            zeros[i] = (float)((const int8_t *)stored)[i] + packed->zero;
        return;
    }
    const int width = ldr_field_width(packed->codec), fields = 32 / width;
    const int64_t step = window->scales.block_stride;
    int starts[16];
    for (int i = 0; i < fields; i++)
        starts[i] = width * (packed->codec == LDR_CODEC_AWQ ? ldr_awq_field(i) : i);
    for (int64_t group = 0; group < read->columns; group++) {
        float *next = zeros + group * window->scales.group_stride;
        const uint32_t *words = (const uint32_t *)stored + group * read->destination_strides.column;
        for (int64_t row = 0; row < read->rows; row++) {
            uint32_t word = words[row * read->destination_strides.row] + packed->zero_word_offset;
            int64_t count = LDR_MIN(fields, window->blocks - row * fields);
            for (int i = 0; i < count; i++)
                next[(row * fields + i) * step] = (float)(int)ldr_field(word, starts[i], width);
        }
    }
}

/* In place. Zero points are whole numbers, and at most 255 above the least that can be stored. */
static void narrow_zeros(ldr_window *window, float *zeros) {
    ldr_scales *scales = &window->scales;
    const bool is_signed = window->reads[LDR_COMPONENT_ZEROS].copy.source_type == LDR_ELEMENT_BITS8;
    const float least = is_signed ? window->packed->zero + INT8_MIN : 0;
    uint8_t *bytes = (uint8_t *)zeros;
    for (size_t i = 0, count = scales->count; i < count; i++)
        bytes[i] = (uint8_t)(zeros[i] - least);
    scales->zero = least;
    scales->zeros = NULL;
    scales->zero_bytes = bytes;
}

/* Groups in their natural order are left out, which lets the kernels take the faster way. */
static ldr_status take_groups(ldr_window *window, const int32_t *groups, ldr_error *error) {
    for (int64_t i = 0; i < window->inputs; i++) {
        if (groups[i] < 0 || groups[i] >= window->groups) {
            const ldr_stored *stored =
                ldr_component_of(window->packed, LDR_COMPONENT_GROUPS)->stored;
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s is damaged: %s puts input %" PRId64 " in group %" PRId32
                            ", which is out of range: this %s weight has %" PRId64 " groups",
                            stored->file, stored->name, window->input + i, groups[i],
                            window->packed->encoding, window->groups);
        }
        if ((uint32_t)groups[i] != (uint32_t)(window->input + i) / window->scales.group_inputs)
            window->scales.groups = groups;
    }
    return LDR_OK;
}

static ldr_status check_shape(const ldr_window *window, const void *stated, ldr_error *error) {
    const ldr_packed *packed = window->packed;
    const ldr_stored *stored = ldr_component_of(packed, LDR_COMPONENT_SHAPE)->stored;
    int64_t shape[2];
    for (int i = 0; i < 2; i++)
        shape[i] =
            stored->dtype == LDR_I64 ? ((const int64_t *)stated)[i] : ((const int32_t *)stated)[i];
    if (shape[0] == packed->outputs && shape[1] == packed->inputs)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s: %s says [%" PRId64 ", %" PRId64
                    "], but at the configuration's bits this %s "
                    "weight is [%" PRId64 ", %" PRId64 "]",
                    stored->file, stored->name, shape[0], shape[1], packed->encoding,
                    packed->outputs, packed->inputs);
}

/* Not inlined, so that no arithmetic moves across the change of mode. */
__attribute__((noinline)) static void fill_scales(ldr_window *window, char *memory) {
    float *scales = (float *)(memory + window->scales_at);
    window->scales.scales = scales;
    window->scales.levels = read_of(window, memory, LDR_COMPONENT_LEVELS);
    if (window->packed->flat.values)
        spread_flat_scales(window, memory, scales);
    else if (window->narrow)
        state_form(window, memory);
    else if (window->reads[LDR_COMPONENT_SCALES].copy.source_type == LDR_ELEMENT_BITS8)
        widen_byte_scales(window, memory, scales);
    if (window->packed->e2m1) {
        float *levels = (float *)(memory + window->levels_at);
        for (uint32_t nibble = 0; nibble < 16; nibble++)
            // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a window has memory
            levels[nibble] = ldr_e2m1(nibble);
        window->scales.levels = levels;
    }
    if (window->reads[LDR_COMPONENT_ZEROS].source) {
        unpack_zeros(window, memory, (float *)(memory + window->zeros_at));
        window->scales.zeros = (float *)(memory + window->zeros_at);
        if (window->narrow)
            narrow_zeros(window, (float *)(memory + window->zeros_at));
    }
}

/* Groups that may be in any order are all read. If they prove to be in their natural order, the
 * window needs only those of its own inputs, and a rank's GPU is sent no others. */
static void drop_other_groups(ldr_window *window) {
    ldr_scales *scales = &window->scales;
    if (scales->groups || scales->block_stride != 1 || window->groups == 1)
        return;
    const int64_t first = window->input / scales->group_inputs * window->blocks;
    const int64_t end =
        ldr_grains(window->input + window->inputs, scales->group_inputs) * window->blocks;
    scales->stored_scales += first * ldr_scale_bytes(scales->form);
    if (scales->zero_bytes)
        scales->zero_bytes += first;
    if (scales->zeros)
        scales->zeros += first;
    scales->first += first;
    scales->count = (uint32_t)(end - first);
}

ldr_status ldr_window_finish(ldr_window *window, char *memory, ldr_error *error) {
    const void *groups = read_of(window, memory, LDR_COMPONENT_GROUPS);
    const void *shape = read_of(window, memory, LDR_COMPONENT_SHAPE);
    if (groups)
        LDR_TRY(take_groups(window, groups, error));
    if (shape)
        LDR_TRY(check_shape(window, shape, error));
    ldr_float_mode mode = ldr_float_mode_reset();
    fill_scales(window, memory);
    ldr_float_mode_restore(mode);
    if (groups)
        drop_other_groups(window);
    return LDR_OK;
}
