/* snapshot MODEL [KEY=VALUE]...
 *
 * Prints, as JSON, what the model loads as, over layouts, tp and pp. A load that fails is left out.
 * Failures and each tensor's hash go to stderr: diff that between two releases to find a tensor. */
#include "digest.h"

#include <loader/loader.h>

#include <inttypes.h>
#include <jansson.h>

static const char *const loads[] = {
    "",
    "layout=raw",
    "layout=fused",
    "layout=fused tp=2",
    "layout=fused tp=4",
    "layout=fused pp=3",
    "layout=fused tp=2 pp=2",
    "layout=fused tp=4 pp=2 rank=7",
    "layout=fused tp=2 dtype=fp16",
    "layout=hf",
    "layout=hf tp=2",
    "layout=hf tp=4 pp=2",
    "layout=hf pp=2 dtype=fp32",
};

static char **arguments;
static ldr_error error;

/* `settings` is "KEY=VALUE KEY=VALUE". */
static ldr_status set_all(ldr_options *options, const char *settings) {
    char key[64], value[4096];
    ldr_status status = LDR_OK;
    for (int used; !status && sscanf(settings, " %63[^=]=%4095s%n", key, value, &used) == 2;
         settings += used)
        status = ldr_options_set(options, key, value, &error);
    return status;
}

static ldr_model *open_model(const char *settings, const char *more) {
    ldr_options *options = NULL;
    ldr_model *model = NULL;
    bool failed =
        ldr_options_new(&options, &error) || set_all(options, settings) || set_all(options, more);
    for (char **argument = arguments + 1; !failed && *argument; argument++)
        failed = set_all(options, *argument);
    if (!failed)
        ldr_open(arguments[0], options, &model, &error);
    ldr_options_free(options);
    return model;
}

/* NULL after a failure, which it reports. */
static json_t *digest_of_load(const char *settings) {
    ldr_model *model = open_model(settings, "device=cpu");
    ldr_plan *plan = NULL;
    ldr_weights *weights = NULL;
    json_t *digest = NULL;
    if (!model || ldr_plan_new(model, &plan, &error) ||
        ldr_load(plan, NULL, NULL, &weights, &error)) {
        fprintf(stderr, "failed: %s: %s\n", settings, error.message);
    } else {
        const ldr_tensors *tensors = ldr_weights_tensors(weights);
        uint64_t sum = 0;
        for (size_t i = 0; i < ldr_tensors_count(tensors); i++) {
            const ldr_tensor *at = ldr_tensors_at(tensors, i);
            uint64_t hash =
                hash_tensor(at->rank, at->name, at->dtype, at->shape, (size_t)at->ndim,
                            at->alias_of ? at->alias_of->name : "", at->data, at->bytes);
            fprintf(stderr, "%s: rank %d %s %016" PRIx64 "\n", settings, at->rank, at->name, hash);
            sum += hash;
        }
        digest = json_sprintf("%016" PRIx64, sum);
    }
    ldr_weights_free(weights);
    ldr_plan_free(plan);
    ldr_model_free(model);
    return digest;
}

/* Those of the report's keys that `keys` lists, with spaces around each. */
static json_t *pick(const ldr_info *info, const char *keys) {
    json_t *report = json_loads(ldr_info_json(info), 0, NULL), *picked = json_object(), *value;
    const char *key;
    json_object_foreach(report, key, value) {
        char word[128];
        snprintf(word, sizeof word, " %s ", key);
        if (strstr(keys, word))
            json_object_set(picked, key, value);
    }
    json_decref(report);
    return picked;
}

static json_t *plan_of(const char *settings) {
    ldr_model *model = open_model(settings, "max_memory=0=1GiB,1=1GiB");
    ldr_plan *plan = NULL;
    json_t *picked = NULL;
    if (!model || ldr_plan_new(model, &plan, &error))
        fprintf(stderr, "failed: plan: %s\n", error.message);
    else
        picked =
            pick(ldr_plan_info(plan), " format plugin variant layout tp pp rank tensors dtypes "
                                      "bytes model device_map ");
    ldr_plan_free(plan);
    ldr_model_free(model);
    return picked;
}

static json_t *summary_of(const char *settings, const char *keys) {
    ldr_model *model = open_model(settings, "");
    ldr_info *summary = NULL;
    json_t *picked = NULL;
    if (!model || ldr_summary(model, &summary, &error))
        fprintf(stderr, "failed: summary: %s\n", error.message);
    else
        picked = pick(summary, keys);
    ldr_info_free(summary);
    ldr_model_free(model);
    return picked;
}

/* Each row's type and counts, by its name. */
static json_t *modules_of(void) {
    json_t *summary = summary_of("depth=-1 tp=2", " rows "), *modules = json_object(), *row;
    size_t i;
    json_array_foreach(json_object_get(summary, "rows"), i, row) {
        json_object_set_new(modules, json_string_value(json_object_get(row, "name")),
                            json_pack("[OOO]", json_object_get(row, "type"),
                                      json_object_get(row, "params"),
                                      json_object_get(row, "params_per_device")));
    }
    json_decref(summary);
    return modules;
}

int main(int argc, char **argv) {
    if (argc < 2)
        return 2;
    arguments = argv + 1;
    json_t *digests = json_object();
    for (size_t i = 0; i < sizeof loads / sizeof *loads; i++)
        json_object_set_new(digests, loads[i], digest_of_load(loads[i]));
    const char *totals = " total_params trainable_params params_per_device bytes ";
    json_t *snapshot = json_pack("{so so* so* so* so}", "loads", digests, "plan", plan_of(""),
                                 "summary", summary_of("", totals), "split_summary",
                                 summary_of("tp=2 pp=2", totals), "modules", modules_of());
    int failed = json_dumpf(snapshot, stdout, JSON_COMPACT | JSON_REAL_PRECISION(15));
    json_decref(snapshot);
    return failed != 0;
}
