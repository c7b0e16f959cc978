#include "host/check/verify.h"
#include "host/json/info.h"

typedef struct collected_warnings {
    ldr_warnings forward;
    json_t *list;
    bool lost;
} collected_warnings;

static void collect(void *context, const char *message) {
    collected_warnings *collected = context;
    collected->lost |= json_array_append_new(collected->list, ldr_json_text(message)) != 0;
    if (collected->forward.emit)
        collected->forward.emit(collected->forward.context, message);
}

ldr_status ldr_verify(const char *path, const ldr_options *options, ldr_progress_fn progress,
                      void *context, ldr_info **report, ldr_error *error) {
    if (report)
        *report = NULL;
    if (!path || !report)
        return ldr_fail(error, LDR_ERROR_USAGE, "ldr_verify needs a path and a place for a report");
    collected_warnings collected = {.forward = ldr_options_warnings(options), .list = json_array()};
    ldr_warnings warnings = {collect, &collected};
    ldr_progress tracked = {.report = progress, .context = context};
    ldr_arena arena = {0};
    ldr_settings settings = {0};
    ldr_files files = {0};
    ldr_checkpoint checkpoint = {0};
    json_t *root = NULL;

    ldr_status status = ldr_settings_resolve(options, &warnings, &arena, &settings, error);
    files.roots = settings.roots;
    files.root_count = settings.root_count;
    files.cache = settings.cache;
    if (status == LDR_OK)
        status = ldr_checkpoint_open(&files, path, &warnings, &checkpoint, error);
    if (status == LDR_OK)
        status = ldr_verify_checkpoint(&checkpoint, &settings, &warnings, &tracked, &root, error);
    if (status == LDR_OK &&
        (collected.lost || json_object_set(root, "warnings", collected.list) != 0))
        status = ldr_out_of_memory(error);
    if (status == LDR_OK)
        status = ldr_info_new(json_incref(root), report, error);

    json_decref(root);
    json_decref(collected.list);
    ldr_checkpoint_close(&checkpoint);
    ldr_files_close(&files);
    ldr_arena_free(&arena);
    return status;
}
