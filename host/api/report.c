#include "host/api/report.h"

#include "host/json/hjson.h"
#include "host/model/description.h"
#include "host/plan/content.h"
#include "host/storage/network.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <uv.h>
#include <xxhash.h>

double ldr_seconds_now(void) {
    return (double)uv_hrtime() * 1e-9;
}

static void log_warning(void *context, const char *message) {
    ldr_report *report = context;
    report->out_of_memory |= json_array_append_new(json_object_get(report->root, "warnings"),
                                                   ldr_json_text(message)) != 0;
    if (report->caller.emit)
        report->caller.emit(report->caller.context, message);
}

void ldr_report_start(ldr_report *report, const ldr_info *base, ldr_warnings caller) {
    *report = (ldr_report){json_object(), false, {log_warning, report}, caller, ldr_seconds_now()};
    json_t *warnings = json_array();
    if (base)
        report->out_of_memory =
            json_object_update(report->root, base->root) != 0 ||
            json_array_extend(warnings, json_object_get(base->root, "warnings")) != 0;
    ldr_report_set(report, "warnings", warnings);
}

void ldr_report_set(ldr_report *report, const char *key, json_t *value) {
    report->out_of_memory |= json_object_set_new(report->root, key, value) != 0;
}

/* Changes with the files, the plugin, and each setting that decides the tensors' contents. */
static json_t *identity_of(const ldr_model *model) {
    const ldr_outputs *outputs = &model->bound.outputs;
    ldr_settings settings = model->settings;
    if (settings.dtype == LDR_DTYPE_NONE)
        settings.dtype = ldr_model_sole_dtype(model);
    json_t *content = ldr_content_of(outputs, &settings);
    char *text = json_dumps(content, JSON_SORT_KEYS | JSON_COMPACT);
    json_decref(content);
    if (!text)
        return NULL;
    uint64_t hash = XXH3_64bits_withSeed(text, strlen(text), (uint64_t)outputs->rank);
    free(text);
    for (size_t i = 0; i < model->files.sources.count; i++)
        hash = XXH3_64bits_withSeed(&model->files.sources.items[i]->identity,
                                    sizeof(ldr_file_identity), hash);
    if (model->binding.plugin)
        hash =
            XXH3_64bits_withSeed(&model->binding.plugin->identity, sizeof(ldr_file_identity), hash);
    return json_sprintf("%016" PRIx64, hash);
}

/* False if a file could change and leave the identity as it is. Copies in memory cost no request.
 */
static bool has_versions(const ldr_files *files) {
    for (size_t i = 0; i < files->sources.count; i++)
        if (files->sources.items[i]->request_cost > 0 &&
            ldr_is_url(files->sources.items[i]->path) && !files->sources.items[i]->version)
            return false;
    return true;
}

static json_t *config_text(const json_t *config) {
    if (!config)
        return json_null();
    char *text = ldr_json_write(config, 0);
    json_t *string = text ? json_string(text) : NULL;
    free(text);
    return string;
}

static void add_tensor_counts(ldr_report *report, const ldr_outputs *outputs) {
    json_int_t counts[LDR_DTYPE_COUNT] = {0}, total = 0;
    for (size_t i = 0; i < outputs->count; i++)
        counts[outputs->items[i].dtype] += outputs->items[i].alias_of == LDR_NO_ALIAS;
    json_t *dtypes = json_object();
    for (ldr_dtype dtype = 0; dtype < LDR_DTYPE_COUNT; dtype++) {
        total += counts[dtype];
        if (counts[dtype] > 0)
            report->out_of_memory |= json_object_set_new(dtypes, ldr_dtype_of(dtype)->name,
                                                         json_integer(counts[dtype])) != 0;
    }
    ldr_report_set(report, "tensors", json_integer(total));
    ldr_report_set(report, "dtypes", dtypes);
}

