#include "host/model/gguf.h"

#include "host/base/text.h"
#include "host/formats/gguf/gguf.h"
#include "host/model/values.h"

#include <math.h>
#include <stdio.h>

#define REAL ":f32"
#define NEEDED(key) "$" key " ?? refuse('its key " key " is missing')"

enum { MAX_KEY_BYTES = 128, MAX_ROTARY_PAIRS = 4096 };

/* clang-format off */
static const ldr_value common_config[] = {
    {"num_hidden_layers",       NEEDED("block_count")},
    {"hidden_size",             NEEDED("embedding_length")},
    {"intermediate_size",       NEEDED("feed_forward_length")},
    {"num_attention_heads",     NEEDED("attention.head_count")},
    {"num_key_value_heads",     "$attention.head_count_kv ?? $attention.head_count"},
    {"head_dim",                "$attention.key_length ?? $embedding_length / $attention.head_count"},
    {"vocab_size",              "rows('token_embd.weight') ?? refuse('token_embd.weight is missing')"},
    {"tie_word_embeddings",     "!has('output.weight')"},
    {"attention_bias",          "has('blk.0.attn_output.bias') ? true : null"},
    {"mlp_bias",                "has('blk.0.ffn_down.bias') ? true : null"},
    {"is_causal",               "$attention.causal == false ? false : null"},
    {"rms_norm_eps" REAL,       NEEDED("attention.layer_norm_rms_epsilon")},
    {"max_position_embeddings", NEEDED("context_length")},
    {"num_local_experts",       "$expert_count ? $expert_count : null"},
    {"num_experts_per_tok",     "$expert_count ? " NEEDED("expert_used_count") " : null"},
    {"rope_theta" REAL,         "$rope.freq_base ?? 10000"},
    {"bos_token_id",            "$tokenizer.ggml.bos_token_id"},
    {"eos_token_id",            "$tokenizer.ggml.eos_token_id"},
    {"pad_token_id",            "$tokenizer.ggml.padding_token_id"},

/* To llama.cpp, a factor without a type is linear, and a factor of 0 is none. */
#define FACTOR "($rope.scaling.factor ?? $rope.scale_linear)"
#define LONG   "$rope_factors_long.weight != null"
#define SCALED FACTOR " && $rope.scaling.type != 'none' && !(" LONG ")"
#define YARN   SCALED " && $rope.scaling.type == 'yarn'"
    {"rope_scaling.rope_type",             LONG " ? 'longrope' : " SCALED " ? $rope.scaling.type ?? 'linear' : null"},
    {"rope_scaling.factor" REAL,           SCALED " ? " FACTOR " : null"},
    {"rope_scaling.original_max_position_embeddings",
                                           LONG " || " YARN " ? $rope.scaling.original_context_length ?? $context_length : null"},
    {"rope_scaling.beta_fast" REAL,        YARN " ? $rope.scaling.yarn_beta_fast : null"},
    {"rope_scaling.beta_slow" REAL,        YARN " ? $rope.scaling.yarn_beta_slow : null"},
    {"rope_scaling.truncate",              YARN " ? $rope.scaling.yarn_truncate : null"},
    {"rope_scaling.attention_factor" REAL, LONG " ? $rope.scaling.attn_factor ?? 1 : " YARN " ? $rope.scaling.yarn_attn_factor : null"},
    {"rope_scaling.long_factor",           "$rope_factors_long.weight"},
    {"rope_scaling.short_factor",          "$rope_factors_short.weight"},
};

