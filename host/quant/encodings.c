#include "host/quant/encodings.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/json_text.h"
#include "host/formats/limits.h"

#include <inttypes.h>
#include <stdio.h>

enum { MAX_COMPONENTS = 16, MAX_STATE_BYTES = 4096 };

#define BIT(dtype) ((uint64_t)1 << (dtype))
#define FLOATS (BIT(LDR_F16) | BIT(LDR_BF16) | BIT(LDR_F32))
#define ANY_DTYPE UINT64_MAX
_Static_assert(LDR_DTYPE_COUNT <= 64, "a set of dtypes is one word");

/* A matrix whose components are being gathered. */
typedef struct builder {
    const ldr_checkpoint *checkpoint;
    const ldr_quantisation *quantisation;
    const ldr_scheme *scheme;
    const ldr_stored *values;
    ldr_arena *arena;
    ldr_error *error;
    ldr_packed packed;
    ldr_component components[MAX_COMPONENTS];
} builder;

/* A component that is wanted. A suffix that starts with a letter replaces the weight's last word,
 * and any other is added to its name. */
typedef struct wanted {
    ldr_component_kind kind;
    const char *suffix;
    uint64_t dtypes;
    ldr_grain grain;
    bool transposed, optional;
} wanted;

static const ldr_grain whole = {LDR_WHOLE_AXIS, LDR_WHOLE_AXIS};

/* The tensor named by the first `length` bytes of another's name, and a suffix. */
static const ldr_stored *beside(const ldr_checkpoint *checkpoint, const char *name, size_t length,
                                const char *suffix, int shard) {
    char joined[LDR_MAX_STORED_NAME_BYTES + 64];
    snprintf(joined, sizeof joined, "%.*s%s", (int)length, name, suffix);
    return ldr_checkpoint_find(checkpoint, joined, shard);
}

static int dropped_words(const char *suffix) {
    return *suffix >= 'a' && *suffix <= 'z';
}

static const ldr_stored *find(const builder *made, const char *suffix) {
    const char *name = made->packed.name;
    size_t length = ldr_stem_length(name, dropped_words(suffix));
    return beside(made->checkpoint, name, length, suffix, made->values->shard);
}

static int64_t elements_of(const ldr_stored *stored) {
    ldr_extent extent = ldr_matrix_extent(stored->dtype, stored->shape, stored->ndim);
    return extent.rows * extent.columns;
}

static bool is_contiguous(const ldr_stored *stored) {
    const ldr_piece *piece = stored->pieces;
    return stored->piece_count == 1 && (piece->rows == 1 || piece->strides.row == piece->columns) &&
           (piece->columns == 1 || piece->strides.column == 1);
}

static ldr_status misfit(const builder *made, const ldr_stored *stored, const char *expected) {
    return ldr_fail(made->error, LDR_ERROR_MODEL,
                    "%s: %s is %s %s, but as the configuration describes %s it should be %s. Do "
                    "the weights and the configuration belong together?",
                    stored->file, stored->name, ldr_dtype_of(stored->dtype)->name,
                    ldr_shape_text(stored->shape, stored->ndim).text, made->packed.encoding,
                    expected);
}

/* Finds a component, and checks all but its shape. *added is NULL if an optional one is absent. */
static ldr_status add_any_shape(builder *made, wanted want, ldr_component **added) {
    const ldr_stored *stored = find(made, want.suffix);
    *added = NULL;
    if (!stored && want.optional)
        return LDR_OK;
    if (!stored) {
        const char *name = ldr_component_name(made->arena, made->packed.name,
                                              dropped_words(want.suffix), want.suffix);
        return ldr_fail(made->error, LDR_ERROR_MODEL,
                        "%s is incomplete: %s is missing, without which the %s weight %s has no "
                        "meaning",
                        made->checkpoint->path, name ? name : want.suffix, made->packed.encoding,
                        made->values->name);
    }
    if (!(want.dtypes & BIT(stored->dtype)))
        return misfit(made, stored, ldr_dtype_of(__builtin_ctzll(want.dtypes))->name);
    if (!is_contiguous(stored))
        return misfit(made, stored, "contiguous, and not empty");
    *added = &made->components[made->packed.count++];
    **added =
        (ldr_component){want.kind, stored, dropped_words(want.suffix), want.suffix, whole, -1, -1};
    return LDR_OK;
}

