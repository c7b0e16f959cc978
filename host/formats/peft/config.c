#include "host/formats/peft/config.h"

#include "host/base/text.h"
#include "host/formats/json_text.h"

#include <math.h>
#include <strings.h>

#define MERGE_WITH_PEFT "Merge it with peft's merge_and_unload(), and load the result"

/* As Python sees truth. */
static bool is_set(const json_t *value) {
    double number;
    if (ldr_json_number(value, &number))
        return number != 0;
    return json_is_true(value) || json_string_length(value) > 0 || json_array_size(value) > 0 ||
           json_object_size(value) > 0;
}

static bool is_one_of(const char *text, const char *const *words, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strcasecmp(text, words[i]) == 0)
            return true;
    return false;
}

static ldr_status check_kind(const char *path, const json_t *root, ldr_error *error) {
    const char *kind = ldr_json_plain_string(json_object_get(root, "peft_type"));
    if (!kind)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s has no peft_type: expected \"LORA\", as peft writes it", path);
    if (strcasecmp(kind, "LORA") != 0)
        return ldr_fail(
            error, LDR_ERROR_MODEL,
            "%s: adapters of type \"%s\" are not supported, only LORA. " MERGE_WITH_PEFT, path,
            kind);
    return LDR_OK;
}

/* PiSSA, OLoRA, CorDA, LoftQ and their like train against a base that they have changed. */
static ldr_status check_initialisation(const char *path, const json_t *root, ldr_error *error) {
    static const char *const harmless[] = {"gaussian", "eva",  "orthogonal", "mica",
                                           "nora",     "true", "false"};
    const char *method = ldr_json_plain_string(json_object_get(root, "init_lora_weights"));
    if (!method || is_one_of(method, harmless, LDR_COUNT(harmless)))
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s: init_lora_weights \"%s\" is not supported: such an adapter was trained on "
                    "changed base weights. Convert it to a plain LoRA "
                    "(path_initial_model_for_weight_conversion). Or: " MERGE_WITH_PEFT,
                    path, method);
}

static const char *unsupported_option(const char *key) {
    static const struct {
        const char *key, *meaning;
    } options[] = {
        {"layer_replication", "it adds layers to the model"},
        {"alora_invocation_tokens", "an aLoRA acts only after those tokens, so no merge is right"},
        {"arrow_config", "Arrow routes between adapters, so no merge is right"},
        {"trainable_token_indices", "it replaces single rows of the embedding"},
        {"lora_bias", "it adds a bias to B"},
        {"use_qalora", "QALoRA pools the inputs of a quantised base"},
        {"use_bdlora", "BD-LoRA stores block-diagonal factors"},
        {"kasa_config", "KaSA changes the base weights"},
        {"monteclora_config", "MonteCLoRA samples its factors"},
        {"velora_config", "VeLoRA stores projections beside its factors"},
        {"megatron_config", "its factors are split as Megatron's layers are"},
        {"enable_lora", "it adapts only parts of a fused matrix"},
    };
    for (size_t i = 0; i < LDR_COUNT(options); i++)
        if (ldr_equal(key, options[i].key))
            return options[i].meaning;
    return NULL;
}

/* peft turns each variant on by a use_* or a *_config key, so an unknown one may be a new one. */
static bool may_be_new_variant(const char *key) {
    static const char *const harmless[] = {"use_dora",       "use_rslora",    "loftq_config",
                                           "eva_config",     "corda_config",  "astra_config",
                                           "lora_ga_config", "runtime_config"};
    return (ldr_starts_with(key, "use_") || ldr_ends_with(key, "_config")) &&
           !is_one_of(key, harmless, LDR_COUNT(harmless));
}

static ldr_status check_options(const char *path, json_t *root, ldr_error *error) {
    const char *key;
    json_t *value;
    json_object_foreach(root, key, value) {
        const char *meaning = unsupported_option(key);
        if (!meaning && may_be_new_variant(key))
            meaning = "it is unknown, and may change what the factors mean";
        if (meaning && is_set(value))
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s: %s is not supported: %s. Apply this adapter with peft", path, key,
                            meaning);
    }
    return LDR_OK;
}

static ldr_status read_switch(const char *path, const json_t *root, const char *key, bool *on,
                              ldr_error *error) {
    const json_t *value = json_object_get(root, key);
    *on = is_set(value);
    if (!value || json_is_null(value) || json_is_boolean(value) || json_is_number(value))
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL, "%s: %s must be true or false, without quotes", path,
                    key);
}