#define ROPE_TYPE "(rope_scaling.rope_type ?? rope_scaling.type)"
#define HAS_FACTOR "(" ROPE_TYPE " == 'linear' || " ROPE_TYPE " == 'yarn')"
static const ldr_value common_keys[] = {
    {"block_count",                           "layers"},
    {"context_length",                        "max_positions ?? refuse('its configuration does not state the longest context')"},
    {"embedding_length",                      "hidden"},
    {"feed_forward_length",                   "ffn"},
    {"vocab_size",                            "vocab"},
    {"attention.head_count",                  "heads"},
    {"attention.head_count_kv",               "kv_heads"},
    {"attention.key_length",                  "head_dim"},
    {"attention.value_length",                "head_dim"},
    {"attention.layer_norm_rms_epsilon" REAL, "norm_eps"},
    {"rope.dimension_count",                  "rotary_dim"},
    {"rope.freq_base" REAL,                   "rope_theta"},
    {"rope.scaling.type",                     HAS_FACTOR " || " ROPE_TYPE " == 'longrope' ? " ROPE_TYPE " : null"},
    {"rope.scaling.factor" REAL,              HAS_FACTOR " ? rope_scaling.factor ?? refuse('its rope scaling has no factor') : null"},
    {"rope.scaling.original_context_length",  ROPE_TYPE " == 'yarn' || " ROPE_TYPE " == 'longrope'"
                                              " ? rope_scaling.original_max_position_embeddings ?? max_positions : null"},
    {"_activation", "activation == 'silu' || activation == 'swish' || refuse('its activation is not SiLU')"},
    {"_causal",     "causal || refuse('its attention is bidirectional')"},
    {"_rope",       "!rope_scaling || " HAS_FACTOR " || " ROPE_TYPE " == 'dynamic'"
                    " || refuse('llama.cpp lacks its kind of rope scaling for this architecture')"},
    {"_dynamic",    ROPE_TYPE " == 'dynamic' ? 'llama.cpp has no dynamic rope scaling, so it differs past the trained context' : null"},
    {"_yarn",       ROPE_TYPE " != 'yarn' || (rope_scaling.beta_fast ?? 32) == 32 && (rope_scaling.beta_slow ?? 1) == 1"
                    " && (rope_scaling.truncate ?? true) && (rope_scaling.attention_factor ?? rope_scaling.mscale"
                    " ?? rope_scaling.llama_4_scaling_beta) == null"
                    " || refuse('llama.cpp takes only the factor and the original length of its YaRN scaling')"},
    {"_window",     "window ? 'llama.cpp has no sliding window for this architecture, so it differs on text longer than that' : null"},
};
/* clang-format on */

static size_t name_length(const ldr_value *row) {
    return strcspn(row->name, ":");
}

/* A family's row replaces the common one of the same name. */
static bool is_replaced(const ldr_value *row, ldr_table own) {
    for (uint32_t i = 0; i < own.count; i++)
        if (ldr_equal(LDR_ROWS(ldr_value, own)[i].name, row->name))
            return true;
    return false;
}

/* Leaves *value NULL for null. */
static ldr_status evaluate(const ldr_value *row, const ldr_scope *scope, json_t **value,
                           ldr_error *error) {
    ldr_result result;
    *value = NULL;
    LDR_TRY(ldr_evaluate(row->expression, scope, &result, error));
    if (result.kind == LDR_NULL)
        return LDR_OK;
    bool real = ldr_ends_with(row->name, REAL);
    if (result.kind == LDR_NUMBER ? !isfinite((float)result.number) : real)
        return ldr_fail(error, LDR_ERROR_MODEL, "%.*s is not a finite number",
                        (int)name_length(row), row->name);
    *value = real ? json_real(result.number) : ldr_result_json(&result);
    return *value ? LDR_OK : ldr_out_of_memory(error);
}

/* ---- Llama 3's scaling, which GGUF holds as a divisor for each frequency ---- */

typedef struct banded_scaling {
    double factor, low, high, context;
} banded_scaling;

static const banded_scaling usual_bands = {8, 1, 4, 8192};

/* Fast rotations stay as they are, slow ones are divided by the factor, and those between blend. */
static double divisor_of(banded_scaling scaling, double theta, size_t pair, size_t pairs) {
    double turns = scaling.context / (2 * M_PI * pow(theta, (double)pair / (double)pairs));
    double kept = fmin(fmax((turns - scaling.low) / (scaling.high - scaling.low), 0), 1);
    return 1 / ((1 - kept) / scaling.factor + kept);
}

static double number_at(const json_t *object, const char *key, double absent) {
    const json_t *value = json_object_get(object, key);
    return json_is_number(value) ? json_number_value(value) : absent;
}

/* Other divisors than the usual bands give are stated as LongRoPE's, which takes any. */
static json_t *scaling_of(json_t *divisors, const json_t *config) {
    size_t pairs = json_array_size(divisors);
    banded_scaling bands = usual_bands;
    bands.factor = json_number_value(json_array_get(divisors, pairs - 1));
    bool usual = true;
    for (size_t i = 0; usual && i < pairs; i++)
        usual = fabs(json_number_value(json_array_get(divisors, i)) /
                         divisor_of(bands, number_at(config, "rope_theta", 0), i, pairs) -
                     1) < 1e-5;
    if (usual)
        return json_pack("{s:s,s:f,s:f,s:f,s:i}", "rope_type", "llama3", "factor", bands.factor,
                         "low_freq_factor", bands.low, "high_freq_factor", bands.high,
                         "original_max_position_embeddings", (int)bands.context);
    return json_pack("{s:s,s:f,s:f,s:O,s:O,s:O}", "rope_type", "longrope", "factor", 1.0,
                     "attention_factor", 1.0, "long_factor", divisors, "short_factor", divisors,
                     "original_max_position_embeddings",
                     json_object_get(config, "max_position_embeddings"));
}

