#include "tests/support/model.h"

#include "host/base/arena.h"
#include "host/base/checked.h"
#include "host/base/list.h"

#include <errno.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

static uint64_t bytes_of(const test_tensor *tensor) {
    uint64_t bytes = 0;
    ldr_shape_bytes(tensor->dtype, tensor->shape, tensor->ndim, &bytes);
    return bytes;
}

/* Random signs and fractions under an exponent of -7 to -4, in every lane of a word. */
static uint64_t small_floats(ldr_dtype dtype, uint64_t bits) {
    switch (dtype) {
    case LDR_F16:
        return (bits & 0x8FFF8FFF8FFF8FFFU) | 0x2000200020002000U;
    case LDR_BF16:
        return (bits & 0x81FF81FF81FF81FFU) | 0x3C003C003C003C00U;
    case LDR_F32:
        return (bits & 0x81FFFFFF81FFFFFFU) | 0x3C0000003C000000U;
    default:
        return bits;
    }
}

static bool write_data(FILE *file, const test_tensor *tensor, uint64_t seed) {
    uint64_t left = bytes_of(tensor);
    if (tensor->data)
        return fwrite(tensor->data, 1, left, file) == left;
    uint64_t state = XXH3_64bits_withSeed(tensor->name, strlen(tensor->name), seed) | 1;
    while (left > 0) {
        uint64_t words[8192];
        size_t bytes = LDR_MIN(left, sizeof words);
        for (size_t i = 0; i * sizeof words[0] < bytes; i++) {
            state ^= state << 13, state ^= state >> 7, state ^= state << 17;
            words[i] = small_floats(tensor->dtype, state);
        }
        if (fwrite(words, 1, bytes, file) != bytes)
            return false;
        left -= bytes;
    }
    return true;
}

static char *header_of(const test_tensor *tensors, size_t count) {
    json_t *header = json_pack("{s:{s:s}}", "__metadata__", "format", "pt");
    json_int_t offset = 0;
    for (const test_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        json_t *shape = json_array();
        for (int axis = 0; axis < tensor->ndim; axis++)
            json_array_append_new(shape, json_integer(tensor->shape[axis]));
        json_int_t end = offset + (json_int_t)bytes_of(tensor);
        json_object_set_new(header, tensor->name,
                            json_pack("{s:s,s:o,s:[I,I]}", "dtype",
                                      ldr_dtype_of(tensor->dtype)->name, "shape", shape,
                                      "data_offsets", offset, end));
        offset = end;
    }
    char *text = json_dumps(header, JSON_COMPACT);
    json_decref(header);
    return text;
}

bool write_safetensors(const char *path, const test_tensor *tensors, size_t count, uint64_t seed) {
    FILE *file = fopen(path, "wb");
    if (!file)
        return false;
    char *header = header_of(tensors, count);
    uint64_t size = ldr_round_up(strlen(header), 8);
    bool ok = fwrite(&size, 8, 1, file) == 1 && fprintf(file, "%-*s", (int)size, header) > 0;
    for (size_t i = 0; ok && i < count; i++)
        ok = write_data(file, &tensors[i], seed);
    free(header);
    return fclose(file) == 0 && ok;
}

static bool write_json(const char *folder, const char *name, json_t *value) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    bool ok = json_dump_file(value, path, JSON_INDENT(2) | JSON_REAL_PRECISION(15)) == 0;
    json_decref(value);
    return ok;
}

bool write_model_config(const char *folder, const test_model *model) {
    if (mkdir(folder, 0777) != 0 && errno != EEXIST)
        return false;
    return write_json(
        folder, "config.json",
        json_pack("{s:[s],s:s,s:I,s:I,s:I,s:I,s:I,s:I,s:I,s:s,s:f,s:s,s:b,s:b,s:b}",
                  "architectures", "LlamaForCausalLM", "model_type", "llama", "num_hidden_layers",
                  model->layers, "hidden_size", model->hidden, "num_attention_heads", model->heads,
                  "num_key_value_heads", model->kv_heads, "head_dim", model->head_dim,
                  "intermediate_size", model->ffn, "vocab_size", model->vocab, "hidden_act", "silu",
                  "rms_norm_eps", 1e-5, "dtype", ldr_dtype_of(model->dtype)->torch_name,
                  "tie_word_embeddings", model->tied, "attention_bias", model->biases, "mlp_bias",
                  model->biases));
}