/* One that goes with the matrix as a whole. `count` is its elements, or 0 for any number. */
static ldr_status add_whole(builder *made, wanted want, int64_t count) {
    ldr_component *added;
    LDR_TRY(add_any_shape(made, want, &added));
    if (!added || count == 0 || elements_of(added->stored) == count)
        return LDR_OK;
    char expected[48];
    snprintf(expected, sizeof expected, "%" PRId64 " in number", count);
    return misfit(made, added->stored, expected);
}

/* Matches a stored shape to [sheets, first, second], where an axis of size 1 may be left out. */
static bool match_axes(const ldr_stored *stored, const int64_t sizes[3], int axes[3]) {
    int next = 0;
    for (int i = 0; i < 3; i++) {
        bool present = next < stored->ndim && stored->shape[next] == sizes[i] &&
                       (sizes[i] > 1 || stored->ndim - next >= 3 - i);
        if (!present && sizes[i] > 1)
            return false;
        axes[i] = present ? next++ : -1;
    }
    return next == stored->ndim;
}

/* One with an element for each grain. */
static ldr_status add_grid(builder *made, wanted want) {
    const ldr_packed *packed = &made->packed;
    const int64_t of_sheet = packed->outputs / packed->sheets;
    ldr_component *added;
    LDR_TRY(add_any_shape(made, want, &added));
    if (!added)
        return LDR_OK;
    const ldr_stored *stored = added->stored;
    added->grain = want.grain;
    if (packed->sheets > 1 && want.grain.outputs >= of_sheet)
        added->grain.outputs = of_sheet;
    if (packed->sheets > 1 && of_sheet % added->grain.outputs != 0)
        return misfit(made, made->values, "whole blocks of rows in each expert");
    int64_t outputs = ldr_grains(of_sheet, want.grain.outputs);
    int64_t inputs = ldr_grains(packed->inputs, want.grain.inputs);
    /* A rank that holds some of the shuffled inputs has all of their groups. */
    if (packed->shuffled && made->checkpoint->sharding == LDR_RANKS && stored->ndim == 2 &&
        (want.kind == LDR_COMPONENT_SCALES || want.kind == LDR_COMPONENT_ZEROS))
        inputs = LDR_MAX(inputs, stored->shape[!want.transposed]);
    const int64_t sizes[] = {packed->sheets, want.transposed ? inputs : outputs,
                             want.transposed ? outputs : inputs};
    int axes[3], plain = packed->sheets == 1;
    if (!match_axes(stored, sizes, axes) || inputs >= LDR_WHOLE_AXIS)
        return misfit(made, stored, ldr_shape_text(sizes + plain, 3 - plain).text);
    added->output_axis = axes[1 + want.transposed];
    added->input_axis = axes[2 - want.transposed];
    return LDR_OK;
}

static ldr_status set_size(builder *made, int64_t sheets, int64_t outputs, int64_t inputs) {
    if (sheets < 1 || outputs < 1 || inputs < 1 || inputs >= LDR_WHOLE_AXIS ||
        !ldr_multiply(sheets, outputs, &outputs) || outputs >= LDR_WHOLE_AXIS)
        return misfit(made, made->values, "a matrix with sides from 1 to 2^31");
    made->packed.sheets = sheets;
    made->packed.outputs = outputs;
    made->packed.inputs = inputs;
    return LDR_OK;
}

/* Takes the matrix's size from its values, whose elements each hold a grain. */
static ldr_status add_values(builder *made, wanted want) {
    const ldr_stored *values = made->values;
    if (values->ndim != 2 && (values->ndim != 3 || *want.suffix))
        return misfit(made, values, "a matrix");
    const int64_t *sides = values->shape + values->ndim - 2;
    LDR_TRY(set_size(made, values->ndim == 3 ? values->shape[0] : 1,
                     sides[want.transposed] * want.grain.outputs,
                     sides[!want.transposed] * want.grain.inputs));
    return add_grid(made, want);
}