/* ---- From keys to a configuration ---- */

/* As expressions read them: nested, and without the architecture's name. */
static json_t *nested_keys(const json_t *keys) {
    const char *architecture = json_string_value(json_object_get(keys, LDR_GGUF_ARCHITECTURE));
    size_t prefix = architecture ? strlen(architecture) : 0;
    json_t *nested = json_object(), *value;
    const char *key;
    json_object_foreach(nested ? (json_t *)keys : NULL, key, value) {
        bool own = prefix && strncmp(key, architecture, prefix) == 0 && key[prefix] == '.';
        if (strlen(key) < MAX_KEY_BYTES &&
            !ldr_set_path(nested, own ? key + prefix + 1 : key, json_incref(value))) {
            json_decref(nested);
            return NULL;
        }
    }
    return nested;
}

static ldr_status set_config(ldr_table table, ldr_table own, const ldr_scope *scope, json_t *config,
                             ldr_error *error) {
    for (uint32_t i = 0; i < table.count; i++) {
        const ldr_value *row = &LDR_ROWS(ldr_value, table)[i];
        char path[MAX_KEY_BYTES];
        json_t *value = NULL;
        if (!is_replaced(row, own))
            LDR_TRY(evaluate(row, scope, &value, error));
        snprintf(path, sizeof path, "%.*s", (int)name_length(row), row->name);
        if (value && !ldr_set_path(config, path, value))
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

static ldr_status translate(ldr_table own, const json_t *keys, const ldr_scope *scope,
                            json_t *config, ldr_error *error) {
    LDR_TRY(set_config((ldr_table)LDR_TABLE(common_config), own, scope, config, error));
    LDR_TRY(set_config(own, (ldr_table){0}, scope, config, error));
    json_t *divisors = json_object_get(keys, LDR_GGUF_ROPE_DIVISORS);
    if (divisors && json_object_get(config, "rope_scaling"))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "it has " LDR_GGUF_ROPE_DIVISORS " and another rope scaling too");
    return divisors && json_object_set_new(config, "rope_scaling", scaling_of(divisors, config))
               ? ldr_out_of_memory(error)
               : LDR_OK;
}

ldr_status ldr_claims_gguf(const ldr_family *family, const json_t *keys, const ldr_scope *context,
                           bool *claims, ldr_error *error) {
    *claims = false;
    if (!family || family->from_gguf.count == 0)
        return LDR_OK;
    json_t *nested = nested_keys(keys), *type = NULL;
    ldr_scope scope = *context;
    scope.file = scope.config = nested;
    ldr_status status =
        nested ? evaluate(family->from_gguf.rows, &scope, &type, error) : ldr_out_of_memory(error);
    *claims = type;
    json_decref(type);
    json_decref(nested);
    return status;
}

ldr_status ldr_config_from_gguf(const ldr_family *family, const json_t *keys,
                                const ldr_scope *context, json_t **config, ldr_error *error) {
    json_t *nested = nested_keys(keys);
    ldr_scope scope = *context;
    scope.file = scope.config = nested;
    *config = json_object();
    ldr_status status = nested && *config
                            ? translate(family->from_gguf, keys, &scope, *config, error)
                            : ldr_out_of_memory(error);
    json_decref(nested);
    return status;
}

/* ---- From a model to keys ---- */

typedef struct key_writer {
    const ldr_schema *schema;
    ldr_scope scope;
    const ldr_warnings *warnings;
    json_t *keys;
    ldr_error *error;
} key_writer;

/* Takes over `value`. */
static ldr_status set_key(const key_writer *self, const char *name, size_t length, json_t *value) {
    const char *prefix = json_string_value(json_object_get(self->keys, LDR_GGUF_ARCHITECTURE));
    bool general = ldr_starts_with(name, "general.");
    char key[2 * MAX_KEY_BYTES];
    snprintf(key, sizeof key, "%s%s%.*s", general || !prefix ? "" : prefix, general ? "" : ".",
             (int)length, name);
    if (json_object_set_new(self->keys, key, value) != 0)
        return ldr_out_of_memory(self->error);
    json_int_t count = json_integer_value(value);
    if ((!general && !prefix) || count < 0 || count > UINT32_MAX || json_is_array(value) ||
        json_is_object(value))
        return ldr_fail(self->error, LDR_ERROR_MODEL, "its value for the key %s does not fit", key);
    return LDR_OK;
}

static ldr_status check_layers(const key_writer *self, const ldr_value *row) {
    ldr_scope scope = self->scope;
    ldr_result result = {.kind = LDR_NULL};
    for (int64_t layer = 0; layer < self->schema->layers && result.kind != LDR_TEXT; layer++) {
        scope.indices[0] = layer;
        scope.layer_values = json_array_get(self->schema->layer_values, (size_t)layer);
        LDR_TRY(ldr_evaluate(row->expression, &scope, &result, self->error));
    }
    if (result.kind == LDR_TEXT)
        ldr_warn(self->warnings, "%.*s", (int)result.length, result.text);
    return LDR_OK;
}

static ldr_status set_keys(const key_writer *self, ldr_table table, ldr_table own) {
    for (uint32_t i = 0; i < table.count; i++) {
        const ldr_value *row = &LDR_ROWS(ldr_value, table)[i];
        json_t *value = NULL;
        if (!is_replaced(row, own))
            LDR_TRY(row->name[0] == '_' ? check_layers(self, row)
                                        : evaluate(row, &self->scope, &value, self->error));
        if (value)
            LDR_TRY(set_key(self, row->name, name_length(row), value));
    }
    return LDR_OK;
}

/* With a NULL `list`, the divisors of the bands. */
static ldr_status set_divisors(const key_writer *self, const char *name, const json_t *list,
                               banded_scaling bands) {
    double pairs = number_at(self->scope.values, "rotary_dim", 0) / 2;
    double theta = number_at(self->scope.values, "rope_theta", 0);
    bool sound = pairs >= 1 && pairs <= MAX_ROTARY_PAIRS &&
                 (!list || (double)json_array_size(list) == pairs);
    json_t *divisors = json_array();
    int failed = json_object_set_new(self->keys, name, divisors);
    for (size_t i = 0; !failed && sound && i < (size_t)pairs; i++) {
        double divisor = list ? json_number_value(json_array_get(list, i))
                              : divisor_of(bands, theta, i, (size_t)pairs);
        sound = isnormal((float)divisor);
        failed = sound && json_array_append_new(divisors, json_real(divisor));
    }
    if (failed)
        return ldr_out_of_memory(self->error);
    return sound ? LDR_OK
                 : ldr_fail(self->error, LDR_ERROR_MODEL,
                            "its rope scaling does not give a factor to each of %g frequencies",
                            pairs);
}

static ldr_status set_rope_vectors(const key_writer *self) {
    static const char gain_key[] = "rope.scaling.attn_factor";
    const json_t *scaling = json_object_get(self->scope.values, "rope_scaling");
    const json_t *kind = json_object_get(scaling, "rope_type");
    const char *type = json_string_value(kind ? kind : json_object_get(scaling, "type"));
    double longest = number_at(self->scope.values, "max_positions", 0);
    double trained = number_at(scaling, "original_max_position_embeddings", longest);
    banded_scaling bands = {number_at(scaling, "factor", longest / trained),
                            number_at(scaling, "low_freq_factor", usual_bands.low),
                            number_at(scaling, "high_freq_factor", usual_bands.high), trained};
    if (type && ldr_equal(type, "llama3"))
        return set_divisors(self, LDR_GGUF_ROPE_DIVISORS, NULL, bands);
    if (!type || !ldr_equal(type, "longrope"))
        return LDR_OK;
    const char *const lists[][2] = {{LDR_GGUF_ROPE_LONG, "long_factor"},
                                    {LDR_GGUF_ROPE_SHORT, "short_factor"}};
    for (size_t i = 0; i < LDR_COUNT(lists); i++) {
        const json_t *list = json_object_get(scaling, lists[i][1]);
        LDR_TRY(set_divisors(self, lists[i][0], list ? list : json_null(), bands));
    }
    double gain = bands.factor > 1 && trained > 1 ? sqrt(1 + log(bands.factor) / log(trained)) : 1;
    return set_key(self, gain_key, strlen(gain_key),
                   json_real(number_at(scaling, "attention_factor", gain)));
}

static ldr_status write_keys(const key_writer *self) {
    ldr_table own = self->schema->tables->to_gguf;
    LDR_TRY(set_keys(self, own, (ldr_table){0}));
    LDR_TRY(set_keys(self, (ldr_table)LDR_TABLE(common_keys), own));
    return set_rope_vectors(self);
}

ldr_status ldr_keys_for_gguf(const ldr_schema *schema, bool tied, const ldr_warnings *warnings,
                             json_t **keys, ldr_error *error) {
    json_t *values = json_object();
    key_writer self = {schema, schema->scope, warnings, *keys = json_object(), error};
    self.scope.values = values;
    ldr_status status = *keys && json_object_update(values, schema->values) == 0 &&
                                json_object_set_new(values, "tied", json_boolean(tied)) == 0
                            ? write_keys(&self)
                            : ldr_out_of_memory(error);
    json_decref(values);
    return status;
}
