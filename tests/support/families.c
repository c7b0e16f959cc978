#include "tests/support/families.h"

#include "host/base/arena.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <string.h>

/* A bias is its matrix's column BIAS. */
enum { EMBEDDING, HEAD, FINAL_NORM, ATTN_NORM, Q, K, V, OUT, FFN_NORM, GATE, UP, DOWN, ROLES };
enum { BIAS = -1, MAX_TENSORS = 200, MAX_ROWS = 1024 };

/* A row of the model; role -1 is a row of zeros. */
typedef struct line {
    int role, row;
} line;

typedef struct lines {
    line at[MAX_ROWS];
    int count;
} lines;

static uint16_t value_at(int layer, line where, int column) {
    uint64_t state = (((uint64_t)(layer + 1) * ROLES + (uint64_t)where.role) << 40) +
                     ((uint64_t)where.row << 20) + (uint64_t)(column + 1);
    return where.role < 0 ? 0 : (uint16_t)(random_next(&state) & 0xBFFF);
}

static void add_lines(lines *all, int role, int first, int count) {
    ck_assert_int_le(all->count + count, MAX_ROWS);
    for (int row = first; row < first + count; row++)
        all->at[all->count++] = (line){role, row};
}

static lines lines_of(int role, int first, int count) {
    lines all = {0};
    add_lines(&all, role, first, count);
    return all;
}

static bool has_bias(const family_model *model, int role) {
    bool norm = role == FINAL_NORM || role == ATTN_NORM || role == FFN_NORM;
    return role > HEAD && (model->family == FAMILY_NEOX || (model->biases && !norm));
}

family_model random_family_model(uint64_t *random) {
    family_model model = {.family = (test_family)random_between(random, 0, FAMILY_COUNT - 1)};
    model.layers = (int)random_between(random, 1, 5);
    model.kv_heads = (int)random_between(random, 1, 4);
    model.heads = model.kv_heads * (int)random_between(random, 1, 4);
    model.head_dim = 2 * (int)random_between(random, 1, 5);
    model.hidden = (int)random_between(random, 3, 40);
    model.ffn = 12 * (int)random_between(random, 1, 4);
    model.vocab = (int)random_between(random, 1, 50);
    model.tied = model.family != FAMILY_META && random_next(random) % 2;
    model.biases = model.family != FAMILY_META && random_next(random) % 2;
    if (model.family == FAMILY_NEOX || model.family == FAMILY_CHATGLM2_PER_HEAD)
        model.kv_heads = model.heads;
    if (model.family == FAMILY_NEOX)
        model.hidden = model.heads * model.head_dim;
    return model;
}

/* ---- Writing ---- */

