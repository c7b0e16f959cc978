#include "tests/support/quantised.h"

#include "host/base/arena.h"
#include "host/base/list.h"
#include "tests/support/support.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { ALL = 1 << 30, FLAT_BLOCK = 64, NESTED_BLOCK = 16 };

#define COMPRESSED(format, weights)                                                    \
    "{'quant_method': 'compressed-tensors', 'format': '" format "', 'config_groups': " \
    "{'group_0': {'targets': ['Linear'], 'weights': {" weights "}}}}"
#define GROUPED "'type': 'int', 'strategy': 'group', 'group_size': 32, "

static const struct format {
    int bits, block, group;
    bool asymmetric, shuffled;
    const char *config;
} formats[TEST_ENCODINGS] = {
    [FP8_TENSOR] = {8, ALL, ALL, false, false, "{'quant_method': 'fp8'}"},
    [FP8_BLOCK] = {8, 32, 32, false, false,
                   "{'quant_method': 'fp8', 'weight_block_size': [32, 32]}"},
    [FP8_BLOCK_E8M0] =
        {8, 16, 32, false, false,
         "{'quant_method': 'fp8', 'weight_block_size': [16, 32], 'scale_fmt': 'ue8m0'}"},
    [FP8_CHANNEL] = {8, 1, ALL, false, false,
                     COMPRESSED("float-quantized",
                                "'num_bits': 8, 'type': 'float', 'strategy': 'channel'")},
    [INT8_ASYMMETRIC] = {8, 1, 32, true, false,
                         COMPRESSED("naive-quantized",
                                    GROUPED "'num_bits': 8, 'symmetric': false")},
    [PACKED_4] = {4, 1, 32, false, false, COMPRESSED("pack-quantized", GROUPED "'num_bits': 4")},
    [PACKED_4_ASYMMETRIC] = {4, 1, 32, true, false,
                             COMPRESSED("pack-quantized",
                                        GROUPED "'num_bits': 4, 'symmetric': false")},
    [PACKED_4_SHUFFLED] = {4, 1, 32, false, true,
                           COMPRESSED("pack-quantized",
                                      GROUPED "'num_bits': 4, 'actorder': 'group'")},
    [PACKED_8_CHANNEL] = {8, 1, ALL, false, false,
                          COMPRESSED("pack-quantized", "'num_bits': 8, 'strategy': 'channel'")},
    [PACKED_2] = {2, 1, 32, true, false,
                  COMPRESSED("pack-quantized", GROUPED "'num_bits': 2, 'symmetric': false")},
    [NVFP4] = {4, 1, 16, false, false,
               COMPRESSED(
                   "nvfp4-pack-quantized",
                   "'num_bits': 4, 'type': 'float', 'strategy': 'tensor_group', 'group_size': 16")},
    [GPTQ_4] = {4, 1, 32, true, false, "{'quant_method': 'gptq', 'bits': 4, 'group_size': 32}"},
    [GPTQ_4_SHUFFLED] = {4, 1, 32, true, true,
                         "{'quant_method': 'gptq', 'bits': 4, 'group_size': 32, 'desc_act': true}"},
    [GPTQ_8_V2] =
        {8, 1, 32, true, false,
         "{'quant_method': 'gptq', 'bits': 8, 'group_size': 32, 'checkpoint_format': 'gptq_v2'}"},
    [GPTQ_2_ONE_GROUP] = {2, 1, ALL, true, false,
                          "{'quant_method': 'gptq', 'bits': 2, 'group_size': -1}"},
    [AWQ] = {4, 1, 32, true, false,
             "{'quant_method': 'awq', 'bits': 4, 'group_size': 32, 'version': 'GEMM'}"},
    [NF4] = {4, 1, 1, false, false, "{'quant_method': 'bitsandbytes', 'load_in_4bit': true}"},
    [FP4_NESTED] = {4, 1, 1, false, false,
                    "{'quant_method': 'bitsandbytes', 'load_in_4bit': true}"},
};

typedef LDR_LIST(test_tensor) tensor_list;

/* A model, and the matrix of it that is being written. */
typedef struct writer {
    test_encoding encoding;
    const struct format *format;
    uint64_t seed;
    ldr_arena arena;
    tensor_list stored, twin;

    const char *module;
    int64_t rows, columns, blocks, groups;
    int *codes, *zeros, *group_of;
    float *scales, *values;
} writer;

/* Zeroed memory for the tensor. A shape that is 0 leaves that axis out. */
static void *add(writer *out, tensor_list *list, const char *suffix, ldr_dtype dtype, int64_t rows,
                 int64_t columns) {
    void *data = LDR_NEW(&out->arena, int64_t, (rows ? rows : 1) * (columns ? columns : 1));
    test_tensor tensor = {ldr_arena_format(&out->arena, "%s.%s", out->module, suffix),
                          dtype,
                          (rows > 0) + (columns > 0),
                          {rows, columns},
                          data};
    ck_assert(data && LDR_PUSH(list, tensor));
    return data;
}

