/* From statements to settings: the rules between options, and the launcher's rank. */
#include "host/options/option.h"

#include "host/base/text.h"

#include <inttypes.h>

static ldr_status exclude(const ldr_options *options, const char *first, const char *second,
                          const char *why, ldr_error *error) {
    const char *one = ldr_options_origin(options, first);
    const char *other = ldr_options_origin(options, second);
    if (one && other)
        return ldr_fail(error, LDR_ERROR_USAGE, "%s conflicts with %s: %s", one, other, why);
    return LDR_OK;
}

static bool lists_gpu(const ldr_settings *settings, int device) {
    for (size_t i = 0; i < settings->gpu_count; i++)
        if (settings->gpus[i] == device)
            return true;
    return false;
}

/* Why the budgets contradict the devices, or NULL. */
static const char *budget_fault(const ldr_settings *settings) {
    size_t gpu_budgets = 0;
    for (size_t i = 0; i < settings->max_memory_count; i++) {
        int device = settings->max_memory[i].device;
        if (device == LDR_HOST)
            continue;
        gpu_budgets++;
        if (settings->device == LDR_DEVICE_CPU)
            return "the device is cpu, but a GPU has a budget";
        if (settings->gpu_count > 0 && !lists_gpu(settings, device))
            return "a GPU that is not among the devices has a budget";
    }
    if (settings->device == LDR_DEVICE_CUDA && gpu_budgets == 0)
        return "the device is cuda, but no GPU has a budget";
    return gpu_budgets < settings->gpu_count ? "one of the devices has no budget" : NULL;
}

static ldr_status check_placement(const ldr_options *options, const ldr_settings *settings,
                                  ldr_error *error) {
    const char *fault = budget_fault(settings);
    if (fault)
        LDR_TRY(exclude(options, "device", "max_memory", fault, error));
    LDR_TRY(exclude(options, "reserve", "context",
                    "both set the room for the key/value cache, so give only one", error));
    if (settings->batch > 1 && settings->context == 0)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "%s sizes the key/value cache, so it needs --context TOKENS too",
                        ldr_options_origin(options, "batch"));
    return LDR_OK;
}

static ldr_status check_ranks(const ldr_options *options, const ldr_settings *settings,
                              ldr_error *error) {
    int64_t ranks = (int64_t)settings->tp * settings->pp * settings->dp;
    if (ranks > LDR_MAX_RANKS)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "tp %d, pp %d and dp %d make %" PRId64 " ranks, but the most is %d",
                        settings->tp, settings->pp, settings->dp, ranks, LDR_MAX_RANKS);
    if (ldr_options_origin(options, "dp") && settings->rank >= ranks)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "%s is %d, but tp %d, pp %d and dp %d make ranks 0 to %" PRId64,
                        ldr_options_origin(options, "rank"), settings->rank, settings->tp,
                        settings->pp, settings->dp, ranks - 1);
    if (settings->tp % settings->ep != 0)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "%s is %d, which does not divide tp %d. Experts are dealt among the "
                        "tensor-parallel ranks, so give --tp a multiple of it",
                        ldr_options_origin(options, "ep"), settings->ep, settings->tp);
    const char *why = "ZeRO-3 shards whole tensors, so count either it or the parallel ranks";
    if (settings->tp > 1)
        LDR_TRY(exclude(options, "zero3", "tp", why, error));
    return settings->pp > 1 ? exclude(options, "zero3", "pp", why, error) : LDR_OK;
}

static ldr_status follow_launcher(const ldr_options *options, ldr_settings *settings,
                                  ldr_error *error) {
    ldr_launch launch;
    int group = settings->tp * settings->pp;
    if (group == 1)
        return LDR_OK;
    if (settings->rank >= 0) {
        if (ldr_launch_read(&launch, NULL) == LDR_OK)
            settings->local_rank = launch.local_rank;
        return LDR_OK;
    }
    LDR_TRY(ldr_launch_read(&launch, error));
    if (launch.size == 1)
        return LDR_OK;
    bool replicas_stated = ldr_options_origin(options, "dp");
    if (launch.size % group != 0 || (replicas_stated && launch.size != group * settings->dp)) {
        ldr_error_set(error, LDR_ERROR_USAGE,
                      "rank %d: the launcher started %d processes (%s), but tp %d and pp %d need ",
                      launch.rank, launch.size, launch.size_variable, settings->tp, settings->pp);
        if (replicas_stated)
            ldr_error_append(error, "%d at dp %d", group * settings->dp, settings->dp);
        else
            ldr_error_append(error, "%d, or a multiple of that for replicas", group);
        return LDR_ERROR_USAGE;
    }
    settings->rank = launch.rank;
    settings->local_rank = launch.local_rank;
    settings->dp = launch.size / group;
    return LDR_OK;
}

ldr_status ldr_settings_resolve(const ldr_options *options, const ldr_warnings *warnings,
                                ldr_arena *arena, ldr_settings *settings, ldr_error *error) {
    *settings = ldr_default_settings;
    if (!options)
        return LDR_OK;
    settings->warnings = options->warnings;
    for (size_t i = 0; i < options->statements.count; i++) {
        const ldr_statement *statement = &options->statements.items[i];
        LDR_TRY(ldr_option_parse(statement->option, statement->value, arena, settings, error));
    }
    LDR_TRY(check_placement(options, settings, error));
    if (settings->name && !settings->server)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "%s names a model that a server holds, so it needs --server SOCKET too",
                        ldr_options_origin(options, "name"));
    LDR_TRY(check_ranks(options, settings, error));
    LDR_TRY(follow_launcher(options, settings, error));
    if (settings->local_gpu)
        LDR_TRY(ldr_launch_require_local_rank(&settings->local_rank, error));
    for (size_t i = 0; i < options->notes.count; i++)
        ldr_warn(warnings, "%s", options->notes.items[i]);
    return LDR_OK;
}