typedef struct tensor_list {
    LDR_LIST(test_tensor) tensors;
    ldr_arena names;
    const test_model *model;
} tensor_list;

static void add_tensor(tensor_list *list, const char *module, const char *suffix, int64_t rows,
                       int64_t columns) {
    test_tensor tensor = {ldr_arena_format(&list->names, "%s.%s", module, suffix),
                          list->model->dtype,
                          columns ? 2 : 1,
                          {rows, columns},
                          NULL};
    if (!tensor.name || !LDR_PUSH(&list->tensors, tensor))
        abort();
}

static void add_layer(tensor_list *list, int layer) {
    const test_model *model = list->model;
    int64_t hidden = model->hidden, q = model->heads * model->head_dim;
    int64_t kv = model->kv_heads * model->head_dim;
    const struct {
        const char *name;
        int64_t rows, columns;
    } modules[] = {
        {"input_layernorm", hidden, 0},          {"mlp.down_proj", hidden, model->ffn},
        {"mlp.gate_proj", model->ffn, hidden},   {"mlp.up_proj", model->ffn, hidden},
        {"post_attention_layernorm", hidden, 0}, {"self_attn.k_proj", kv, hidden},
        {"self_attn.o_proj", hidden, q},         {"self_attn.q_proj", q, hidden},
        {"self_attn.v_proj", kv, hidden},
    };
    for (size_t i = 0; i < LDR_COUNT(modules); i++) {
        char module[128];
        snprintf(module, sizeof module, "model.layers.%d.%s", layer, modules[i].name);
        add_tensor(list, module, "weight", modules[i].rows, modules[i].columns);
        if (model->biases && modules[i].columns)
            add_tensor(list, module, "bias", modules[i].rows, 0);
    }
}

static bool write_shards(const char *folder, const tensor_list *list) {
    size_t shards = (size_t)LDR_MAX(list->model->shards, 1), count = list->tensors.count;
    json_t *homes = json_object();
    bool ok = true;
    for (size_t shard = 0; ok && shard < shards; shard++) {
        char name[80] = "model.safetensors", path[4096];
        if (shards > 1)
            snprintf(name, sizeof name, "model-%05zu-of-%05zu.safetensors", shard + 1, shards);
        snprintf(path, sizeof path, "%s/%s", folder, name);
        size_t first = count * shard / shards, end = count * (shard + 1) / shards;
        for (size_t i = first; i < end; i++)
            json_object_set_new(homes, list->tensors.items[i].name, json_string(name));
        ok = write_safetensors(path, list->tensors.items + first, end - first, list->model->seed);
    }
    if (ok && shards > 1)
        ok = write_json(folder, "model.safetensors.index.json",
                        json_pack("{s:{},s:O}", "metadata", "weight_map", homes));
    json_decref(homes);
    return ok;
}

bool write_model(const char *folder, const test_model *model) {
    tensor_list list = {.model = model};
    if (!model->tied)
        add_tensor(&list, "lm_head", "weight", model->vocab, model->hidden);
    add_tensor(&list, "model.embed_tokens", "weight", model->vocab, model->hidden);
    for (int layer = 0; layer < model->layers; layer++)
        add_layer(&list, layer);
    add_tensor(&list, "model.norm", "weight", model->hidden, 0);
    bool ok = write_model_config(folder, model) && write_shards(folder, &list);
    free(list.tensors.items);
    ldr_arena_free(&list.names);
    return ok;
}
