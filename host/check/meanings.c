#include "host/check/meanings.h"

#include "host/base/text.h"

#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

enum {
    WHOLE = LDR_SPLIT_NONE,
    ROWS = LDR_SPLIT_ROWS,
    COLUMNS = LDR_SPLIT_COLUMNS,
    SHARED = LDR_SPLIT_SHARED,
    PADDED = LDR_SPLIT_PADDED,
    OLD = LDR_MEANS_1_0,
    LINEAR = LDR_MEANS_LINEAR,
    LAST = LDR_MEANS_LAST,
    EXPERTS = LDR_MEANS_EXPERTS | LDR_MEANS_LINEAR
};

#define EMBEDDED "embedding_dim ?? hidden"
#define QUERIES "heads * head_dim"
#define KEYS "kv_heads * head_dim"
#define DELTA_KEYS "delta_key_heads * delta_key_dim"
#define DELTA_VALUES "delta_value_heads * delta_value_dim"
#define GATE ".gate_proj.w1."
#define UP ".up_proj.w3."

/* clang-format off */
const ldr_meaning ldr_meanings[] = {
    {"embedding",        {"vocab", EMBEDDED},  PADDED, OLD},
    {"embedding_up",     {"hidden", EMBEDDED}, WHOLE,  LINEAR},
    {"embedding_norm",   {"hidden"}},
    {"positions",        {"max_positions + (position_offset ?? 0)", "hidden"}},
    {"final_norm",       {"hidden"},           WHOLE,  OLD | LAST},
    {"head_down",        {EMBEDDED, "hidden"}, WHOLE,  LINEAR | LAST},
    {"head",             {"vocab", EMBEDDED},  PADDED, OLD | LAST},

    {"attn_norm",        {"hidden"}, WHOLE, OLD, .stored = ".input_layernorm."},
    {"ffn_norm",         {"hidden"}, WHOLE, OLD, .stored = ".post_attention_layernorm."},
    {"attn_out_norm",    {"hidden"}},
    {"ffn_out_norm",     {"hidden"}},
    {"dense_out_norm",   {"hidden"}},
    {"experts_norm",     {"hidden"}},
    {"experts_out_norm", {"hidden"}},
    {"layer_scale",      {"1"}},

    {"attn.q",   {"2 * " QUERIES, "hidden"}, ROWS, LINEAR, "heads", .when = "query_gate"},
    {"attn.q",   {QUERIES, "hidden"}, ROWS,   OLD | LINEAR, "heads",    ".q_proj."},
    {"attn.k",   {KEYS, "hidden"},    SHARED, OLD | LINEAR, "kv_heads", ".k_proj."},
    {"attn.v",   {KEYS, "hidden"},    SHARED, OLD | LINEAR, "kv_heads", ".v_proj."},
    {"attn.qkv", {"(heads + 2 * kv_heads) * head_dim", "hidden"}, ROWS, OLD | LINEAR | LDR_MEANS_JOINED},
    {"attn.out", {"hidden", "heads * value_dim"}, COLUMNS, LINEAR, "heads", .when = "value_dim"},
    {"attn.out", {"hidden", QUERIES}, COLUMNS, OLD | LINEAR, "heads", ".o_proj."},
    {"attn.sinks", {"heads"}, ROWS, 0, "heads"},

    {"attn.norm.q", {QUERIES},    ROWS,   LDR_MEANS_OR_WHOLE, "heads",    ".q_norm.", "qk_norm == 'wide'"},
    {"attn.norm.k", {KEYS},       SHARED, LDR_MEANS_OR_WHOLE, "kv_heads", ".k_norm.", "qk_norm == 'wide'"},
    {"attn.norm.q", {"head_dim"}, ROWS,   LDR_MEANS_STACKED,  "heads",    .when = "qk_norm == 'each_head'"},
    {"attn.norm.k", {"head_dim"}, SHARED, LDR_MEANS_STACKED,  "kv_heads", .when = "qk_norm == 'each_head'"},
    {"attn.norm.q", {"head_dim"}, .stored = ".q_norm."},
    {"attn.norm.k", {"head_dim"}, .stored = ".k_norm."},

    {"attn.q_down",  {"q_rank", "hidden"},               WHOLE, LINEAR},
    {"attn.q_norm",  {"q_rank"},                         .when = "q_rank"},
    {"attn.q_up",    {QUERIES, "q_rank ?? hidden"},      ROWS,  LINEAR, "heads"},
    {"attn.kv_down", {"kv_rank + rotary_dim", "hidden"}, WHOLE, LINEAR},
    {"attn.kv_norm", {"kv_rank"}},
    {"attn.kv_up",   {"heads * (rotary_offset + value_dim)", "kv_rank"}, ROWS, LINEAR, "heads"},

    {"ffn.gate",     {"ffn", "hidden"},        ROWS,    OLD | LINEAR | LDR_MEANS_MISNAMED, .stored = GATE},
    {"ffn.up",       {"ffn", "hidden"},        ROWS,    OLD | LINEAR | LDR_MEANS_MISNAMED, .stored = UP},
    {"ffn.down",     {"hidden", "ffn"},        COLUMNS, OLD | LINEAR},
    {"shared.gate",  {"shared_ffn", "hidden"}, ROWS,    LINEAR,       .stored = GATE},
    {"shared.up",    {"shared_ffn", "hidden"}, ROWS,    LINEAR,       .stored = UP},
    {"shared.down",  {"hidden", "shared_ffn"}, COLUMNS, LINEAR},
    {"shared_gate",  {"1", "hidden"},          WHOLE,   LINEAR},
    {"experts.gate", {"expert_ffn", "hidden"}, ROWS,    EXPERTS,      .stored = GATE},
    {"experts.up",   {"expert_ffn", "hidden"}, ROWS,    EXPERTS,      .stored = UP},
    {"experts.down", {"hidden", "expert_ffn"}, COLUMNS, EXPERTS},
    {"router",       {"experts", "hidden"},    WHOLE,   LINEAR},
    {"router.correction",   {"experts"}},
    {"router.expert_scale", {"experts"}},
    {"router.input_scale",  {"hidden"}},

    {"delta.in.q",        {DELTA_KEYS, "hidden"},            ROWS,    LINEAR, "delta_key_heads"},
    {"delta.in.k",        {DELTA_KEYS, "hidden"},            ROWS,    LINEAR, "delta_key_heads"},
    {"delta.in.v",        {DELTA_VALUES, "hidden"},          ROWS,    LINEAR, "delta_key_heads"},
    {"delta.in.z",        {DELTA_VALUES, "hidden"},          ROWS,    LINEAR, "delta_key_heads"},
    {"delta.in.b",        {"delta_value_heads", "hidden"},   ROWS,    LINEAR, "delta_key_heads"},
    {"delta.in.a",        {"delta_value_heads", "hidden"},   ROWS,    LINEAR, "delta_key_heads"},
    {"delta.conv.q",      {DELTA_KEYS, "1", "delta_conv"},   ROWS,    0,      "delta_key_heads"},
    {"delta.conv.k",      {DELTA_KEYS, "1", "delta_conv"},   ROWS,    0,      "delta_key_heads"},
    {"delta.conv.v",      {DELTA_VALUES, "1", "delta_conv"}, ROWS,    0,      "delta_key_heads"},
    {"delta.log_decay",   {"delta_value_heads"},             ROWS,    0,      "delta_key_heads"},
    {"delta.step_offset", {"delta_value_heads"},             ROWS,    0,      "delta_key_heads"},
    {"delta.out",         {"hidden", DELTA_VALUES},          COLUMNS, LINEAR, "delta_key_heads"},
    {"delta.norm",        {"delta_value_dim"}},

    {"layer_embedding.table",      {0},                                PADDED},
    {"layer_embedding.projection", {"layers * layer_input", "hidden"}, WHOLE, LINEAR},
    {"layer_embedding.norm",       {"layer_input"}},
    {"layer_input.gate",           {"layer_input", "hidden"},          WHOLE, LINEAR},
    {"layer_input.out",            {"hidden", "layer_input"},          WHOLE, LINEAR},
    {"layer_input.norm",           {"hidden"}},

    {"vision."},
    {"audio."},
    {"projector"},
    {"projector."},
    {0},
};
/* clang-format on */

