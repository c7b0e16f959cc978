#include "host/quant/config.h"

#include "host/base/text.h"
#include "host/formats/json_text.h"
#include "host/storage/path.h"

#include <stdlib.h>
#include <strings.h>

static const char *const config_keys[] = {"quantization_config", "compression_config"};

/* What is being read, for messages. */
typedef struct reader {
    ldr_quantisation *out;
    const char *method;
    ldr_error *error;
} reader;

/* NULL if the key is absent or null. */
static json_t *value_of(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

/* The first of the keys that has a value, or else the first. The list ends with NULL. */
static const char *spelling(const json_t *object, const char *const *keys) {
    for (const char *const *key = keys; *key; key++)
        if (value_of(object, *key))
            return *key;
    return keys[0];
}
#define SPELLING(object, ...) spelling((object), (const char *const[]){__VA_ARGS__, NULL})

static ldr_status refuse(const reader *in, const json_t *object, const char *key,
                         const char *known) {
    const json_t *value = value_of(object, key);
    char *text = value ? ldr_json_write(value, 0) : NULL;
    ldr_error_set(in->error, LDR_ERROR_MODEL,
                  "%s: the model is quantised%s%s, and its %s is %.200s, which is not supported. "
                  "Known: %s. --layout raw loads the tensors as stored",
                  in->out->path, in->method ? " with " : "", in->method ? in->method : "", key,
                  text ? text : "missing", known);
    free(text);
    return LDR_ERROR_MODEL;
}

/* The position of the key's text in a list such as "a, b", in any case. `fallback` is the position
 * for an absent key, or -1 if it is required. `position` may be NULL. */
static ldr_status choose(const reader *in, const json_t *object, const char *key, const char *list,
                         int fallback, int *position) {
    const char *text = ldr_json_plain_string(value_of(object, key)), *item = list;
    int found = value_of(object, key) ? -1 : fallback;
    for (int i = 0; text && *item; i++) {
        size_t length = strcspn(item, ",");
        if (strlen(text) == length && strncasecmp(text, item, length) == 0)
            found = i;
        item += length + (item[length] ? 2 : 0);
    }
    if (position)
        *position = found;
    return found < 0 ? refuse(in, object, key, list) : LDR_OK;
}

static ldr_status read_switch(const reader *in, const json_t *object, const char *key, bool *on) {
    const json_t *value = value_of(object, key);
    if (value && !json_is_boolean(value))
        return refuse(in, object, key, "true, false");
    *on = value ? json_is_true(value) : *on;
    return LDR_OK;
}

static ldr_status require(const reader *in, const json_t *object, const char *key, bool wanted) {
    bool on = wanted;
    LDR_TRY(read_switch(in, object, key, &on));
    return on == wanted ? LDR_OK : refuse(in, object, key, wanted ? "true" : "false");
}

static ldr_status read_bits(const reader *in, const json_t *object, const char *key,
                            const char *digits, int *bits) {
    int64_t number = 0;
    if (!ldr_json_whole(value_of(object, key), &number) || number < 1 || number > 9 ||
        !strchr(digits, '0' + (int)number))
        return refuse(in, object, key, digits);
    *bits = (int)number;
    return LDR_OK;
}

static bool is_size(const json_t *value, int64_t *size) {
    return ldr_json_whole(value, size) && *size > 0 && *size < LDR_WHOLE_AXIS;
}

static ldr_status read_group(const reader *in, const json_t *object, const char *key,
                             ldr_grain *grain) {
    int64_t size = 0;
    if (!is_size(value_of(object, key), &size) && size != -1)
        return refuse(in, object, key, "a positive number, or -1");
    *grain = (ldr_grain){1, size < 0 ? LDR_WHOLE_AXIS : size};
    return LDR_OK;
}

static ldr_status read_block(const reader *in, const json_t *object, const char *key,
                             ldr_grain *grain) {
    const json_t *sides = value_of(object, key);
    if (json_array_size(sides) == 2 && is_size(json_array_get(sides, 0), &grain->outputs) &&
        is_size(json_array_get(sides, 1), &grain->inputs))
        return LDR_OK;
    return refuse(in, object, key, "two positive numbers");
}

static ldr_status add_scheme(const reader *in, ldr_scheme scheme) {
    ldr_quantisation *out = in->out;
    for (const ldr_scheme *known = out->schemes; known < out->schemes + out->count; known++)
        if (known->encoding == scheme.encoding && known->bits == scheme.bits &&
            known->grain.outputs == scheme.grain.outputs &&
            known->grain.inputs == scheme.grain.inputs && known->asymmetric == scheme.asymmetric &&
            known->shuffled == scheme.shuffled)
            return LDR_OK;
    if (out->count == LDR_MAX_SCHEMES)
        return ldr_fail(in->error, LDR_ERROR_MODEL, "%s mixes more than %d kinds of quantisation",
                        out->path, LDR_MAX_SCHEMES);
    out->schemes[out->count++] = scheme;
    return LDR_OK;
}

/* ---- The methods ---- */

static const ldr_grain per_tensor = {LDR_WHOLE_AXIS, LDR_WHOLE_AXIS}, per_row = {1, LDR_WHOLE_AXIS};

static ldr_status read_fp8(const reader *in, const json_t *config) {
    ldr_scheme scheme = {.encoding = LDR_ENCODING_FP8, .bits = 8, .grain = per_tensor};
    LDR_TRY(choose(in, config, "fmt", "e4m3, float8_e4m3fn", 0, NULL));
    LDR_TRY(choose(in, config, "scale_fmt", "float, ue8m0", 0, NULL));
    LDR_TRY(choose(in, config, "expert_dtype", "fp8", 0, NULL));
    if (value_of(config, "weight_block_size"))
        LDR_TRY(read_block(in, config, "weight_block_size", &scheme.grain));
    return add_scheme(in, scheme);
}

static ldr_status read_fbgemm(const reader *in, const json_t *config) {
    (void)config;
    return add_scheme(in, (ldr_scheme){.encoding = LDR_ENCODING_FP8, .bits = 8, .grain = per_row});
}

static ldr_status read_strategy(const reader *in, const json_t *weights, ldr_grain *grain) {
    enum { TENSOR, CHANNEL, BLOCK, GROUP };
    int strategy;
    LDR_TRY(choose(in, weights, "strategy", "tensor, channel, block, group, tensor_group",
                   value_of(weights, "group_size") ? GROUP : TENSOR, &strategy));
    *grain = strategy == TENSOR ? per_tensor : per_row;
    if (strategy == BLOCK)
        return read_block(in, weights, "block_structure", grain);
    return strategy >= GROUP ? read_group(in, weights, "group_size", grain) : LDR_OK;
}

static ldr_status read_config_group(const reader *in, const json_t *config, const json_t *group) {
    enum { PACK, NVFP4 };
    const json_t *weights = value_of(group, "weights"), *order = value_of(weights, "actorder");
    int format, is_float, ordering = json_is_true(order);
    LDR_TRY(choose(in, value_of(group, "format") ? group : config, "format",
                   "pack-quantized, nvfp4-pack-quantized, float-quantized, int-quantized, "
                   "naive-quantized",
                   -1, &format));
    if (format <= NVFP4)
        LDR_TRY(choose(in, weights, "type", format == PACK ? "int" : "float", 0, NULL));
    LDR_TRY(choose(in, weights, "type", "int, float", 0, &is_float));
    if (!json_is_boolean(order))
        LDR_TRY(choose(in, weights, "actorder", "weight, group, static, dynamic", 0, &ordering));
    bool symmetric = true;
    LDR_TRY(is_float ? require(in, weights, "symmetric", true)
                     : read_switch(in, weights, "symmetric", &symmetric));
    ldr_scheme scheme = {.encoding = format == PACK    ? LDR_ENCODING_PACKED
                                     : format == NVFP4 ? LDR_ENCODING_NVFP4
                                     : is_float        ? LDR_ENCODING_FP8
                                                       : LDR_ENCODING_INT8,
                         .asymmetric = !symmetric,
                         .shuffled = ordering % 2};
    const char *widths = format == NVFP4 ? "4" : is_float ? "8" : "2, 4, 8";
    LDR_TRY(read_bits(in, weights, "num_bits", widths, &scheme.bits));
    LDR_TRY(read_strategy(in, weights, &scheme.grain));
    return add_scheme(in, scheme);
}

static ldr_status read_compressed_tensors(const reader *in, const json_t *config) {
    json_t *groups = value_of(config, "config_groups"), *group;
    const char *name;
    if (!json_is_object(groups))
        return refuse(in, config, "config_groups", "an object of groups");
    json_object_foreach(groups, name, group) {
        if (!json_is_object(group))
            return refuse(in, groups, name, "an object");
        if (value_of(group, "weights"))
            LDR_TRY(read_config_group(in, config, group));
    }
    return LDR_OK;
}

/* The keys that GPTQ's `dynamic` may override, over those that `scheme` has already. */
static ldr_status read_gptq_sizes(const reader *in, const json_t *object, bool required,
                                  ldr_scheme *scheme) {
    const char *bits = SPELLING(object, "bits", "w_bit", "wbits");
    const char *group = SPELLING(object, "group_size", "q_group_size");
    if (required || value_of(object, bits))
        LDR_TRY(read_bits(in, object, bits, "2, 4, 8", &scheme->bits));
    if (value_of(object, group))
        LDR_TRY(read_group(in, object, group, &scheme->grain));
    LDR_TRY(read_switch(in, object, "desc_act", &scheme->shuffled));
    return add_scheme(in, *scheme);
}

static ldr_status read_gptq(const reader *in, const json_t *config) {
    int version, other;
    LDR_TRY(choose(in, config, SPELLING(config, "checkpoint_format", "format"), "gptq, gptq_v2", 0,
                   &version));
    LDR_TRY(choose(in, config, "format", "gptq, gptq_v2", version, &other));
    if (other != version)
        return refuse(in, config, "format", "the same as checkpoint_format");
    LDR_TRY(choose(in, config, "pack_dtype", "int32", 0, NULL));
    LDR_TRY(require(in, config, "is_marlin_format", false));
    ldr_scheme scheme = {.encoding = LDR_ENCODING_GPTQ,
                         .grain = per_row,
                         .asymmetric = true,
                         .zeros_less_one = version == 0};
    LDR_TRY(read_gptq_sizes(in, config, true, &scheme));
    json_t *overrides;
    const char *pattern;
    json_object_foreach(value_of(config, "dynamic"), pattern, overrides) {
        ldr_scheme changed = scheme;
        if (!ldr_starts_with(pattern, "-:"))
            LDR_TRY(read_gptq_sizes(in, overrides, false, &changed));
    }
    return LDR_OK;
}

static ldr_status read_awq(const reader *in, const json_t *config) {
    ldr_scheme scheme = {.encoding = LDR_ENCODING_AWQ, .grain = {1, 128}, .asymmetric = true};
    const char *group = SPELLING(config, "group_size", "q_group_size");
    LDR_TRY(choose(in, config, "version", "gemm", 0, NULL));
    LDR_TRY(choose(in, config, "format", "gemm", 0, NULL));
    LDR_TRY(require(in, config, "zero_point", true));
    LDR_TRY(read_bits(in, config, SPELLING(config, "bits", "w_bit"), "4", &scheme.bits));
    if (value_of(config, group))
        LDR_TRY(read_group(in, config, group, &scheme.grain));
    return add_scheme(in, scheme);
}

static ldr_status read_bitsandbytes(const reader *in, const json_t *config) {
    LDR_TRY(require(in, config, SPELLING(config, "load_in_8bit", "_load_in_8bit"), false));
    LDR_TRY(choose(in, config, "bnb_4bit_quant_type", "nf4, fp4", 0, NULL));
    return add_scheme(in, (ldr_scheme){.encoding = LDR_ENCODING_BITSANDBYTES, .bits = 4});
}

static ldr_status read_mxfp4(const reader *in, const json_t *config) {
    (void)config;
    return add_scheme(in,
                      (ldr_scheme){.encoding = LDR_ENCODING_MXFP4, .bits = 4, .grain = {1, 32}});
}

/* The dtypes say it all. */
static ldr_status read_ggml(const reader *in, const json_t *config) {
    (void)in, (void)config;
    return LDR_OK;
}

/* With these, the decoded matrices are not the model's. GPTQModel's rotation, for one, is undone
 * on the activations while the model runs. */
static ldr_status refuse_transforms(const reader *in, const json_t *config) {
    static const char *const refused[] = {"sparsity_config", "transform_config", "rotation"};
    for (size_t i = 0; i < LDR_COUNT(refused); i++) {
        const json_t *value = value_of(config, refused[i]);
        if (value && (!json_is_object(value) || json_object_size(value) > 0))
            return refuse(in, config, refused[i], "none");
    }
    return LDR_OK;
}

ldr_status ldr_quantisation_parse(ldr_quantisation *quantisation, ldr_error *error) {
    static ldr_status (*const readers[])(const reader *, const json_t *) = {
        read_fp8,   read_fbgemm, read_compressed_tensors, read_gptq, read_awq, read_bitsandbytes,
        read_mxfp4, read_ggml};
    const json_t *config = quantisation->stated;
    reader in = {quantisation, NULL, error};
    int method;
    if (!config)
        return LDR_OK;
    LDR_TRY(choose(&in, config, "quant_method",
                   "fp8, fbgemm_fp8, compressed-tensors, gptq, awq, bitsandbytes, mxfp4, ggml", -1,
                   &method));
    in.method = json_string_value(value_of(config, "quant_method"));
    LDR_TRY(refuse_transforms(&in, config));
    return readers[method](&in, config);
}

/* ---- Finding it ---- */

static json_t *stated_in(const json_t *config) {
    const json_t *const places[] = {config, value_of(config, "text_config")};
    for (size_t i = 0; i < 2 * LDR_COUNT(config_keys); i++)
        if (value_of(places[i / 2], config_keys[i % 2]))
            return value_of(places[i / 2], config_keys[i % 2]);
    return NULL;
}

/* The tools from before transformers read these formats wrote a file of their own, with no method.
 * It counts only beside packed weights: a model that was decoded may still have it. */
static ldr_status read_side_file(const ldr_checkpoint *checkpoint, ldr_arena *arena,
                                 ldr_quantisation *out, ldr_error *error) {
    static const char *const names[] = {"quantize_config.json", "quant_config.json"};
    bool packed = false;
    for (size_t i = 0; !packed && i < checkpoint->tensors.count; i++)
        packed = ldr_ends_with(checkpoint->tensors.items[i].name, ".qweight");
    for (size_t i = 0; packed && checkpoint->folder && i < LDR_COUNT(names); i++) {
        const char *path = ldr_path_join(arena, checkpoint->folder, names[i]);
        if (!path)
            return ldr_out_of_memory(error);
        if (!ldr_files_exists(checkpoint->files, path))
            continue;
        out->path = path;
        LDR_TRY(ldr_json_read_object(checkpoint->files, path, &out->stated, error));
        const char *method = value_of(out->stated, "zero_point") ? "awq" : "gptq";
        if (!value_of(out->stated, "quant_method") &&
            json_object_set_new(out->stated, "quant_method", json_string(method)) != 0)
            return ldr_out_of_memory(error);
        break;
    }
    return LDR_OK;
}

ldr_status ldr_quantisation_find(const ldr_checkpoint *checkpoint, ldr_arena *arena,
                                 ldr_quantisation *quantisation, ldr_error *error) {
    *quantisation = (ldr_quantisation){.stated = json_incref(stated_in(checkpoint->config))};
    if (checkpoint->metadata) /* a GGUF file says it all, whatever lies beside it */
        return LDR_OK;
    if (!quantisation->stated)
        return read_side_file(checkpoint, arena, quantisation, error);
    quantisation->path = checkpoint->config_path ? checkpoint->config_path : checkpoint->path;
    return LDR_OK;
}

json_t *ldr_config_quantised_as(const json_t *config, json_t *quantisation) {
    json_t *copy = json_deep_copy(config);
    for (size_t i = 0; i < LDR_COUNT(config_keys); i++) {
        json_object_del(copy, config_keys[i]);
        json_object_del(json_object_get(copy, "text_config"), config_keys[i]);
    }
    if (!quantisation || json_object_set(copy, config_keys[0], quantisation) == 0)
        return copy;
    json_decref(copy);
    return NULL;
}
