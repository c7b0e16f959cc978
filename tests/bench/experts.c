#include "tests/bench/experts.h"

#include "host/base/arena.h"
#include "host/base/list.h"
#include "tests/support/model.h"

#include <jansson.h>
#include <stdlib.h>
#include <sys/stat.h>

enum { WIDTH = 8 };

typedef struct shard {
    ldr_arena arena;
    LDR_LIST(test_tensor) tensors;
    const char *file;
    json_t *weight_map;
    bool failed;
} shard;

/* A vector if `rows` is 0. */
static void add(shard *out, const char *module, int rows) {
    const char *name = module ? ldr_arena_format(&out->arena, "%s.weight", module) : NULL;
    test_tensor tensor = {name, LDR_BF16, rows ? 2 : 1, {rows ? rows : WIDTH, WIDTH}, NULL};
    out->failed |= !name || !LDR_PUSH(&out->tensors, tensor) ||
                   json_object_set_new(out->weight_map, name, json_string(out->file)) != 0;
}

static void add_layer(shard *out, int layer, int experts) {
#define IN_LAYER(format, ...) \
    ldr_arena_format(&out->arena, "model.layers.%d." format, layer, __VA_ARGS__)
    add(out, IN_LAYER("%s", "input_layernorm"), 0);
    add(out, IN_LAYER("%s", "post_attention_layernorm"), 0);
    add(out, IN_LAYER("%s", "block_sparse_moe.gate"), experts);
    for (const char *letter = "qkvo"; *letter; letter++)
        add(out, IN_LAYER("self_attn.%c_proj", *letter), WIDTH);
    for (int i = 0; i < 3 * experts; i++)
        add(out, IN_LAYER("block_sparse_moe.experts.%d.w%d", i / 3, i % 3 + 1), WIDTH);
#undef IN_LAYER
}

/* Takes over `value`. */
static bool write_json(ldr_arena *arena, const char *folder, const char *name, json_t *value) {
    bool written = json_dump_file(value, ldr_arena_format(arena, "%s/%s", folder, name), 0) == 0;
    json_decref(value);
    return written;
}

bool write_experts(const char *folder, int layers, int experts) {
    shard out = {.weight_map = json_object(), .failed = mkdir(folder, 0777) != 0};
    for (int layer = 0; layer < layers && !out.failed; layer++) {
        out.tensors.count = 0;
        out.file =
            ldr_arena_format(&out.arena, "model-%05d-of-%05d.safetensors", layer + 1, layers);
        if (layer == 0) {
            add(&out, "model.embed_tokens", WIDTH);
            add(&out, "model.norm", 0);
            add(&out, "lm_head", WIDTH);
        }
        add_layer(&out, layer, experts);
        out.failed = out.failed ||
                     !write_safetensors(ldr_arena_format(&out.arena, "%s/%s", folder, out.file),
                                        out.tensors.items, out.tensors.count, 1);
    }
    bool written = write_json(&out.arena, folder, "model.safetensors.index.json",
                              json_pack("{so}", "weight_map", out.weight_map)) &&
                   write_json(&out.arena, folder, "config.json",
                              json_pack("{ss si si si si si si si si}", "model_type", "mixtral",
                                        "num_hidden_layers", layers, "num_local_experts", experts,
                                        "num_experts_per_tok", 2, "hidden_size", WIDTH,
                                        "intermediate_size", WIDTH, "vocab_size", WIDTH,
                                        "num_attention_heads", 2, "num_key_value_heads", 2));
    free(out.tensors.items);
    ldr_arena_free(&out.arena);
    return written && !out.failed;
}
