#include "host/api/attach_request.h"

#include "host/api/model.h"
#include "host/base/text.h"
#include "host/checkpoint/hub.h"
#include "host/options/table.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <unistd.h>

static ldr_status set_member(json_t *body, const char *key, json_t *value, ldr_error *error) {
    return json_object_set_new(body, key, value) == 0 ? LDR_OK : ldr_out_of_memory(error);
}

static bool is_utf8(const char *text) {
    for (size_t left = strlen(text), length; left > 0; text += length, left -= length)
        if (!(length = ldr_utf8_length(text, left)))
            return false;
    return true;
}

static ldr_status set_path(ldr_attach_request *request, const char *key, const char *path,
                           ldr_arena *arena, ldr_error *error) {
    if (path[0] != '/' && !ldr_is_url(path)) {
        char folder[PATH_MAX];
        if (!getcwd(folder, sizeof folder))
            return ldr_fail(error, LDR_ERROR_IO, "%s: cannot find the current folder: %s", path,
                            ldr_errno_text(errno));
        request->prefix = ldr_arena_format(arena, "%s/", ldr_equal(folder, "/") ? "/." : folder);
        path = request->prefix ? ldr_arena_format(arena, "%s%s", request->prefix, path) : NULL;
        if (!path)
            return ldr_out_of_memory(error);
    }
    if (!is_utf8(path))
        return ldr_fail(error, LDR_ERROR_USAGE, "%s: a server takes only paths in UTF-8", path);
    return set_member(request->body, key, json_string(path), error);
}

static ldr_status locate(const char *path, ldr_arena *arena, const char **found, ldr_error *error) {
    /* Only the server fetches, under its own roots and credentials. */
    *found = path;
    if (ldr_is_url(path))
        return LDR_OK;
    ldr_files files = {0};
    ldr_checkpoint checkpoint = {.files = &files};
    ldr_status status = ldr_locate(&checkpoint, path, error);
    if (status == LDR_OK && !(*found = ldr_arena_string(arena, checkpoint.path)))
        status = ldr_out_of_memory(error);
    ldr_checkpoint_close(&checkpoint);
    ldr_files_close(&files);
    return status;
}

/* A single rank, or a load with `device=local`, keeps only its own GPU of those that the options
 * name. */
static ldr_status narrow_to(int device, const ldr_settings *settings, json_t *body,
                            ldr_error *error) {
    if (settings->gpu_count > 0 || settings->local_gpu)
        LDR_TRY(set_member(body, "device", json_sprintf("cuda:%d", device), error));
    for (size_t i = 0; i < settings->max_memory_count; i++)
        if (settings->max_memory[i].device == device)
            return set_member(body, "max_memory",
                              json_sprintf("%d=%" PRIu64, device, settings->max_memory[i].bytes),
                              error);
    return LDR_OK;
}

/* "gpus" has the UUIDs of those that this load may use, by this process's ordinals. */
static ldr_status set_gpus(json_t *body, const ldr_settings *settings, ldr_arena *arena,
                           ldr_error *error) {
    ldr_settings choice = *settings;
    bool one_rank = settings->rank >= 0 && settings->tp * settings->pp > 1;
    bool one_gpu = one_rank || settings->local_gpu;
    if (!one_gpu)
        choice.tp = choice.pp = 1; /* the server picks its ranks' GPUs among all */
    ldr_budget *budgets;
    size_t count;
    LDR_TRY(ldr_choose_devices(&choice, &settings->warnings, arena, &budgets, &count, error));
    LDR_TRY(set_member(body, "gpus", json_array(), error));
    json_t *gpus = json_object_get(body, "gpus");
    for (size_t i = 0; i < count && budgets[i].device != LDR_HOST; i++) {
        ldr_gpu_uuid uuid;
        LDR_TRY(ldr_gpu_uuid_of(budgets[i].device, &uuid, error));
        size_t ordinal = (size_t)budgets[i].device;
        while (json_array_size(gpus) <= ordinal)
            if (json_array_append_new(gpus, json_null()) != 0)
                return ldr_out_of_memory(error);
        if (json_array_set_new(gpus, ordinal, json_string(uuid.text)) != 0)
            return ldr_out_of_memory(error);
    }
    return one_gpu && budgets[0].device != LDR_HOST
               ? narrow_to(budgets[0].device, settings, body, error)
               : LDR_OK;
}

static ldr_status set_rank(json_t *body, const ldr_settings *settings, ldr_error *error) {
    if (settings->rank < 0)
        return LDR_OK;
    LDR_TRY(set_member(body, "rank", json_integer(settings->rank), error));
    return settings->dp > 1 ? set_member(body, "dp", json_integer(settings->dp), error) : LDR_OK;
}

ldr_status ldr_attach_request_make(const char *path, const ldr_options *options,
                                   const ldr_settings *settings, ldr_arena *arena,
                                   ldr_attach_request *request, ldr_error *error) {
    *request = (ldr_attach_request){.body = ldr_options_stated(options)};
    if (!request->body)
        return ldr_out_of_memory(error);
    /* All but the caller's own are sent, so that a server refuses what it cannot do. */
    for (size_t i = 0; i < ldr_option_count; i++) {
        const ldr_option *option = &ldr_option_table[i];
        const char *file = ldr_option_path(option, settings);
        if (option->effect == LDR_EFFECT_CALLER)
            json_object_del(request->body, option->key);
        else if (file)
            LDR_TRY(set_path(request, option->key, file, arena, error));
    }
    if (settings->name) {
        LDR_TRY(set_member(request->body, "name", ldr_json_text(settings->name), error));
    } else {
        LDR_TRY(locate(path, arena, &request->path, error));
        LDR_TRY(set_path(request, "path", request->path, arena, error));
    }
    LDR_TRY(set_rank(request->body, settings, error));
    return set_gpus(request->body, settings, arena, error);
}

void ldr_attach_request_restore_paths(const ldr_attach_request *request, char *message) {
    size_t length = request->prefix ? strlen(request->prefix) : 0;
    for (char *at = message; length && (at = strstr(at, request->prefix));) {
        bool starts_path = at == message || strchr(" \n\"'(", at[-1]);
        if (starts_path)
            memmove(at, at + length, strlen(at + length) + 1);
        at += !starts_path;
    }
}
