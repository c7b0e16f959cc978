#include "host/server/policy.h"

#include "host/base/text.h"
#include "host/options/table.h"
#include "host/server/state.h"
#include "host/storage/path.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

int slot_of_report(const json_t *device) {
    const json_t *id = json_object_get(device, "id");
    json_int_t ordinal = json_is_integer(id) ? json_integer_value(id) : LDR_HOST;
    return ordinal < SERVER_MAX_GPUS ? SLOT_OF((int)ordinal) : -1;
}

void add_warning(void *warnings, const char *message) {
    for (size_t i = 0; i < json_array_size(warnings); i++)
        if (ldr_equal(json_string_value(json_array_get(warnings, i)), message))
            return;
    json_array_append_new(warnings, json_string(message));
}

ldr_status take_report(ldr_info *report, json_t **tree, ldr_error *error) {
    *tree = json_loads(ldr_info_json(report), JSON_ALLOW_NUL, NULL);
    ldr_info_free(report);
    return *tree ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status set_option(ldr_options *options, const char *key, const json_t *value,
                             ldr_error *error) {
    if (json_is_null(value))
        return LDR_OK;
    if (json_is_string(value))
        return ldr_options_set(options, key, json_string_value(value), error);
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_COMPACT);
    ldr_status status =
        text ? ldr_options_set(options, key, text, error) : ldr_out_of_memory(error);
    free(text);
    return status;
}

ldr_status set_options(ldr_options *options, json_t *stated, ldr_error *error) {
    const char *key;
    json_t *value;
    json_object_foreach(stated, key, value) {
        if (!json_is_array(value))
            LDR_TRY(set_option(options, key, value, error));
        for (size_t i = 0; i < json_array_size(value); i++)
            LDR_TRY(set_option(options, key, json_array_get(value, i), error));
    }
    return LDR_OK;
}

ldr_status stated_options(const ldr_options *options, json_t **stated, ldr_error *error) {
    ldr_info *report;
    json_t *all, *source;
    const char *key;
    LDR_TRY(ldr_options_report(options, &report, error));
    LDR_TRY(take_report(report, &all, error));
    *stated = json_object();
    bool fits = *stated;
    json_object_foreach(json_object_get(all, "sources"), key, source) {
        json_t *value = json_object_get(all, key);
        if (!json_is_false(value) && !ldr_equal(json_string_value(source), "default"))
            fits = fits && json_object_set(*stated, key, value) == 0;
    }
    json_decref(all);
    return fits ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status sort_options(json_t *stated, server_policy *policy, ldr_error *error) {
    const char *key;
    json_t *value;
    json_object_foreach(stated, key, value) {
        json_t *home = NULL;
        const ldr_option *option = ldr_option_find(key);
        if (option && option->effect == LDR_EFFECT_CONFINEMENT)
            home = policy->confinement;
        else if (option && option->server_default)
            home = policy->defaults;
        else if (ldr_equal(key, "device") || ldr_equal(key, "max_memory"))
            policy->restricted = true;
        else if (!ldr_equal(key, "serve") && !ldr_equal(key, "server"))
            return ldr_fail(error, LDR_ERROR_USAGE,
                            "%s is a setting of a model, not of the server; give it in a request, "
                            "or under loader.serve.preload",
                            key);
        if (home && json_object_set(home, key, value) != 0)
            return ldr_out_of_memory(error);
    }
    policy->has_budgets = json_object_get(stated, "max_memory");
    return LDR_OK;
}

static ldr_status check_roots(const json_t *roots, ldr_error *error) {
    if (json_array_size(roots) == 0)
        return ldr_fail(
            error, LDR_ERROR_USAGE,
            "serve needs --root DIR or --root URL: only models under a root can be loaded");
    for (size_t i = 0; i < json_array_size(roots); i++) {
        const char *root = json_string_value(json_array_get(roots, i));
        if (ldr_is_url(root))
            continue;
        struct stat found;
        int cause = stat(root, &found) != 0 ? errno : S_ISDIR(found.st_mode) ? 0 : ENOTDIR;
        if (cause)
            return ldr_fail(error, LDR_ERROR_USAGE, "--root %s: %s", root, ldr_errno_text(cause));
    }
    return LDR_OK;
}

static ldr_status read_devices(const ldr_options *options, server_policy *policy,
                               ldr_error *error) {
    ldr_info *report;
    json_t *tree, *device;
    size_t i;
    LDR_TRY(ldr_devices(options, &report, error));
    LDR_TRY(take_report(report, &tree, error));
    json_array_foreach(json_object_get(tree, "devices"), i, device) {
        int slot = slot_of_report(device);
        const char *uuid = json_string_value(json_object_get(device, "uuid"));
        if (slot < 0 || policy->allowed[slot])
            continue;
        policy->budgets.bytes[slot] = json_integer_value(json_object_get(device, "budget")) +
                                      json_integer_value(json_object_get(device, "reserve"));
        snprintf(policy->uuids[slot], sizeof policy->uuids[slot], "%s", uuid ? uuid : "");
        policy->allowed[slot] = true;
        server_log("using %s", ldr_device_text(DEVICE_OF(slot)).text);
    }
    json_decref(tree);
    return LDR_OK;
}

static bool has_gpu(const server_policy *policy) {
    for (int slot = SLOT_OF(0); slot < SERVER_SLOTS; slot++)
        if (policy->allowed[slot])
            return true;
    return false;
}

ldr_status policy_find_gpus(server_policy *policy, json_t *warnings, ldr_error *error) {
    if (policy->restricted)
        return LDR_OK;
    ldr_options *options;
    LDR_TRY(ldr_options_new(&options, error));
    ldr_options_on_warning(options, add_warning, warnings);
    /* Held throughout, so that no request sees only some of the GPUs. */
    pthread_mutex_lock(&policy->finding);
    ldr_status status = has_gpu(policy) ? LDR_OK : read_devices(options, policy, error);
    pthread_mutex_unlock(&policy->finding);
    ldr_options_free(options);
    return status;
}

ldr_status policy_read(const ldr_options *options, server_policy *policy, ldr_error *error) {
    *policy = (server_policy){.confinement = json_object(),
                              .defaults = json_object(),
                              .finding = PTHREAD_MUTEX_INITIALIZER};
    if (!policy->confinement || !policy->defaults)
        return ldr_out_of_memory(error);
    json_t *stated = NULL;
    ldr_status status = stated_options(options, &stated, error);
    if (status == LDR_OK)
        status = sort_options(stated, policy, error);
    json_decref(stated);
    LDR_TRY(status);
    LDR_TRY(check_roots(json_object_get(policy->confinement, "root"), error));
    return read_devices(options, policy, error);
}

void policy_free(server_policy *policy) {
    json_decref(policy->confinement);
    json_decref(policy->defaults);
}
