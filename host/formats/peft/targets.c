#include "host/formats/peft/targets.h"

#include "host/base/text.h"
#include "host/formats/json_text.h"

#include <stdlib.h>
#include <strings.h>

static ldr_status read_set(const json_t *value, ldr_module_set *set, ldr_error *error) {
    const char *text = ldr_json_plain_string(value);
    if (text && *text)
        return ldr_regex_compile("(?:", text, ")\\z", &set->expression, error);
    for (size_t i = 0; i < json_array_size(value); i++) {
        const char *name = ldr_json_plain_string(json_array_get(value, i));
        if (name && !ldr_map_put(&set->names, name, 0, name))
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

static bool add_text(ldr_characters *text, const char *more) {
    return ldr_characters_add(text, more, strlen(more));
}

/* A layer's number follows one of layers_pattern's names, or by default any name but the first. */
static ldr_status read_layers_pattern(const json_t *value, ldr_targets *targets, ldr_error *error) {
    ldr_characters *text = &targets->layers_text;
    size_t count = json_is_array(value) ? json_array_size(value) : json_string_length(value) > 0;
    bool done = count > 0 || add_text(text, ".*?\\.[^.]*");
    for (size_t i = 0; done && i < count; i++) {
        const char *name =
            ldr_json_plain_string(json_is_array(value) ? json_array_get(value, i) : value);
        done = add_text(text, i > 0 ? "|" : "") && add_text(text, "(?:^|.*?\\.)") &&
               add_text(text, name ? name : "");
    }
    if (!done)
        return ldr_out_of_memory(error);
    return ldr_regex_compile("(?:", text->items, ")\\.\\K\\d+(?=\\.)", &targets->layer_number,
                             error);
}

static ldr_status read_keys(const json_t *root, ldr_targets *targets, ldr_error *error) {
    const json_t *parameters = json_object_get(root, "target_parameters");
    LDR_TRY(read_set(json_is_array(parameters) ? parameters : NULL, &targets->parameters, error));
    LDR_TRY(read_set(json_object_get(root, "target_modules"), &targets->included, error));
    LDR_TRY(read_set(json_object_get(root, "exclude_modules"), &targets->excluded, error));
    const json_t *layers = json_object_get(root, "layers_to_transform");
    if (!json_is_number(layers) && json_array_size(layers) == 0)
        return LDR_OK;
    targets->layers = layers;
    return read_layers_pattern(json_object_get(root, "layers_pattern"), targets, error);
}

ldr_status ldr_targets_read(const json_t *root, const ldr_warnings *warnings, ldr_targets *targets,
                            ldr_error *error) {
    *targets = (ldr_targets){
        .ties_ends = json_is_true(json_object_get(root, "ensure_weight_tying")),
        .saved = json_object_get(root, "modules_to_save"),
    };
    ldr_error why;
    ldr_status status = read_keys(root, targets, &why);
    if (status == LDR_ERROR_MEMORY)
        return ldr_out_of_memory(error);
    /* Python has a few forms of expression that PCRE lacks. */
    if (status != LDR_OK)
        ldr_warn(warnings, "all of the adapter is merged, whichever modules it targets: %s",
                 why.message);
    targets->stated = status == LDR_OK;
    return LDR_OK;
}

static ldr_status set_has(const ldr_module_set *set, const char *module, bool *has,
                          ldr_error *error) {
    const char *found = NULL;
    if (set->expression.code)
        LDR_TRY(ldr_regex_match(&set->expression, module, &found, error));
    for (const char *end = module; !found && end;) {
        found = ldr_map_get(&set->names, end, 0);
        const char *dot = strchr(end, '.');
        end = dot ? dot + 1 : NULL;
    }
    *has = found != NULL;
    return LDR_OK;
}

bool ldr_targets_name_parameter(const ldr_targets *targets, const char *parameter) {
    bool named = false;
    return set_has(&targets->parameters, parameter, &named, NULL) == LDR_OK && named;
}

static bool lies_in_saved_module(const ldr_targets *targets, const char *module) {
    for (size_t i = 0; i < json_array_size(targets->saved); i++) {
        const char *saved = ldr_json_plain_string(json_array_get(targets->saved, i));
        for (const char *at = module; saved && saved[0] && (at = strstr(at, saved)); at++)
            if ((at == module || at[-1] == '.') && strchr(".", at[strlen(saved)]))
                return true;
    }
    return false;
}

static ldr_status in_chosen_layer(const ldr_targets *targets, const char *module, bool *chosen,
                                  ldr_error *error) {
    const json_t *layers = targets->layers;
    const char *digits;
    LDR_TRY(ldr_regex_match(&targets->layer_number, module, &digits, error));
    *chosen = false;
    for (size_t i = 0; digits && i < (json_is_array(layers) ? json_array_size(layers) : 1); i++) {
        int64_t layer;
        *chosen |=
            ldr_json_whole(json_is_array(layers) ? json_array_get(layers, i) : layers, &layer) &&
            layer == strtoll(digits, NULL, 10);
    }
    return LDR_OK;
}

/* Without target_modules, or with "all-linear", peft chooses by the live model. */
static bool names_its_targets(const ldr_module_set *included) {
    return included->expression.code ? strcasecmp(included->expression.text, "all-linear") != 0
                                     : included->names.count > 0;
}

static ldr_status judge(const ldr_targets *targets, const char *module, ldr_targeting *verdict,
                        ldr_error *error) {
    bool excluded, included;
    LDR_TRY(set_has(&targets->excluded, module, &excluded, error));
    if (excluded || lies_in_saved_module(targets, module)) {
        *verdict = LDR_NOT_TARGETED;
        return LDR_OK;
    }
    if (!names_its_targets(&targets->included))
        return LDR_OK;
    LDR_TRY(set_has(&targets->included, module, &included, error));
    /* The choice of layers does not bind an expression, or a module that is named in full. */
    if (included && targets->layers && !targets->included.expression.code &&
        !ldr_map_get(&targets->included.names, module, 0))
        LDR_TRY(in_chosen_layer(targets, module, &included, error));
    *verdict = included ? LDR_TARGETED : LDR_NOT_TARGETED;
    return LDR_OK;
}

ldr_status ldr_targets_judge(const ldr_targets *targets, const char *module, ldr_targeting *verdict,
                             ldr_error *error) {
    /* The configuration knows nothing of what torch.compile, DDP or FSDP added to a path. */
    bool wrapped = strstr(module, "_orig_mod.") || strstr(module, "module.");
    /* ensure_weight_tying gives the head the embedding's factors, and strikes it from the lists. */
    bool may_be_tied = targets->ties_ends && !strpbrk(module, "0123456789");
    *verdict = LDR_TARGET_UNKNOWN;
    if (targets->stated && !wrapped && !may_be_tied &&
        judge(targets, module, verdict, NULL) == LDR_ERROR_MEMORY)
        return ldr_out_of_memory(error);
    return LDR_OK;
}

void ldr_targets_free(ldr_targets *targets) {
    ldr_map_free(&targets->included.names);
    ldr_map_free(&targets->excluded.names);
    ldr_map_free(&targets->parameters.names);
    ldr_regex_free(&targets->included.expression);
    ldr_regex_free(&targets->excluded.expression);
    ldr_regex_free(&targets->layer_number);
    free(targets->layers_text.items);
    *targets = (ldr_targets){0};
}