/* A layout that reorders q's rows, or adds 1 to the norms, changes how an engine must run them. */
static json_t *description_as_held(const ldr_bound_outputs *bound) {
    json_t *description = ldr_description(&bound->binding->schema, bound->binding->tied);
    uint32_t flags = 0;
    for (size_t i = 0; i < bound->outputs.count; i++) {
        const ldr_layout_tensor *tensor = bound->made_of[i].tensor;
        for (size_t j = 0; tensor && j < tensor->count; j++)
            flags |= tensor->members[j].flags;
    }
    const char *pairing = flags & LDR_NAMING_PAIRED ? "adjacent" : "halves";
    double offset = json_number_value(json_object_get(description, "norm_offset"));
    if ((flags & (LDR_NAMING_PAIRED | LDR_NAMING_UNPAIRED) &&
         json_object_set_new(description, "rotary_pairing", json_string(pairing)) != 0) ||
        (flags & LDR_NAMING_PLUS_ONE &&
         json_object_set_new(description, "norm_offset", json_integer((json_int_t)offset - 1)) !=
             0)) {
        json_decref(description);
        return NULL;
    }
    return description;
}

void ldr_report_add_model(ldr_report *report, const ldr_model *model) {
    const ldr_outputs *outputs = &model->bound.outputs;
    const ldr_binding *binding = &model->binding;
    ldr_report_set(report, "path", ldr_json_text(model->checkpoint.path));
    ldr_report_set(report, "folder", ldr_json_text(model->checkpoint.folder));
    ldr_report_set(report, "format", ldr_json_text(model->checkpoint.format));
    ldr_report_set(report, "plugin", ldr_json_text(binding->plugin ? binding->plugin->name : NULL));
    ldr_report_set(report, "variant",
                   ldr_json_text(binding->plugin ? binding->tables.family->name : NULL));
    ldr_report_set(report, "layout", json_string(ldr_layout_name(outputs->layout)));
    ldr_report_set(report, "tp", json_integer(outputs->tp));
    ldr_report_set(report, "pp", json_integer(outputs->pp));
    ldr_report_set(report, "ep", json_integer(outputs->ep));
    ldr_report_set(report, "rank", outputs->rank < 0 ? json_null() : json_integer(outputs->rank));
    add_tensor_counts(report, outputs);
    ldr_report_set(report, "bytes", json_integer((json_int_t)model->bound.bytes));
    ldr_report_set(report, "model",
                   binding->plugin ? description_as_held(&model->bound) : json_null());
    ldr_report_set(report, "config", config_text(outputs->config));
    if (model->checkpoint.generation_config)
        ldr_report_set(report, "generation_config",
                       config_text(model->checkpoint.generation_config));
    ldr_report_set(report, "identity", identity_of(model));
    ldr_report_set(report, "versioned", json_boolean(has_versions(&model->files)));
}

void ldr_report_add_run(ldr_report *report, const ldr_fill *fill, ldr_phase_times times) {
    ldr_pipeline_add_time(fill->pipeline, LDR_PHASE_OPEN, times.open);
    ldr_pipeline_add_time(fill->pipeline, LDR_PHASE_PLAN, times.plan);
    ldr_pipeline_add_time(fill->pipeline, LDR_PHASE_ALLOCATE, times.allocate);
    json_t *profile = ldr_pipeline_profile(fill->pipeline);
    ldr_traffic traffic;
    if (fill->bound && ldr_files_traffic(fill->bound->binding->checkpoint->files, &traffic))
        report->out_of_memory |=
            json_object_set_new(profile, "network",
                                json_pack("{s:I,s:I,s:I}", "requests", (json_int_t)traffic.requests,
                                          "retries", (json_int_t)traffic.retries, "bytes",
                                          (json_int_t)traffic.bytes)) != 0;
    ldr_report_set(report, "bytes_read",
                   json_integer((json_int_t)ldr_pipeline_bytes_read(fill->pipeline)));
    ldr_report_set(report, "bytes_checked",
                   json_integer((json_int_t)ldr_pipeline_checked(fill->pipeline).bytes));
    ldr_report_set(report, "seconds",
                   json_real(times.open + times.plan + ldr_seconds_now() - report->started));
    ldr_report_set(report, "overflowed", json_integer((json_int_t)fill->overflow_count));
    ldr_report_set(report, "profile", profile);
}

ldr_status ldr_report_finish(ldr_report *report, ldr_status status, ldr_info **info,
                             ldr_error *error) {
    if (info)
        *info = NULL;
    if (status == LDR_OK && info && !report->out_of_memory)
        return ldr_info_new(report->root, info, error);
    json_decref(report->root);
    return status == LDR_OK && info ? ldr_out_of_memory(error) : status;
}