#define WANT(what, name, ...) \
    ((wanted){.kind = LDR_COMPONENT_##what, .suffix = (name), __VA_ARGS__})

static ldr_status add_groups(builder *made, const char *suffix, bool optional) {
    return add_grid(made, WANT(GROUPS, suffix, .dtypes = BIT(LDR_I32), .grain = {LDR_WHOLE_AXIS, 1},
                               .optional = optional));
}

/* Scales of activations and of the key/value cache. */
static const char *const carried[] = {"input_scale",    "input_zero_point", "input_global_scale",
                                      "input_scale_ub", "activation_scale", "output_scale",
                                      "k_scale",        "v_scale",          "kv_scale"};

static ldr_status add_carried(builder *made) {
    for (size_t i = 0; made->packed.sheets == 1 && i < LDR_COUNT(carried); i++)
        LDR_TRY(
            add_whole(made, WANT(CARRIED, carried[i], .dtypes = ANY_DTYPE, .optional = true), 1));
    return LDR_OK;
}

/* ---- The encodings ---- */

static ldr_status describe_fp8(builder *made) {
    const uint64_t scale_types = FLOATS | BIT(LDR_F8_E8M0) | BIT(LDR_U8);
    /* Despite its name, weight_scale_inv multiplies too. */
    const char *scales = find(made, "_scale") ? "_scale" : "_scale_inv";
    if (find(made, "_scale") && find(made, "_scale_inv"))
        return misfit(made, find(made, "_scale"), "alone, without a weight_scale_inv");
    made->packed.codec = LDR_CODEC_E4M3;
    LDR_TRY(add_values(made, WANT(VALUES, "", .dtypes = BIT(LDR_F8_E4M3), .grain = {1, 1})));
    return add_grid(made,
                    WANT(SCALES, scales, .dtypes = scale_types, .grain = made->scheme->grain));
}

/* compressed-tensors packs zero points along the outputs. Its early versions did not pack them. */
static ldr_status add_integer_scales(builder *made) {
    const ldr_scheme *scheme = made->scheme;
    const ldr_stored *zeros = find(made, "_zero_point");
    wanted want = WANT(ZEROS, "_zero_point", .dtypes = BIT(LDR_I8), .grain = scheme->grain,
                       .optional = !scheme->asymmetric);
    if (scheme->encoding == LDR_ENCODING_PACKED && zeros && zeros->dtype == LDR_I32 &&
        scheme->grain.outputs == 1) {
        want.dtypes = BIT(LDR_I32);
        want.grain.outputs = 32 / scheme->bits;
    }
    LDR_TRY(add_grid(made, WANT(SCALES, "_scale", .dtypes = FLOATS, .grain = scheme->grain)));
    LDR_TRY(add_grid(made, want));
    return add_groups(made, "_g_idx", !scheme->shuffled);
}

static ldr_status describe_int8(builder *made) {
    made->packed.codec = LDR_CODEC_I8;
    LDR_TRY(add_values(made, WANT(VALUES, "", .dtypes = BIT(LDR_I8), .grain = {1, 1})));
    return add_integer_scales(made);
}

static ldr_status describe_packed(builder *made) {
    const int bits = made->scheme->bits;
    ldr_packed *packed = &made->packed;
    packed->codec = bits == 8 ? LDR_CODEC_U8 : bits == 4 ? LDR_CODEC_NIBBLES : LDR_CODEC_WORDS_2;
    packed->zero = (float)(1 << (bits - 1));
    LDR_TRY(
        add_values(made, WANT(VALUES, "_packed", .dtypes = BIT(LDR_I32), .grain = {1, 32 / bits})));
    LDR_TRY(add_whole(made, WANT(SHAPE, "_shape", .dtypes = BIT(LDR_I64) | BIT(LDR_I32)), 2));
    /* Only the stated shape tells 4 bits in groups of 128 from 8 bits in groups of 64. With one
     * scheme it is left to be checked when the matrix is decoded, which saves a read. */
    if (made->quantisation->count > 1) {
        const ldr_stored *shape = find(made, "_shape");
        uint64_t bytes = (uint64_t)ldr_element_bytes(ldr_dtype_of(shape->dtype)->element);
        int64_t inputs = 0;
        LDR_TRY(ldr_source_read(shape->pieces->source, shape->pieces->offset + bytes, &inputs,
                                bytes, made->error));
        if (inputs != packed->inputs)
            return misfit(made, made->values, "as wide as its weight_shape says");
    }
    return add_integer_scales(made);
}

static ldr_status describe_nvfp4(builder *made) {
    made->packed.codec = LDR_CODEC_NIBBLES;
    made->packed.e2m1 = true;
    LDR_TRY(add_values(made, WANT(VALUES, "_packed", .dtypes = BIT(LDR_U8), .grain = {1, 2})));
    LDR_TRY(add_grid(
        made, WANT(SCALES, "_scale", .dtypes = BIT(LDR_F8_E4M3), .grain = made->scheme->grain)));
    return add_whole(made, WANT(OUTER_SCALES, "_global_scale", .dtypes = FLOATS), 1);
}

/* For GPTQ and AWQ. */
static ldr_status add_transposed(builder *made, ldr_grain values) {
    const ldr_scheme *scheme = made->scheme;
    const ldr_grain zeros = {32 / scheme->bits, scheme->grain.inputs};
    LDR_TRY(add_values(made, WANT(VALUES, "qweight", .dtypes = BIT(LDR_I32), .grain = values,
                                  .transposed = true)));
    LDR_TRY(add_grid(made, WANT(SCALES, "scales", .dtypes = FLOATS, .grain = scheme->grain,
                                .transposed = true)));
    return add_grid(
        made, WANT(ZEROS, "qzeros", .dtypes = BIT(LDR_I32), .grain = zeros, .transposed = true));
}

/* Version 1 stores each zero point less 1, which GPTQModel subtracts from the whole word: a zero
 * point of 0 borrows from the next field. */
static ldr_status describe_gptq(builder *made) {
    const int bits = made->scheme->bits;
    made->packed.codec = bits == 8   ? LDR_CODEC_WORDS_8
                         : bits == 4 ? LDR_CODEC_WORDS_4
                                     : LDR_CODEC_WORDS_2;
    if (made->scheme->zeros_less_one)
        made->packed.zero_word_offset = UINT32_MAX / ((1U << bits) - 1);
    LDR_TRY(add_transposed(made, (ldr_grain){1, 32 / bits}));
    return add_groups(made, "g_idx", !made->scheme->shuffled);
}

static ldr_status describe_awq(builder *made) {
    made->packed.codec = LDR_CODEC_AWQ;
    return add_transposed(made, (ldr_grain){8, 1});
}

static ldr_status take_state(builder *made, const ldr_stored *stored, const json_t *state) {
    const json_t *shape = json_object_get(state, "shape");
    ldr_packed *packed = &made->packed;
    int64_t outputs = 0, inputs = 0;
    double offset = 0;
    bool nested = json_object_get(state, "nested_blocksize");
    if (json_array_size(shape) != 2 || !ldr_json_whole(json_array_get(shape, 0), &outputs) ||
        !ldr_json_whole(json_array_get(shape, 1), &inputs) || inputs % 2 != 0 ||
        !ldr_json_whole(json_object_get(state, "blocksize"), &packed->flat.values) ||
        packed->flat.values < 2 || packed->flat.values >= LDR_WHOLE_AXIS ||
        (nested &&
         (!ldr_json_whole(json_object_get(state, "nested_blocksize"), &packed->flat.scales) ||
          packed->flat.scales < 1 || packed->flat.scales >= LDR_WHOLE_AXIS ||
          !ldr_json_number(json_object_get(state, "nested_offset"), &offset))))
        return misfit(made, stored, "JSON with a blocksize, and a matrix's shape of even width");
    packed->flat.offset = (float)offset;
    return set_size(made, 1, outputs, inputs);
}

static ldr_status read_state(builder *made, const ldr_stored *stored) {
    char text[MAX_STATE_BYTES];
    size_t length = (size_t)elements_of(stored);
    if (stored->dtype != LDR_U8 || length > sizeof text || !is_contiguous(stored))
        return misfit(made, stored, "a few bytes of JSON");
    LDR_TRY(
        ldr_source_read(stored->pieces->source, stored->pieces->offset, text, length, made->error));
    json_t *state = NULL;
    LDR_TRY(ldr_hjson_parse(text, length, LDR_SYNTAX_JSON, stored->name, &state, made->error));
    ldr_status status = take_state(made, stored, state);
    json_decref(state);
    return status;
}

#define NF4_STATE ".quant_state.bitsandbytes__nf4"
#define FP4_STATE ".quant_state.bitsandbytes__fp4"

/* The values may be labelled with any dtype. Only the state has the matrix's shape. */
static ldr_status describe_bitsandbytes(builder *made) {
    ldr_packed *packed = &made->packed;
    const char *state = find(made, FP4_STATE) ? FP4_STATE : NF4_STATE;
    const uint64_t single = BIT(LDR_F32);
    packed->codec = LDR_CODEC_NIBBLES_HIGH_FIRST;
    LDR_TRY(add_whole(made, WANT(VALUES, "", .dtypes = ANY_DTYPE), 0));
    LDR_TRY(add_whole(made, WANT(CARRIED, state, .dtypes = ANY_DTYPE), 0));
    LDR_TRY(read_state(made, find(made, state)));
    int64_t count = packed->outputs * packed->inputs,
            blocks = ldr_grains(count, packed->flat.values);
    if (elements_of(made->values) * ldr_element_bytes(ldr_dtype_of(made->values->dtype)->element) !=
        count / 2)
        return misfit(made, made->values,
                      "half a byte for each element of its quant_state's shape");
    LDR_TRY(add_whole(made, WANT(LEVELS, ".quant_map", .dtypes = single), 16));
    LDR_TRY(add_whole(made,
                      WANT(SCALES, ".absmax", .dtypes = packed->flat.scales ? BIT(LDR_U8) : single),
                      blocks));
    if (!packed->flat.scales)
        return LDR_OK;
    LDR_TRY(add_whole(made, WANT(SCALE_LEVELS, ".nested_quant_map", .dtypes = single), 256));
    return add_whole(made, WANT(OUTER_SCALES, ".nested_absmax", .dtypes = single),
                     ldr_grains(blocks, packed->flat.scales));
}

/* [experts, outputs, inputs / 32, 16] bytes, for a weight that is [experts, inputs, outputs]. */
static ldr_status describe_mxfp4(builder *made) {
    const int64_t *shape = made->values->shape;
    ldr_component *values;
    made->packed.codec = LDR_CODEC_NIBBLES;
    made->packed.e2m1 = made->packed.transposed = true;
    if (made->values->ndim != 4 || shape[3] != 16)
        return misfit(made, made->values, "[experts, outputs, inputs / 32, 16]");
    LDR_TRY(set_size(made, shape[0], shape[1], shape[2] * 32));
    LDR_TRY(add_any_shape(made, WANT(VALUES, "_blocks", .dtypes = BIT(LDR_U8)), &values));
    made->components[0].grain = (ldr_grain){1, 32};
    made->components[0].output_axis = 1;
    made->components[0].input_axis = 2;
    return add_grid(made, WANT(SCALES, "_scales", .dtypes = BIT(LDR_U8) | BIT(LDR_F8_E8M0),
                               .grain = made->scheme->grain));
}

static ldr_status describe_blocks(builder *made) {
    const ldr_stored *values = made->values;
    const ldr_dtype_info *type = ldr_dtype_of(values->dtype);
    const int ndim = values->ndim;
    int64_t sheets = 1;
    for (int i = 0; i < ndim - 2; i++)
        sheets *= values->shape[i];
    made->packed.codec = type->codec;
    LDR_TRY(
        set_size(made, sheets, ndim > 1 ? values->shape[ndim - 2] : 1, values->shape[ndim - 1]));
    LDR_TRY(add_whole(made, WANT(VALUES, "", .dtypes = ANY_DTYPE), 0));
    made->components[0].grain = (ldr_grain){1, type->block_elements};
    made->components[0].output_axis = ndim - 2;
    made->components[0].input_axis = ndim - 1;
    return LDR_OK;
}

/* A tensor holds an encoding's values if its name has that ending and it has one of those dtypes.
 * The weight's name has `weight_ending` in place of the ending. */
static const struct encoding {
    const char *name, *ending, *weight_ending;
    uint64_t dtypes;
    ldr_status (*describe)(builder *made);
} encodings[] = {
    [LDR_ENCODING_FP8] = {"FP8", "", "", BIT(LDR_F8_E4M3), describe_fp8},
    [LDR_ENCODING_INT8] = {"int-quantized", "weight", "weight", BIT(LDR_I8), describe_int8},
    [LDR_ENCODING_PACKED] = {"pack-quantized", "_packed", "", BIT(LDR_I32), describe_packed},
    [LDR_ENCODING_NVFP4] = {"NVFP4", "_packed", "", BIT(LDR_U8), describe_nvfp4},
    [LDR_ENCODING_GPTQ] = {"GPTQ", ".qweight", ".weight", ANY_DTYPE, describe_gptq},
    [LDR_ENCODING_AWQ] = {"AWQ", ".qweight", ".weight", ANY_DTYPE, describe_awq},
    [LDR_ENCODING_BITSANDBYTES] = {"bitsandbytes", "weight", "weight", BIT(LDR_U8),
                                   describe_bitsandbytes},
    [LDR_ENCODING_MXFP4] = {"MXFP4", "_blocks", "", ANY_DTYPE, describe_mxfp4},
};
_Static_assert(LDR_COUNT(encodings) == LDR_ENCODING_COUNT, "one row for each encoding");

static bool holds_values(const ldr_checkpoint *checkpoint, ldr_encoding encoding,
                         const ldr_stored *tensor) {
    const char *name = tensor->name;
    if (!ldr_ends_with(name, encodings[encoding].ending))
        return false;
    if (encoding == LDR_ENCODING_FP8 && strstr(name, "_scale"))
        return false;
    return encodings[encoding].dtypes & BIT(tensor->dtype) ||
           (encoding == LDR_ENCODING_BITSANDBYTES &&
            beside(checkpoint, name, strlen(name), ".absmax", tensor->shard));
}

static ldr_status keep(builder *made, ldr_packed **packed) {
    made->packed.components =
        ldr_arena_copy(made->arena, made->components, made->packed.count, sizeof(ldr_component));
    *packed = ldr_arena_copy(made->arena, &made->packed, 1, sizeof made->packed);
    return made->packed.components && *packed ? LDR_OK : ldr_out_of_memory(made->error);
}

static ldr_status try_scheme(builder *made, const ldr_scheme *scheme) {
    const struct encoding *encoding = &encodings[scheme->encoding];
    const char *name = made->values->name;
    int stem = (int)(strlen(name) - strlen(encoding->ending));
    made->scheme = scheme;
    made->packed = (ldr_packed){
        .name = ldr_arena_format(made->arena, "%.*s%s", stem, name, encoding->weight_ending),
        .encoding = encoding->name,
        .shuffled = scheme->shuffled};
    if (!made->packed.name)
        return ldr_out_of_memory(made->error);
    LDR_TRY(encoding->describe(made));
    return add_carried(made);
}

ldr_status ldr_find_packed(const ldr_checkpoint *checkpoint, const ldr_quantisation *quantisation,
                           const ldr_stored *values, ldr_arena *arena, ldr_packed **packed,
                           ldr_error *error) {
    builder made = {.checkpoint = checkpoint,
                    .quantisation = quantisation,
                    .values = values,
                    .arena = arena,
                    .error = error};
    *packed = NULL;
    if (ldr_dtype_of(values->dtype)->codec) {
        made.packed =
            (ldr_packed){.name = values->name, .encoding = ldr_dtype_of(values->dtype)->name};
        LDR_TRY(describe_blocks(&made));
        return keep(&made, packed);
    }
    /* The first scheme that fits decides. If none does, the last one says why. */
    ldr_status status = LDR_OK;
    for (size_t i = 0; i < quantisation->count && (status == LDR_OK || status == LDR_ERROR_MODEL);
         i++) {
        if (!holds_values(checkpoint, quantisation->schemes[i].encoding, values))
            continue;
        status = try_scheme(&made, &quantisation->schemes[i]);
        if (status == LDR_OK)
            return keep(&made, packed);
    }
    return status;
}
