#include "tests/support/adapted_experts.h"

#include "host/base/arena.h"
#include "host/base/list.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

enum { HIDDEN = 72, FFN = 44, EXPERTS = 5, VOCAB = 16, HEADS = 4, RANK = 3, SCALE = 2 };

const char *const adapted_expert_loads[] = {
    "layout=hf",
    "layout=transformers dtype=bf16",
    "layout=fused dtype=fp16",
    "layout=fused tp=4 rank=3",
    "layout=vllm tp=2 rank=1",
    "layout=vllm tp=2 ep=2 rank=1",
    "layout=hf tp=4 ep=2 rank=3",
};

typedef struct file {
    test_tensor tensors[40];
    size_t count;
} file;

/* [EXPERTS, rows, columns], as transformers holds it in memory. */
typedef struct stack {
    int64_t rows, columns;
    float *values;
} stack;

static void add(file *out, test_tensor tensor) {
    ck_assert_uint_lt(out->count, LDR_COUNT(out->tensors));
    out->tensors[out->count++] = tensor;
}

static void add_in_layer(file *out, const char *name, int64_t rows, int64_t columns,
                         const float *values) {
    const char *whole = text_of("model.layers.0.%s", name);
    add(out, (test_tensor){whole, LDR_F32, columns ? 2 : 1, {rows, columns}, values});
}

static float *small_integers(ldr_arena *arena, int64_t count) {
    static uint64_t random = 1;
    float *values = LDR_NEW(arena, float, (size_t)count);
    ck_assert(values);
    for (int64_t i = 0; i < count; i++)
        values[i] = (float)random_between(&random, -9, 9);
    return values;
}

static void add_mixtral_experts(file *out, const stack *in, const stack *down) {
    add_in_layer(out, "block_sparse_moe.gate.weight", EXPERTS, HIDDEN, NULL);
    for (int64_t expert = 0, size = (int64_t)FFN * HIDDEN; expert < EXPERTS; expert++) {
        const char *path = text_of("block_sparse_moe.experts.%d", (int)expert);
        const float *gate = in->values + expert * 2 * size;
        add_in_layer(out, text_of("%s.w1.weight", path), FFN, HIDDEN, gate);
        add_in_layer(out, text_of("%s.w3.weight", path), FFN, HIDDEN, gate + size);
        add_in_layer(out, text_of("%s.w2.weight", path), HIDDEN, FFN, down->values + expert * size);
    }
}

static void add_oss_experts(file *out, const stack *in, const stack *down) {
    add_in_layer(out, "self_attn.sinks", HEADS, 0, NULL);
    add_in_layer(out, "mlp.router.weight", EXPERTS, HIDDEN, NULL);
    add_in_layer(out, "mlp.router.bias", EXPERTS, 0, NULL);
    for (int i = 0; i < 2; i++) {
        const stack *one = i ? down : in;
        const char *name = text_of("mlp.experts.%s_proj", i ? "down" : "gate_up");
        int64_t rows = one->rows, columns = one->columns;
        const char *whole = text_of("model.layers.0.%s", name);
        add(out, (test_tensor){whole, LDR_F32, 3, {EXPERTS, rows, columns}, one->values});
        add_in_layer(out, text_of("%s_bias", name), EXPERTS, columns, NULL);
    }
}

static void write_mixture(const char *folder, bool oss, const stack *in, const stack *down) {
    file out = {0};
    add(&out, (test_tensor){"model.embed_tokens.weight", LDR_F32, 2, {VOCAB, HIDDEN}, NULL});
    add(&out, (test_tensor){"lm_head.weight", LDR_F32, 2, {VOCAB, HIDDEN}, NULL});
    add(&out, (test_tensor){"model.norm.weight", LDR_F32, 1, {HIDDEN}, NULL});
    add_in_layer(&out, "input_layernorm.weight", HIDDEN, 0, NULL);
    add_in_layer(&out, "post_attention_layernorm.weight", HIDDEN, 0, NULL);
    for (const char *letter = "qkvo"; *letter; letter++)
        add_in_layer(&out, text_of("self_attn.%c_proj.weight", *letter), HIDDEN, HIDDEN, NULL);
    (oss ? add_oss_experts : add_mixtral_experts)(&out, in, down);
    write_text(text_of("%s/config.json", folder),
               text_of("{\"model_type\": \"%s\", \"num_hidden_layers\": 1, \"hidden_size\": %d,"
                       " \"intermediate_size\": %d, \"num_local_experts\": %d, \"vocab_size\": %d,"
                       " \"num_attention_heads\": %d, \"num_key_value_heads\": %d,"
                       " \"head_dim\": %d, \"attention_bias\": false}",
                       oss ? "gpt_oss" : "mixtral", HIDDEN, FFN, EXPERTS, VOCAB, HEADS, HEADS,
                       HIDDEN / HEADS));
    ck_assert(
        write_safetensors(text_of("%s/model.safetensors", folder), out.tensors, out.count, 1));
}

/* A is [EXPERTS, RANK, inputs], and B is [outputs, RANK, EXPERTS]. */
static void adapt(file *adapter, const char *wrapper, const stack *weights, bool a_along_last,
                  ldr_arena *arena) {
    int64_t inputs = a_along_last ? weights->columns : weights->rows;
    int64_t outputs = a_along_last ? weights->rows : weights->columns;
    int64_t runs = (int64_t)EXPERTS * RANK;
    const float *a = small_integers(arena, runs * inputs);
    const float *b = small_integers(arena, outputs * runs);
    const char *path = text_of("base_model.model.model.layers.0.%s", wrapper);
    add(adapter, (test_tensor){text_of("%s.lora_A.weight", path), LDR_F32, 2, {runs, inputs}, a});
    add(adapter, (test_tensor){text_of("%s.lora_B.weight", path), LDR_F32, 2, {outputs, runs}, b});
    for (int64_t i = 0; i < EXPERTS * inputs * outputs; i++) {
        int64_t expert = i / (inputs * outputs);
        int64_t row = i / weights->columns % weights->rows, column = i % weights->columns;
        int64_t input = a_along_last ? column : row, output = a_along_last ? row : column;
        for (int64_t k = 0; k < RANK; k++)
            weights->values[i] += SCALE * b[(output * RANK + k) * EXPERTS + expert] *
                                  a[(expert * RANK + k) * inputs + input];
    }
}

void write_adapted_experts(int kind) {
    bool oss = kind / 2, a_along_last = kind % 2;
    ldr_arena arena = {0};
    int64_t both = (int64_t)2 * FFN;
    stack in = {oss ? HIDDEN : both, oss ? both : HIDDEN,
                small_integers(&arena, EXPERTS * both * HIDDEN)};
    stack down = {oss ? FFN : HIDDEN, oss ? HIDDEN : FFN,
                  small_integers(&arena, (int64_t)EXPERTS * FFN * HIDDEN)};
    write_mixture("model", oss, &in, &down);

    file adapter = {0};
    adapt(&adapter, "mlp.experts.base_layer", &in, a_along_last, &arena);
    adapt(&adapter, "mlp.experts", &down, a_along_last, &arena);
    write_text("adapter/adapter_config.json",
               text_of("{\"peft_type\": \"LORA\", \"r\": %d, \"lora_alpha\": %d,"
                       " \"target_modules\": [],"
                       " \"target_parameters\": [\"experts.gate_up_proj\", \"experts.down_proj\"]}",
                       RANK, RANK * SCALE));
    ck_assert(
        write_safetensors("adapter/adapter_model.safetensors", adapter.tensors, adapter.count, 1));
    write_mixture("merged", oss, &in, &down);
    ldr_arena_free(&arena);
}