static ldr_status declare(void *values, const char *name, size_t length, bool wanted,
                          bool *declared, ldr_error *error) {
    (void)wanted;
    *declared = true;
    return json_object_getn(values, name, length) ||
                   json_object_setn_new(values, name, length, json_null()) == 0
               ? LDR_OK
               : ldr_out_of_memory(error);
}

/* The result is a number, a boolean or null, and so borrows nothing. */
static ldr_status work_out(const ldr_schema *schema, const ldr_weight *weight,
                           const char *expression, ldr_result *result, ldr_error *error) {
    ldr_scope scope = ldr_weight_scope(schema, weight, 0);
    json_t *values = json_copy(schema->values);
    scope.values = scope.demand_context = values;
    scope.demand = declare;
    ldr_status status =
        values ? ldr_evaluate(expression, &scope, result, error) : ldr_out_of_memory(error);
    json_decref(values);
    return status;
}

ldr_status ldr_meant_size(const ldr_schema *schema, const ldr_weight *weight,
                          const char *expression, int64_t *size, ldr_error *error) {
    ldr_result result;
    LDR_TRY(work_out(schema, weight, expression, &result, error));
    if (ldr_result_size(&result, 1, size, NULL) == LDR_OK)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "engines take a size of the role %s from %s, which the values do not give",
                    weight->role, expression);
}

static bool is_named(const ldr_meaning *meaning, const char *role) {
    if (!ldr_starts_with(role, meaning->role))
        return false;
    const char *rest = role + strlen(meaning->role);
    return !*rest || ldr_equal(rest, LDR_BIAS) || rest[-1] == '.';
}

ldr_status ldr_meaning_of(const ldr_schema *schema, const ldr_weight *weight,
                          const ldr_meaning **meaning, ldr_error *error) {
    *meaning = NULL;
    for (const ldr_meaning *known = ldr_meanings; known->role && !*meaning; known++) {
        if (!is_named(known, weight->role) || !ldr_meaning_binds(known, schema))
            continue;
        ldr_result holds = {.number = 1};
        if (known->when)
            LDR_TRY(work_out(schema, weight, known->when, &holds, error));
        *meaning = holds.number != 0 ? known : NULL;
    }
    return LDR_OK;
}

const char *ldr_fused_name(ldr_schema *schema, const ldr_weight *weight) {
    ldr_scope scope = ldr_weight_scope(schema, weight, 0);
    const char *name, *pattern = weight->row->fused.pattern;
    return ldr_name_of(pattern, &scope, &schema->arena, &name, NULL) == LDR_OK ? name : pattern;
}
