#include "host/server/recipe.h"

#include "host/base/text.h"
#include "host/options/table.h"
#include "host/server/devices.h"
#include "host/storage/path.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

/* The library may read a text as the name of a file, and so too a configuration's own `config`. */
static ldr_status check_config(const json_t *config, ldr_error *error) {
    if (!config || json_is_null(config) ||
        (json_is_object(config) && !json_object_get(json_object_get(config, "loader"), "config")))
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_DENIED,
                    "a client cannot name a configuration file; give config as one object, without "
                    "loader.config");
}

/* Run on the options once they are expanded, so that no configuration can hide one. */
static ldr_status check_options(json_t *options, ldr_error *error) {
    const char *key;
    json_t *value;
    json_object_foreach(options, key, value) {
        const ldr_option *option = ldr_option_find(key);
        if (option ? option->effect == LDR_EFFECT_CONFINEMENT : ldr_equal(key, "serve"))
            return ldr_fail(error, LDR_ERROR_DENIED,
                            "a client cannot set %s; give it to `loader serve`", key);
        if (!option || option->effect == LDR_EFFECT_CALLER)
            return ldr_fail(error, LDR_ERROR_USAGE, "%s is not an option of a load", key);
    }
    const char *plugin = json_string_value(json_object_get(options, "plugin"));
    if (plugin && (strchr(plugin, '/') || ldr_ends_with(plugin, ".so")))
        return ldr_fail(error, LDR_ERROR_DENIED,
                        "a client cannot name a plugin file (%s); put it in the server's "
                        "--plugin-dir and give its name",
                        plugin);
    return LDR_OK;
}

static ldr_status expand_options(json_t *body, json_t *warnings, json_t **expanded,
                                 ldr_error *error) {
    LDR_TRY(check_config(json_object_get(body, "config"), error));
    json_t *given = json_deep_copy(body);
    if (!given || json_object_size(given) != json_object_size(body)) {
        json_decref(given);
        return ldr_out_of_memory(error);
    }
    json_object_del(given, json_object_get(given, "path") ? "path" : "name");
    json_object_del(given, "pinned");
    json_object_del(given, "gpus");
    ldr_options *options = NULL;
    ldr_status status = ldr_options_new(&options, error);
    ldr_options_on_warning(options, add_warning, warnings);
    if (status == LDR_OK)
        status = set_options(options, given, error);
    if (status == LDR_OK)
        status = stated_options(options, expanded, error);
    ldr_options_free(options);
    json_decref(given);
    return status;
}

