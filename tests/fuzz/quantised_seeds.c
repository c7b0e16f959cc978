#include "tests/fuzz/quantised_seeds.h"

#include "host/base/error.h"
#include "tests/support/model.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define LAYER "model.layers.0."
#define DOWN LAYER "mlp.down_proj."
#define COMPRESSED(format, weights)                                       \
    "\"compressed-tensors\",\"format\":\"" format "\",\"config_groups\":" \
    "{\"g\":{\"weights\":{\"num_bits\":4,\"group_size\":16," weights "}}}"

enum { PLAIN_TENSORS = 10, MOST_COMPONENTS = 6 };

static const int32_t groups[32] = {[16] = 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
static const int64_t shape[] = {8, 32};
static const char state[] =
    "{\"blocksize\":64,\"shape\":[8,32],\"nested_blocksize\":2,\"nested_offset\":0.1}";

/* Each packs the down projection, [8, 32]. */
static const struct seed {
    const char *folder, *method;
    test_tensor components[MOST_COMPONENTS];
} seeds[] = {
    {"fp8",
     "\"fp8\",\"weight_block_size\":[8,16]",
     {{DOWN "weight", LDR_F8_E4M3, 2, {8, 32}, NULL},
      {DOWN "weight_scale_inv", LDR_F8_E8M0, 2, {1, 2}, NULL},
      {DOWN "input_scale", LDR_F32, 0, {0}, NULL}}},
    {"packed",
     COMPRESSED("pack-quantized", "\"symmetric\":false,\"actorder\":\"group\""),
     {{DOWN "weight_packed", LDR_I32, 2, {8, 4}, NULL},
      {DOWN "weight_scale", LDR_F16, 2, {8, 2}, NULL},
      {DOWN "weight_zero_point", LDR_I32, 2, {1, 2}, NULL},
      {DOWN "weight_g_idx", LDR_I32, 1, {32}, groups},
      {DOWN "weight_shape", LDR_I64, 1, {2}, shape}}},
    {"nvfp4",
     COMPRESSED("nvfp4-pack-quantized", "\"type\":\"float\""),
     {{DOWN "weight_packed", LDR_U8, 2, {8, 16}, NULL},
      {DOWN "weight_scale", LDR_F8_E4M3, 2, {8, 2}, NULL},
      {DOWN "weight_global_scale", LDR_F32, 1, {1}, NULL}}},
    {"gptq",
     "\"gptq\",\"bits\":4,\"group_size\":16,\"dynamic\":{\"+:x\":{\"bits\":8}}",
     {{DOWN "qweight", LDR_I32, 2, {4, 8}, NULL},
      {DOWN "scales", LDR_F16, 2, {2, 8}, NULL},
      {DOWN "qzeros", LDR_I32, 2, {2, 1}, NULL},
      {DOWN "g_idx", LDR_I32, 1, {32}, groups},
      {DOWN "bias", LDR_F16, 1, {8}, groups}}},
    {"awq",
     "\"awq\",\"bits\":4,\"group_size\":16",
     {{DOWN "qweight", LDR_I32, 2, {32, 1}, NULL},
      {DOWN "scales", LDR_F16, 2, {2, 8}, NULL},
      {DOWN "qzeros", LDR_I32, 2, {2, 1}, NULL}}},
    {"nf4",
     "\"bitsandbytes\"",
     {{DOWN "weight", LDR_U8, 2, {128, 1}, NULL},
      {DOWN "weight.absmax", LDR_U8, 1, {4}, NULL},
      {DOWN "weight.quant_map", LDR_F32, 1, {16}, NULL},
      {DOWN "weight.nested_absmax", LDR_F32, 1, {2}, NULL},
      {DOWN "weight.nested_quant_map", LDR_F32, 1, {256}, NULL},
      {DOWN "weight.quant_state.bitsandbytes__nf4", LDR_U8, 1, {sizeof state - 1}, state}}},
    {"mxfp4",
     "\"mxfp4\"",
     {{DOWN "weight_blocks", LDR_U8, 4, {2, 4, 1, 16}, NULL},
      {DOWN "weight_scales", LDR_U8, 3, {2, 4, 1}, NULL}}},
};

static bool write_seed(const struct seed *seed) {
    test_tensor tensors[PLAIN_TENSORS + MOST_COMPONENTS] = {
        {"model.embed_tokens.weight", LDR_F16, 2, {2, 8}, NULL},
        {"model.norm.weight", LDR_F16, 1, {8}, NULL},
        {LAYER "input_layernorm.weight", LDR_F16, 1, {8}, NULL},
        {LAYER "post_attention_layernorm.weight", LDR_F16, 1, {8}, NULL},
        {LAYER "self_attn.q_proj.weight", LDR_F16, 2, {4, 8}, NULL},
        {LAYER "self_attn.k_proj.weight", LDR_F16, 2, {4, 8}, NULL},
        {LAYER "self_attn.v_proj.weight", LDR_F16, 2, {4, 8}, NULL},
        {LAYER "self_attn.o_proj.weight", LDR_F16, 2, {8, 4}, NULL},
        {LAYER "mlp.gate_proj.weight", LDR_F16, 2, {32, 8}, NULL},
        {LAYER "mlp.up_proj.weight", LDR_F16, 2, {32, 8}, NULL}};
    size_t count = PLAIN_TENSORS;
    memcpy(tensors + count, seed->components, sizeof seed->components);
    while (count < LDR_COUNT(tensors) && tensors[count].name)
        count++;
    char path[64];
    snprintf(path, sizeof path, "%s/model.safetensors", seed->folder);
    if (mkdir(seed->folder, 0777) != 0 || !write_safetensors(path, tensors, count, 1))
        return false;
    snprintf(path, sizeof path, "%s/config.json", seed->folder);
    FILE *file = fopen(path, "w");
    if (!file)
        return false;
    fprintf(file,
            "{\"model_type\":\"llama\",\"num_hidden_layers\":1,\"hidden_size\":8,\"head_dim\":2,"
            "\"num_attention_heads\":2,\"intermediate_size\":32,\"vocab_size\":2,"
            "\"tie_word_embeddings\":true,\"quantization_config\":{\"quant_method\":%s}}",
            seed->method);
    return fclose(file) == 0;
}

bool write_quantised_seeds(void) {
    for (size_t i = 0; i < LDR_COUNT(seeds); i++)
        if (!write_seed(&seeds[i]))
            return false;
    return true;
}
