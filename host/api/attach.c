/* ldr_attach: weights that a server holds. */
#include "host/api/attach_request.h"
#include "host/api/report.h"
#include "host/api/share.h"
#include "host/attach/client.h"
#include "host/storage/path.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct attachment {
    ldr_arena arena;
    ldr_settings settings;
    ldr_attach_request request;
    ldr_wire_answer answer;
    ldr_progress progress;
    double started;
    json_t *warnings; /* the configuration's and the server's */
    bool lost_warning;
} attachment;

static void note_warning(void *context, const char *message) {
    attachment *self = context;
    self->lost_warning |= json_array_append_new(self->warnings, ldr_json_text(message)) != 0;
}

static void emit_warnings(attachment *self, const ldr_options *options) {
    ldr_warnings callers = ldr_options_warnings(options);
    for (size_t i = 0; i < json_array_size(self->warnings); i++)
        ldr_warn(&callers, "%s", json_string_value(json_array_get(self->warnings, i)));
}

static ldr_status ask_server(attachment *self, ldr_error *error) {
    ldr_status status = ldr_wire_ask(self->settings.server, self->request.body, &self->progress,
                                     &self->answer, error);
    for (size_t i = 0; i < json_array_size(self->answer.warnings); i++) {
        char warning[sizeof error->message];
        snprintf(warning, sizeof warning, "%s",
                 json_string_value(json_array_get(self->answer.warnings, i)));
        ldr_attach_request_restore_paths(&self->request, warning);
        note_warning(self, warning);
    }
    /* A refusal names the roots, which are the server's paths and not the client's. */
    if (status != LDR_OK && status != LDR_ERROR_DENIED && error)
        ldr_attach_request_restore_paths(&self->request, error->message);
    return status == LDR_OK && self->lost_warning ? ldr_out_of_memory(error) : status;
}

/* The load's report, with this call's own path, warnings and costs. */
static ldr_status make_report(const attachment *self, ldr_info **info, ldr_error *error) {
    json_t *report = json_object_get(self->answer.weights, "report"), *server = self->answer.server;
    json_t *bytes_read = json_object_get(report, "bytes_read");
    bool shared = json_is_true(json_object_get(server, "shared"));
    const char *path = self->request.path && !ldr_is_url(self->request.path)
                           ? self->request.path
                           : json_string_value(json_object_get(server, "path"));
    json_t *changes =
        json_pack("{sO* so sO sf sI s{so sO? sO? sb sO? sO?}}", "folder",
                  json_object_get(server, "folder"), "path", ldr_json_text(path), "warnings",
                  self->warnings, "seconds", ldr_seconds_now() - self->started, "bytes_read",
                  shared ? 0 : json_integer_value(bytes_read), "server", "socket",
                  ldr_json_text(self->settings.server), "name", json_object_get(server, "name"),
                  "load", json_object_get(server, "load"), "shared", shared, "seconds",
                  json_object_get(report, "seconds"), "bytes_read", bytes_read);
    if (json_object_update_new(report, changes) != 0)
        return ldr_out_of_memory(error);
    return ldr_info_new(json_incref(report), info, error);
}

static ldr_status attach(attachment *self, const char *path, const ldr_options *options,
                         ldr_weights *weights, ldr_error *error) {
    LDR_TRY(ldr_settings_resolve(options, &(ldr_warnings){note_warning, self}, &self->arena,
                                 &self->settings, error));
    if (!self->settings.server)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "attaching needs the server option: the socket of a `loader serve`");
    if (!(path && *path) == !self->settings.name)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "attaching needs a model's path or the name option, and not both");
    LDR_TRY(ldr_attach_request_make(path, options, &self->settings, &self->arena, &self->request,
                                    error));
    LDR_TRY(ask_server(self, error));
    ldr_wire_reader *reader = &self->answer.reader;
    LDR_TRY(ldr_weights_receive(self->answer.weights, reader->descriptors.items,
                                reader->descriptors.count, self->settings.dtype, weights, error));
    LDR_TRY(make_report(self, &weights->info, error));
    /* The load may have come through another folder, with the same weights and another tokenizer.
     */
    weights->source_folder = ldr_info_text(weights->info, "folder", weights->source_folder);
    if (self->progress.total == 0)
        self->progress.total = (uint64_t)ldr_info_int(weights->info, "bytes", 0);
    self->progress.done = self->progress.total;
    LDR_TRY(ldr_progress_add(&self->progress, 0, error));
    weights->lease = reader->connection;
    reader->connection = 0;
    return LDR_OK;
}

ldr_status ldr_attach(const char *path, const ldr_options *options, ldr_progress_fn progress,
                      void *context, ldr_weights **weights, ldr_error *error) {
    if (weights)
        *weights = NULL;
    if (!weights)
        return ldr_fail(error, LDR_ERROR_USAGE, "ldr_attach needs a place for its result");
    attachment self = {.progress = {progress, context, 0, 0},
                       .started = ldr_seconds_now(),
                       .warnings = json_array()};
    ldr_weights *attached = calloc(1, sizeof *attached);
    ldr_status status = attached && self.warnings ? attach(&self, path, options, attached, error)
                                                  : ldr_out_of_memory(error);
    emit_warnings(&self, options);
    if (status == LDR_OK)
        *weights = attached;
    else
        ldr_weights_free(attached);
    ldr_wire_answer_free(&self.answer);
    json_decref(self.request.body);
    json_decref(self.warnings);
    ldr_arena_free(&self.arena);
    return status;
}