static ldr_status add_defaults(const server_policy *policy, json_t *options, ldr_error *error) {
    const char *key;
    json_t *value;
    json_object_foreach(policy->defaults, key, value) {
        bool stated = json_object_get(options, key) ||
                      (ldr_equal(key, "reserve") && json_object_get(options, "context"));
        if (!stated && json_object_set_new(options, key, json_deep_copy(value)) != 0)
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

static ldr_status state_recipe(const recipe *self, const server_policy *policy, const char *budgets,
                               ldr_options *options, ldr_error *error) {
    LDR_TRY(set_options(options, policy->confinement, error));
    LDR_TRY(ldr_options_set(options, "shareable", "true", error));
    json_t *stated = json_deep_copy(self->options);
    ldr_status status = LDR_OK;
    if (json_object_size(stated) != json_object_size(self->options))
        status = ldr_out_of_memory(error);
    if (status == LDR_OK && budgets) {
        json_object_del(stated, "device");
        status = ldr_options_set(options, "max_memory", budgets, error);
    }
    if (status == LDR_OK)
        status = set_options(options, stated, error);
    json_decref(stated);
    return status;
}

ldr_status recipe_open(const recipe *self, const server_policy *policy, const char *budgets,
                       json_t *warnings, ldr_model **model, ldr_error *error) {
    ldr_options *options;
    LDR_TRY(ldr_options_new(&options, error));
    ldr_options_on_warning(options, add_warning, warnings);
    ldr_status status = state_recipe(self, policy, budgets, options, error);
    if (status == LDR_OK)
        status = ldr_open(json_string_value(self->path), options, model, error);
    ldr_options_free(options);
    return status;
}

/* Clients read the tokenizer there, and have current folders of their own. */
static json_t *absolute_folder(const char *folder) {
    char here[PATH_MAX];
    if (folder[0] == '/' || ldr_is_url(folder) || !getcwd(here, sizeof here))
        return json_string(folder);
    return json_sprintf("%s/%s", here, folder);
}

/* All that a request takes from opening its model. */
static ldr_status open_anew(const recipe *self, const server_policy *policy, json_t *warnings,
                            json_t **finding, ldr_error *error) {
    ldr_model *model;
    LDR_TRY(recipe_open(self, policy, NULL, warnings, &model, error));
    const ldr_info *info = ldr_model_info(model);
    const char *stamp = ldr_model_stamp(model);
    *finding =
        json_pack("{sb ss so so so}", "versioned", (int)ldr_info_int(info, "versioned", 0),
                  "identity", ldr_info_text(info, "identity", NULL), "folder",
                  absolute_folder(ldr_info_text(info, "folder", "")), "warnings",
                  json_deep_copy(warnings), "stamp", json_string_nocheck(stamp ? stamp : ""));
    ldr_model_free(model);
    return *finding ? LDR_OK : ldr_out_of_memory(error);
}

/* The whole request is the memo's key, since any of it may bear on the warnings. */
static ldr_status find(recipe *self, const server_policy *policy, memo *earlier, json_t *warnings,
                       json_t **finding, ldr_error *error) {
    json_t *request = json_pack("[OOO]", self->path, self->options, warnings);
    size_t flags = JSON_SORT_KEYS | JSON_COMPACT, length = json_dumpb(request, NULL, 0, flags);
    char *key = length ? calloc(length + 1, 1) : NULL;
    ldr_status status = key && json_dumpb(request, key, length, flags) == length
                            ? LDR_OK
                            : ldr_out_of_memory(error);
    json_decref(request);
    json_t *known = status == LDR_OK ? memo_get(earlier, key) : NULL;
    self->remembered = ldr_stamp_holds(json_string_value(json_object_get(known, "stamp")));
    if (self->remembered)
        *finding = json_incref(known);
    else if (status == LDR_OK &&
             (status = open_anew(self, policy, warnings, finding, error)) == LDR_OK)
        memo_put(earlier, key, *finding);
    json_decref(known);
    free(key);
    return status;
}

static ldr_status identify(recipe *self, const server_policy *policy, memo *earlier,
                           json_t *warnings, ldr_error *error) {
    json_t *finding = NULL, *warning;
    LDR_TRY(find(self, policy, earlier, warnings, &finding, error));
    self->versioned = json_is_true(json_object_get(finding, "versioned"));
    self->identity = json_incref(json_object_get(finding, "identity"));
    self->folder = json_incref(json_object_get(finding, "folder"));
    size_t position;
    json_array_foreach(json_object_get(finding, "warnings"), position, warning) {
        add_warning(warnings, json_string_value(warning));
    }
    json_decref(finding);
    self->key = json_pack("[O]", self->identity);
    for (size_t i = 0; i < ldr_option_count; i++) {
        const ldr_option *option = &ldr_option_table[i];
        if (option->effect != LDR_EFFECT_PLACEMENT && option->effect != LDR_EFFECT_CHECKING)
            continue;
        json_t *value = json_object_get(self->options, option->key);
        if (json_array_append(self->key, value ? value : json_null()) != 0)
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

/* True unless the request, or the client's own lack of one, rules out a GPU. */
static bool may_use_gpu(const json_t *options, const json_t *client_gpus) {
    const char *device = json_string_value(json_object_get(options, "device"));
    return (!device || !ldr_equal(device, "cpu")) &&
           (!client_gpus || json_array_size(client_gpus) > 0);
}

static ldr_status place_options(server_policy *policy, const json_t *client_gpus, json_t *warnings,
                                recipe *self, ldr_error *error) {
    bool wants_gpu = may_use_gpu(self->options, client_gpus);
    if (wants_gpu)
        LDR_TRY(policy_find_gpus(policy, warnings, error));
    LDR_TRY(choose_devices(policy, client_gpus, self->options, self->devices, error));
    /* Without a server this client would have had a GPU. */
    if (wants_gpu && client_gpus && !policy->restricted && !may_use_gpu(self->options, NULL))
        add_warning(warnings, "using host memory, because the server sees none of this process's "
                              "GPUs; check its driver, its access to them and its "
                              "CUDA_VISIBLE_DEVICES, or state --device cpu");
    return LDR_OK;
}

ldr_status recipe_read(server_policy *policy, memo *earlier, json_t *body, json_t *warnings,
                       recipe *result, ldr_error *error) {
    *result = (recipe){.path = json_incref(json_object_get(body, "path"))};
    LDR_TRY(expand_options(body, warnings, &result->options, error));
    LDR_TRY(check_options(result->options, error));
    LDR_TRY(add_defaults(policy, result->options, error));
    LDR_TRY(place_options(policy, json_object_get(body, "gpus"), warnings, result, error));
    result->allow_overflow = json_is_true(json_object_get(result->options, "allow_overflow"));
    result->states_budgets = json_object_get(result->options, "max_memory");
    return identify(result, policy, earlier, warnings, error);
}

/* ---- Attaching by name ---- */

static size_t length_without_end_slashes(const json_t *path) {
    size_t length = json_string_length(path);
    while (length > 1 && json_string_value(path)[length - 1] == '/')
        length--;
    return length;
}

static bool is_same_path(const json_t *a, const json_t *b) {
    size_t length = length_without_end_slashes(a);
    return length > 0 && length == length_without_end_slashes(b) &&
           memcmp(json_string_value(a), json_string_value(b), length) == 0;
}

/* By what the name was asked to hold, or else by what its load turned out to be. */
static bool holds(const char *key, const json_t *value, const recipe *held, const json_t *report) {
    const ldr_option *option = ldr_option_find(key);
    if (option->effect == LDR_EFFECT_PLACEMENT || option->effect == LDR_EFFECT_METHOD ||
        json_equal(value, json_object_get(held->options, key)) ||
        json_equal(value, json_object_get(report, key)))
        return true;
    if (option->kind == LDR_OPTION_PATH)
        return is_same_path(value, json_object_get(held->options, key));
    if (ldr_equal(key, "rank")) { /* a replica's rank holds what the first replica's does */
        const json_t *rank = json_object_get(report, "rank");
        json_int_t ranks = json_integer_value(json_object_get(report, "tp")) *
                           json_integer_value(json_object_get(report, "pp"));
        return ranks <= 1 || (json_is_integer(rank) &&
                              json_integer_value(value) % ranks == json_integer_value(rank));
    }
    const json_t *dtypes = json_object_get(report, "dtypes");
    if (ldr_equal(key, "dtype") && json_object_size(dtypes) == 1)
        for (const ldr_choice *choice = option->choices; choice->name; choice++)
            if (ldr_equal(choice->name, json_string_value(value)))
                return json_object_get(dtypes, ldr_dtype_of((ldr_dtype)choice->value)->name);
    return false;
}

static ldr_status check_held(const server_policy *policy, const json_t *body, recipe *wish,
                             const recipe *held, const json_t *report, ldr_error *error) {
    const char *name = json_string_value(json_object_get(body, "name")), *key;
    json_t *value;
    LDR_TRY(check_options(wish->options, error));
    json_object_foreach(wish->options, key, value) {
        if (!holds(key, value, held, report))
            return ldr_fail(error, LDR_ERROR_USAGE,
                            "%s was not loaded with the %s that is asked for; `loader serve list` "
                            "shows what it holds. Leave that setting out, or give the model's path",
                            name, key);
    }
    if (!json_object_get(wish->options, "device") && !json_object_get(wish->options, "max_memory"))
        return LDR_OK;
    LDR_TRY(
        choose_devices(policy, json_object_get(body, "gpus"), wish->options, wish->devices, error));
    size_t i;
    json_array_foreach(json_object_get(report, "devices"), i, value) {
        int slot = slot_of_report(value);
        if (json_integer_value(json_object_get(value, "tensors")) > 0 && !wish->devices[slot])
            return ldr_fail(error, LDR_ERROR_DEVICE,
                            "%s is on the server's %s, which is not among the devices that are "
                            "asked for",
                            name, ldr_device_text(DEVICE_OF(slot)).text);
    }
    return LDR_OK;
}

ldr_status recipe_check_held(const server_policy *policy, json_t *body, json_t *warnings,
                             const recipe *held, const json_t *report, ldr_error *error) {
    recipe wish = {0};
    ldr_status status = expand_options(body, warnings, &wish.options, error);
    if (status == LDR_OK)
        status = check_held(policy, body, &wish, held, report, error);
    recipe_free(&wish);
    return status;
}

recipe recipe_copy(const recipe *original) {
    json_incref(original->path);
    json_incref(original->folder);
    json_incref(original->options);
    json_incref(original->identity);
    json_incref(original->key);
    return *original;
}

void recipe_free(recipe *self) {
    json_decref(self->path);
    json_decref(self->folder);
    json_decref(self->options);
    json_decref(self->identity);
    json_decref(self->key);
    *self = (recipe){0};
}