static int below(writer *out, int count) {
    return (int)(random_next(&out->seed) >> 33) % count;
}

static float e4m3(int byte) {
    int exponent = byte >> 3 & 15, mantissa = byte & 7;
    float magnitude =
        exponent ? ldexpf((float)(8 + mantissa), exponent - 10) : ldexpf((float)mantissa, -9);
    return byte >> 7 ? -magnitude : magnitude;
}

static float level_of(const writer *out, int code) {
    static const float fp4[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    if (out->encoding <= FP8_CHANNEL)
        return e4m3(code);
    if (out->encoding == NVFP4)
        return code & 8 ? -fp4[code & 7] : fp4[code];
    return (float)code;
}

/* Stores the scales as [blocks, groups] or its transpose. They are all exact in bf16. */
static void add_scales(writer *out, const char *suffix, ldr_dtype dtype, bool transposed) {
    bool scalar = out->format->block == ALL;
    char *data = add(out, &out->stored, suffix, dtype,
                     scalar       ? 0
                     : transposed ? out->groups
                                  : out->blocks,
                     scalar       ? 0
                     : transposed ? out->blocks
                                  : out->groups);
    for (int64_t i = 0; i < out->blocks * out->groups; i++) {
        int64_t at = transposed ? i % out->groups * out->blocks + i / out->groups : i;
        if (dtype == LDR_F8_E8M0) {
            data[at] = (char)(110 + below(out, 10));
            out->scales[i] = ldexpf(1, data[at] - 127);
        } else if (dtype == LDR_F8_E4M3) {
            data[at] = (char)below(out, 127);
            out->scales[i] = e4m3(data[at]) / 3000.7F;
        } else {
            out->scales[i] = (float)(below(out, 255) - 127) / 65536;
            size_t bytes = dtype == LDR_F32 ? 4 : 2;
            memcpy(data + at * bytes, (char *)&out->scales[i] + 4 - bytes, bytes);
        }
    }
}

/* Packs a [rows, columns] grid into words along one axis, and stores it or its transpose. */
static uint32_t *add_words(writer *out, const char *suffix, const int *fields, int64_t columns,
                           bool along_rows, bool transposed) {
    static const int awq_rows[] = {0, 2, 4, 6, 1, 3, 5, 7};
    const int bits = out->format->bits, each = 32 / bits;
    const int64_t height = out->rows / (along_rows ? each : 1),
                  width = columns / (along_rows ? 1 : each);
    uint32_t *words = add(out, &out->stored, suffix, LDR_I32, transposed ? width : height,
                          transposed ? height : width);
    for (int64_t i = 0; i < height * width * each; i++) {
        int64_t row = i / each / width, column = i / each % width, field = i % each;
        int64_t nth = out->encoding == AWQ ? awq_rows[field] : field;
        int value = along_rows ? fields[(row * each + nth) * columns + column]
                               : fields[row * columns + column * each + nth];
        words[transposed ? column * height + row : row * width + column] |= (uint32_t)value
                                                                            << field * bits;
    }
    return words;
}

static void add_bytes(writer *out, const char *suffix, ldr_dtype dtype, const int *fields,
                      int64_t columns, int offset) {
    uint8_t *bytes = add(out, &out->stored, suffix, dtype, out->rows, columns);
    for (int64_t i = 0; i < out->rows * columns; i++)
        bytes[i] = (uint8_t)(fields[i] - offset);
}

static void add_groups(writer *out, const char *suffix) {
    memcpy(add(out, &out->stored, suffix, LDR_I32, out->columns, 0), out->group_of,
           (size_t)out->columns * 4);
}

static void add_fp8(writer *out) {
    for (int64_t i = 0; i < out->rows * out->columns; i++)
        out->codes[i] -= (out->codes[i] & 127) == 127;
    add_bytes(out, "weight", LDR_F8_E4M3, out->codes, out->columns, 0);
    bool blocks = out->encoding == FP8_BLOCK || out->encoding == FP8_BLOCK_E8M0;
    add_scales(out, blocks ? "weight_scale_inv" : "weight_scale",
               out->encoding == FP8_BLOCK_E8M0 ? LDR_F8_E8M0 : LDR_F32, false);
    if (out->encoding == FP8_TENSOR)
        *(float *)add(out, &out->stored, "input_scale", LDR_F32, 0, 0) = 0.1234567F;
}

static void add_compressed(writer *out) {
    add_words(out, "weight_packed", out->codes, out->columns, false, false);
    add_scales(out, "weight_scale", LDR_BF16, false);
    memcpy(add(out, &out->stored, "weight_shape", LDR_I64, 2, 0),
           (int64_t[]){out->rows, out->columns}, 16);
    if (out->format->asymmetric)
        add_words(out, "weight_zero_point", out->zeros, out->groups, true, false);
    for (int64_t i = 0; !out->format->asymmetric && i < out->rows * out->groups; i++)
        out->zeros[i] = 1 << (out->format->bits - 1);
    if (out->format->shuffled)
        add_groups(out, "weight_g_idx");
}

static void add_nvfp4(writer *out) {
    uint8_t *bytes = add(out, &out->stored, "weight_packed", LDR_U8, out->rows, out->columns / 2);
    for (int64_t i = 0; i < out->rows * out->columns; i++)
        bytes[i / 2] |= (uint8_t)(out->codes[i] << i % 2 * 4);
    add_scales(out, "weight_scale", LDR_F8_E4M3, false);
    *(float *)add(out, &out->stored, "weight_global_scale", LDR_F32, 1, 0) = 3000.7F;
}

static void add_gptq_or_awq(writer *out) {
    add_words(out, "qweight", out->codes, out->columns, out->encoding == AWQ, true);
    add_scales(out, "scales", LDR_BF16, true);
    uint32_t *zeros = add_words(out, "qzeros", out->zeros, out->groups, true, true);
    if (out->encoding == AWQ)
        return;
    for (int64_t i = 0;
         out->encoding != GPTQ_8_V2 && i < out->rows * out->groups * out->format->bits / 32; i++)
        zeros[i] -= out->format->bits == 4 ? 0x11111111 : 0x55555555;
    add_groups(out, "g_idx");
}

static float *add_randoms(writer *out, const char *suffix, int64_t count) {
    float *values = add(out, &out->stored, suffix, LDR_F32, count, 0);
    for (int64_t i = 0; i < count; i++)
        values[i] = (float)(below(out, 20001) - 10000) / 30011;
    return values;
}

static void add_bitsandbytes(writer *out) {
    const int64_t count = out->rows * out->columns, blocks = count / FLAT_BLOCK;
    const bool nested = out->encoding == FP4_NESTED;
    uint8_t *bytes = nested ? add(out, &out->stored, "weight", LDR_BF16, count / 4, 1)
                            : add(out, &out->stored, "weight", LDR_U8, count / 2, 1);
    const float *levels = add_randoms(out, "weight.quant_map", 16);
    float *scales = nested ? out->scales : add_randoms(out, "weight.absmax", blocks);
    if (nested) {
        uint8_t *codes = add(out, &out->stored, "weight.absmax", LDR_U8, blocks, 0);
        const float *map = add_randoms(out, "weight.nested_quant_map", 256);
        const float *outer =
            add_randoms(out, "weight.nested_absmax", (blocks - 1) / NESTED_BLOCK + 1);
        for (int64_t i = 0; i < blocks; i++) {
            codes[i] = (uint8_t)below(out, 256);
            scales[i] = map[codes[i]] * outer[i / NESTED_BLOCK] + 0.16F;
        }
    }
    for (int64_t i = 0; i < count; i++) {
        bytes[i / 2] |= (uint8_t)(out->codes[i] << (i % 2 ? 0 : 4));
        out->values[i] = levels[out->codes[i]] * scales[i / FLAT_BLOCK];
    }
    const char *state = text_of(
        "{\"blocksize\": %d, \"shape\": [%d, %d]%s}", FLAT_BLOCK, (int)out->rows, (int)out->columns,
        nested ? ", \"nested_blocksize\": 16, \"nested_offset\": 0.16" : "");
    const char *name =
        nested ? "weight.quant_state.bitsandbytes__fp4" : "weight.quant_state.bitsandbytes__nf4";
    const size_t length = strlen(state);
    // NOLINTNEXTLINE(bugprone-not-null-terminated-result): the tensor has no NUL
    memcpy(add(out, &out->stored, name, LDR_U8, (int64_t)length, 0), state, length);
}

static void draw_codes(writer *out) {
    const struct format *format = out->format;
    const int64_t count = out->rows * out->columns;
    out->blocks = (out->rows - 1) / format->block + 1;
    out->groups = (out->columns - 1) / format->group + 1;
    out->codes = LDR_NEW(&out->arena, int, count);
    out->zeros = LDR_NEW(&out->arena, int, count);
    out->scales = LDR_NEW(&out->arena, float, count);
    out->group_of = LDR_NEW(&out->arena, int, out->columns);
    for (int64_t i = 0; i < count; i++) {
        out->codes[i] = below(out, 1 << format->bits);
        out->zeros[i] = format->asymmetric ? below(out, 1 << format->bits) : 0;
    }
    for (int k = 0; k < out->columns; k++) {
        int other = format->shuffled ? below(out, k + 1) : k;
        out->group_of[k] = out->group_of[other];
        out->group_of[other] = k / format->group;
    }
}

static void add_linear(writer *out, const char *module, int64_t rows, int64_t columns) {
    out->module = module;
    out->rows = rows;
    out->columns = columns;
    out->values = add(out, &out->twin, "weight", LDR_F32, rows, columns);
    draw_codes(out);
    if (out->encoding >= NF4) {
        add_bitsandbytes(out);
        return;
    }
    if (out->encoding == INT8_ASYMMETRIC) {
        add_bytes(out, "weight", LDR_I8, out->codes, columns, 128);
        add_bytes(out, "weight_zero_point", LDR_I8, out->zeros, out->groups, 128);
        add_scales(out, "weight_scale", LDR_BF16, false);
    } else {
        (out->encoding <= FP8_CHANNEL ? add_fp8
         : out->encoding < NVFP4      ? add_compressed
         : out->encoding == NVFP4     ? add_nvfp4
                                      : add_gptq_or_awq)(out);
    }
    for (int64_t i = 0; i < rows * columns; i++) {
        int64_t at = i / columns / out->format->block * out->groups + out->group_of[i % columns];
        out->values[i] = (level_of(out, out->codes[i]) - (float)out->zeros[at]) * out->scales[at];
    }
}

/* The same in both models, by its name and the seed. */
static void add_plain(writer *out, const char *name, ldr_dtype dtype, int64_t rows,
                      int64_t columns) {
    test_tensor tensor = {name, dtype, columns ? 2 : 1, {rows, columns}, NULL};
    ck_assert(LDR_PUSH(&out->stored, tensor) && LDR_PUSH(&out->twin, tensor));
}

static void add_layer(writer *out, const test_model *model, int layer) {
    const int64_t hidden = model->hidden, q = model->heads * model->head_dim;
    const int64_t kv = model->kv_heads * model->head_dim;
#define NAME(end) text_of("model.layers.%d." end, layer)
    add_plain(out, NAME("input_layernorm.weight"), model->dtype, hidden, 0);
    add_linear(out, NAME("self_attn.q_proj"), q, hidden);
    add_linear(out, NAME("self_attn.k_proj"), kv, hidden);
    add_linear(out, NAME("self_attn.v_proj"), kv, hidden);
    add_linear(out, NAME("self_attn.o_proj"), hidden, q);
    if (out->encoding == FP8_TENSOR) {
        out->module = NAME("self_attn");
        *(float *)add(out, &out->stored, "k_scale", LDR_F32, 0, 0) = 0.7654321F;
    }
    add_plain(out, NAME("post_attention_layernorm.weight"), model->dtype, hidden, 0);
    add_linear(out, NAME("mlp.gate_proj"), model->ffn, hidden);
    add_linear(out, NAME("mlp.up_proj"), model->ffn, hidden);
    add_linear(out, NAME("mlp.down_proj"), hidden, model->ffn);
#undef NAME
}

/* JSON with single quotes. */
static json_t *parsed(const char *json) {
    char *text = text_of("%s", json);
    for (char *quote; (quote = strchr(text, '\''));)
        *quote = '"';
    json_t *value = json_loads(text, JSON_DECODE_ANY, NULL);
    ck_assert_msg(value, "%s", text);
    return value;
}

static void set_key(const char *within, const char *key, const char *json) {
    json_t *config = json_load_file("model/config.json", 0, NULL);
    ck_assert(
        !json_object_set_new(within ? json_object_get(config, within) : config, key, parsed(json)));
    ck_assert(!json_dump_file(config, "model/config.json", 0));
    json_decref(config);
}

void restate(const char *key, const char *json) {
    set_key("quantization_config", key, json);
}

void write_quantised(test_encoding encoding, const test_model *model, tensor_edit edit) {
    writer out = {.encoding = encoding, .format = &formats[encoding], .seed = model->seed};
    add_plain(&out, "model.embed_tokens.weight", model->dtype, model->vocab, model->hidden);
    for (int layer = 0; layer < model->layers; layer++)
        add_layer(&out, model, layer);
    add_plain(&out, "model.norm.weight", model->dtype, model->hidden, 0);
    add_plain(&out, "lm_head.weight", model->dtype, model->vocab, model->hidden);
    size_t kept = 0;
    for (size_t i = 0; i < out.stored.count; i++) {
        if (edit)
            edit(&out.stored.items[i]);
        if (out.stored.items[i].name)
            out.stored.items[kept++] = out.stored.items[i];
    }
    ck_assert(write_model_config("model", model) && write_model_config("twin", model));
    ck_assert(write_safetensors("model/model.safetensors", out.stored.items, kept, 1));
    ck_assert(write_safetensors("twin/model.safetensors", out.twin.items, out.twin.count, 1));
    set_key(NULL, "quantization_config", out.format->config);
    free(out.stored.items);
    free(out.twin.items);
    ldr_arena_free(&out.arena);
}