static ldr_status read_number(const char *path, const char *key, const json_t *value, bool is_rank,
                              double *number, ldr_error *error) {
    if (ldr_json_number(value, number) && isfinite(*number) &&
        (!is_rank || (*number >= 1 && *number <= INT32_MAX && *number == floor(*number))))
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL, "%s: %s must be %s, without quotes", path, key,
                    is_rank ? "a whole number above 0" : "a finite number");
}

static ldr_status name_setting(const char *path, const ldr_module_setting *setting,
                               ldr_status status, ldr_error *error) {
    if (status == LDR_ERROR_MODEL)
        ldr_error_prepend(error, "%s: %s: ", path, setting->patterns_key);
    return status;
}

static ldr_status read_setting(const char *path, json_t *root, const char *key, bool is_rank,
                               ldr_module_setting *setting, ldr_error *error) {
    const char *text;
    json_t *value = json_object_get(root, key);
    json_t *patterns = json_object_get(root, setting->patterns_key);
    setting->fallback = 8; /* peft's default for both */
    if (value)
        LDR_TRY(read_number(path, key, value, is_rank, &setting->fallback, error));
    if (is_set(patterns) && !json_is_object(patterns))
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: %s must be an object of patterns and numbers",
                        path, setting->patterns_key);
    json_object_foreach(patterns, text, value) {
        double number;
        LDR_TRY(read_number(path, setting->patterns_key, value, is_rank, &number, error));
        ldr_status status = ldr_pattern_table_add(&setting->patterns, text, number, error);
        LDR_TRY(name_setting(path, setting, status, error));
    }
    return LDR_OK;
}

ldr_status ldr_lora_config_read(const char *path, json_t *root, ldr_lora_config *config,
                                ldr_error *error) {
    const char *bias = ldr_json_plain_string(json_object_get(root, "bias"));
    *config = (ldr_lora_config){.path = path,
                                .rank.patterns_key = "rank_pattern",
                                .alpha.patterns_key = "alpha_pattern",
                                .trains_biases = bias && !ldr_equal(bias, "none"),
                                .modules_to_save = json_object_get(root, "modules_to_save")};
    LDR_TRY(check_kind(path, root, error));
    LDR_TRY(check_initialisation(path, root, error));
    LDR_TRY(check_options(path, root, error));
    LDR_TRY(read_switch(path, root, "use_rslora", &config->rank_stabilised, error));
    LDR_TRY(read_switch(path, root, "use_dora", &config->decomposed, error));
    LDR_TRY(read_switch(path, root, "fan_in_fan_out", &config->fan_in_fan_out, error));
    LDR_TRY(read_setting(path, root, "r", true, &config->rank, error));
    return read_setting(path, root, "lora_alpha", false, &config->alpha, error);
}

void ldr_lora_config_free(ldr_lora_config *config) {
    ldr_pattern_table_free(&config->rank.patterns);
    ldr_pattern_table_free(&config->alpha.patterns);
    *config = (ldr_lora_config){0};
}

static ldr_status look_up(const char *path, const ldr_module_setting *setting, const char *module,
                          double *value, ldr_error *error) {
    *value = setting->fallback;
    ldr_status status = ldr_pattern_table_find(&setting->patterns, module, value, error);
    return name_setting(path, setting, status, error);
}

ldr_status ldr_lora_config_scale(const ldr_lora_config *config, const char *module, int64_t *rank,
                                 float *scale, ldr_error *error) {
    double r, alpha;
    LDR_TRY(look_up(config->path, &config->rank, module, &r, error));
    LDR_TRY(look_up(config->path, &config->alpha, module, &alpha, error));
    *rank = (int64_t)r;
    *scale = (float)(alpha / (config->rank_stabilised ? sqrt(r) : r));
    if (!isfinite(*scale))
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: the lora_alpha of %s is too large: %g",
                        config->path, module, alpha);
    return LDR_OK;
}

bool ldr_lora_config_saves(const ldr_lora_config *config, const char *module) {
    for (size_t i = 0; i < json_array_size(config->modules_to_save); i++) {
        const char *saved = ldr_json_plain_string(json_array_get(config->modules_to_save, i));
        for (const char *at = module; saved && saved[0] && (at = strstr(at, saved)); at++)
            if (at[strlen(saved)] == '\0' || at[strlen(saved)] == '.')
                return true;
    }
    return false;
}