/* A NULL name means that the role is stored with the one before it, or not at all. */
static const struct naming {
    const char *layers, *names[ROLES];
} namings[] = {
    [FAMILY_LLAMA] = {"model.layers",
                      {"model.embed_tokens", "lm_head", "model.norm", "input_layernorm",
                       "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj",
                       "self_attn.o_proj", "post_attention_layernorm", "mlp.gate_proj",
                       "mlp.up_proj", "mlp.down_proj"}},
    [FAMILY_META] = {"layers",
                     {"tok_embeddings", "output", "norm", "attention_norm", "attention.wq",
                      "attention.wk", "attention.wv", "attention.wo", "ffn_norm", "feed_forward.w1",
                      "feed_forward.w3", "feed_forward.w2"}},
    [FAMILY_NEOX] = {"gpt_neox.layers",
                     {"gpt_neox.embed_in", "embed_out", "gpt_neox.final_layer_norm",
                      "input_layernorm", "attention.query_key_value", NULL, NULL, "attention.dense",
                      "post_attention_layernorm", NULL, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"}},
    [FAMILY_CHATGLM2] = {"transformer.encoder.layers",
                         {"transformer.embedding.word_embeddings", "transformer.output_layer",
                          "transformer.encoder.final_layernorm", "input_layernorm",
                          "self_attention.query_key_value", NULL, NULL, "self_attention.dense",
                          "post_attention_layernorm", "mlp.dense_h_to_4h", NULL,
                          "mlp.dense_4h_to_h"}},
};

static lines stored_lines(const family_model *model, int role) {
    int d = model->head_dim, q = model->heads * d, kv = model->kv_heads * d, hidden = model->hidden;
    const int rows[ROLES] = {model->vocab, model->vocab, hidden, hidden,     q,          kv,
                             kv,           hidden,       hidden, model->ffn, model->ffn, hidden};
    lines all = lines_of(role, 0, rows[role]);
    if (role == Q && (model->family == FAMILY_NEOX || model->family == FAMILY_CHATGLM2_PER_HEAD)) {
        all.count = 0;
        for (int block = 0; block < 3 * model->heads; block++)
            add_lines(&all, Q + block % 3, block / 3 * d, d);
    } else if (role == Q && model->family == FAMILY_CHATGLM2) {
        add_lines(&all, K, 0, kv);
        add_lines(&all, V, 0, kv);
    } else if (role == GATE && model->family >= FAMILY_CHATGLM2) {
        add_lines(&all, UP, 0, model->ffn);
    } else if ((role == Q || role == K) && model->family == FAMILY_META) {
        for (int row = 0; row < all.count; row++)
            all.at[row].row = row / d * d + row % 2 * (d / 2) + row % d / 2;
    }
    return all;
}

typedef struct checkpoint {
    test_tensor tensors[MAX_TENSORS];
    size_t count;
    ldr_arena arena;
} checkpoint;

/* `columns` is 0 for a vector, which is column `first`. */
static void add_stored(checkpoint *out, const char *name, int layer, const lines *rows, int first,
                       int columns) {
    int width = columns ? columns : 1;
    uint16_t *data = LDR_NEW(&out->arena, uint16_t, (size_t)rows->count * (size_t)width);
    ck_assert(data && out->count < MAX_TENSORS);
    for (int i = 0; i < rows->count * width; i++)
        data[i] = value_at(layer, rows->at[i / width], first + i % width);
    out->tensors[out->count++] =
        (test_tensor){name, LDR_BF16, columns ? 2 : 1, {rows->count, columns}, data};
}

static void add_role(checkpoint *out, const family_model *model, int layer, int role) {
    const struct naming *naming =
        &namings[model->family == FAMILY_CHATGLM2_PER_HEAD ? FAMILY_CHATGLM2 : model->family];
    const char *name = naming->names[role];
    if (!name || (role == HEAD && model->tied))
        return;
    if (layer >= 0)
        name = text_of("%s.%d.%s", naming->layers, layer, name);
    int columns = role == OUT ? model->heads * model->head_dim : model->hidden;
    if (role == DOWN)
        columns = model->ffn;
    if (role == FINAL_NORM || role == ATTN_NORM || role == FFN_NORM)
        columns = 0;
    lines rows = stored_lines(model, role);
    add_stored(out, text_of("%s.weight", name), layer, &rows, 0, columns);
    if (has_bias(model, role))
        add_stored(out, text_of("%s.bias", name), layer, &rows, BIAS, 0);
}

static const char *config_text(const family_model *model) {
    static const char *const keys[][8] = {
        [FAMILY_LLAMA] = {"num_hidden_layers", "hidden_size", "num_attention_heads",
                          "num_key_value_heads", "head_dim", "intermediate_size", "vocab_size",
                          "\"model_type\": \"llama\", \"attention_bias\": %s, \"mlp_bias\": %s"},
        [FAMILY_META] = {"n_layers", "dim", "n_heads", "n_kv_heads", "head_dim", "hidden_dim",
                         "vocab_size", "\"norm_eps\": 1e-5"},
        [FAMILY_NEOX] = {"num_hidden_layers", "hidden_size", "num_attention_heads", "unread",
                         "ignored", "intermediate_size", "vocab_size",
                         "\"model_type\": \"gpt_neox\""},
        [FAMILY_CHATGLM2] = {"num_layers", "hidden_size", "num_attention_heads",
                             "multi_query_group_num", "kv_channels", "ffn_hidden_size",
                             "padded_vocab_size",
                             "\"model_type\": \"chatglm\", \"add_bias_linear\": %s"},
    };
    const char *const *key =
        keys[model->family == FAMILY_CHATGLM2_PER_HEAD ? FAMILY_CHATGLM2 : model->family];
    const char *biases = model->biases ? "true" : "false";
    return text_of("{\"%s\": %d, \"%s\": %d, \"%s\": %d, \"%s\": %d, \"%s\": %d, \"%s\": %d, "
                   "\"%s\": %d, %s, \"tie_word_embeddings\": %s, \"multi_query_attention\": %s}",
                   key[0], model->layers, key[1], model->hidden, key[2], model->heads, key[3],
                   model->kv_heads, key[4], model->head_dim, key[5], model->ffn, key[6],
                   model->vocab, text_of(key[7], biases, biases), model->tied ? "true" : "false",
                   model->family == FAMILY_CHATGLM2 ? "true" : "false");
}

const char *write_family_model(const char *folder, const family_model *model) {
    checkpoint out = {0};
    for (int layer = -1; layer < model->layers; layer++)
        for (int role = layer < 0 ? 0 : ATTN_NORM; role < (layer < 0 ? ATTN_NORM : ROLES); role++)
            add_role(&out, model, layer, role);
    bool meta = model->family == FAMILY_META;
    const char *path = text_of("%s/%s.safetensors", folder, meta ? "consolidated" : "model");
    write_text(text_of("%s/%s.json", folder, meta ? "params" : "config"), config_text(model));
    ck_assert(write_safetensors(path, out.tensors, out.count, 0));
    ldr_arena_free(&out.arena);
    return path;
}

/* ---- Checking ---- */

typedef struct checker {
    const ldr_tensors *tensors;
    const family_model *model;
    int rank, layer;
    size_t checked;
} checker;

/* The tensor holds these rows over `columns` columns from `first`; 0 columns make a vector. */
static void check_tensor(checker *in, const char *name, const lines *rows, int first, int columns,
                         bool transposed) {
    const ldr_tensor *tensor = ldr_tensors_find(in->tensors, in->rank, name);
    ck_assert_msg(tensor, "rank %d lacks %s", in->rank, name);
    ck_assert_str_eq(tensor->dtype, "BF16");
    ck_assert_int_eq(tensor->ndim, columns ? 2 : 1);
    ck_assert_int_eq(tensor->shape[transposed], rows->count);
    ck_assert(!columns || tensor->shape[!transposed] == columns);
    ck_assert_int_eq((uintptr_t)tensor->data % 256, 0);
    const uint16_t *data = tensor->data;
    int width = columns ? columns : 1, wrong = 0;
    for (int row = 0; row < rows->count; row++)
        for (int column = 0; column < width; column++)
            wrong += data[transposed ? column * rows->count + row : row * width + column] !=
                     value_at(in->layer, rows->at[row], first + column);
    ck_assert_msg(wrong == 0, "%d wrong values in %s of rank %d", wrong, name, in->rank);
    in->checked++;
}

static void check_module(checker *in, const char *name, lines rows, int first, int columns) {
    if (in->layer >= 0)
        name = text_of("layers.%d.%s", in->layer, name);
    check_tensor(in, text_of("%s.weight", name), &rows, first, columns, columns > 0);
    if (has_bias(in->model, rows.at[0].role))
        check_tensor(in, text_of("%s.bias", name), &rows, BIAS, 0, false);
}

static void check_layer(checker *in, int t, int tp) {
    const family_model *model = in->model;
    int d = model->head_dim, q = model->heads / tp * d, ffn = model->ffn / tp;
    int hidden = model->hidden;
    bool shared = model->kv_heads < tp;
    int kv = shared ? d : model->kv_heads / tp * d;
    int first_kv = shared ? t / (tp / model->kv_heads) * d : t * kv;
    lines qkv = lines_of(Q, t * q, q);
    add_lines(&qkv, K, first_kv, kv);
    add_lines(&qkv, V, first_kv, kv);
    check_module(in, "attn_norm", lines_of(ATTN_NORM, 0, hidden), 0, 0);
    check_module(in, "attn.qkv", qkv, 0, hidden);
    check_module(in, "attn.out", lines_of(OUT, 0, hidden), t * q, q);
    check_module(in, "ffn_norm", lines_of(FFN_NORM, 0, hidden), 0, 0);
    if (model->family != FAMILY_NEOX)
        check_module(in, "ffn.gate", lines_of(GATE, t * ffn, ffn), 0, hidden);
    check_module(in, "ffn.up", lines_of(UP, t * ffn, ffn), 0, hidden);
    check_module(in, "ffn.down", lines_of(DOWN, 0, hidden), t * ffn, ffn);
}

static void check_vocabulary(checker *in, const char *name, int role, int t, int tp) {
    int block = (in->model->vocab + tp - 1) / tp;
    lines rows = lines_of(role, t * block, block);
    for (int i = 0; i < block; i++)
        if (rows.at[i].row >= in->model->vocab)
            rows.at[i].role = -1;
    check_tensor(in, name, &rows, 0, in->model->hidden, false);
}

void assert_fused(const ldr_weights *weights, const family_model *model, int tp, int pp) {
    checker in = {ldr_weights_tensors(weights), model, 0, 0, 0};
    for (int stage = 0, first = 0; stage < pp; stage++) {
        int end = first + model->layers / pp + (stage < model->layers % pp);
        for (int t = 0; t < tp; t++) {
            in.rank = stage * tp + t;
            for (in.layer = first; in.layer < end; in.layer++)
                check_layer(&in, t, tp);
            in.layer = -1;
            if (stage == 0)
                check_vocabulary(&in, "embedding", EMBEDDING, t, tp);
            if (stage < pp - 1)
                continue;
            check_module(&in, "final_norm", lines_of(FINAL_NORM, 0, model->hidden), 0, 0);
            check_vocabulary(&in, "lm_head", model->tied ? EMBEDDING : HEAD, t, tp);
            ck_assert(!ldr_tensors_find(in.tensors, in.rank, "lm_head")->alias_of ==
                      (!model->tied || pp > 1));
        }
        first = end;
    }
    ck_assert_int_eq(in.checked, ldr_tensors_count(in.tensors));
}
