/* From settings and free memory to devices with budgets. */
#include "host/api/model.h"
#include "host/base/checked.h"
#include "host/base/text.h"

#include <stdlib.h>

static const ldr_memory_limit *stated_budget(const ldr_settings *settings, int device) {
    for (size_t i = 0; i < settings->max_memory_count; i++)
        if (settings->max_memory[i].device == device)
            return &settings->max_memory[i];
    return NULL;
}

static ldr_status measure(int device, uint64_t *free_bytes, uint64_t *usable, ldr_error *error) {
    LDR_TRY(ldr_device_free_bytes(device, free_bytes, error));
    uint64_t staging = LDR_MIN(ldr_device_staging_bytes(device), *free_bytes);
    *usable = (*free_bytes - staging) / LDR_BLOCK_GRANULARITY * LDR_BLOCK_GRANULARITY;
    return LDR_OK;
}

static ldr_status set_budget(const ldr_settings *settings, bool overflow_only, ldr_budget *budget,
                             ldr_error *error) {
    const ldr_memory_limit *stated = stated_budget(settings, budget->device);
    uint64_t free_bytes = 0, usable = stated ? stated->bytes : 0;
    if (!stated)
        LDR_TRY(measure(budget->device, &free_bytes, &usable, error));
    if (settings->reserve >= 0 && !overflow_only)
        budget->reserve = (uint64_t)settings->reserve;
    else if (!stated && settings->context == 0)
        budget->reserve = LDR_MIN(free_bytes / 10, LDR_GIB);
    /* A device that is too full for its reserve takes nothing; others may hold the model. */
    budget->available = usable - LDR_MIN(budget->reserve, usable);
    budget->bytes = usable;
    return LDR_OK;
}

static ldr_status set_budgets(const ldr_settings *settings, ldr_budget *budgets, size_t count,
                              ldr_error *error) {
    ldr_budget roomiest = {0};
    bool any_budget = false;
    for (size_t i = 0; i < count; i++) {
        LDR_TRY(set_budget(settings, i > 0 && budgets[i].device == LDR_HOST, &budgets[i], error));
        any_budget |= budgets[i].available > 0;
        if (budgets[i].bytes >= roomiest.bytes)
            roomiest = budgets[i];
        budgets[i].bytes = 0;
    }
    if (any_budget || settings->reserve <= 0)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MEMORY,
                    "a reserve of %s leaves no room for the model: %s%s has only %s available. "
                    "Lower --reserve",
                    ldr_size_text((uint64_t)settings->reserve).text,
                    ldr_device_text(roomiest.device).text,
                    count > 1 ? ", the emptiest device," : "", ldr_size_text(roomiest.bytes).text);
}

/* `count` stays 0 where the load goes to host memory. */
static ldr_status list_gpus(const ldr_settings *settings, const ldr_warnings *warnings,
                            ldr_budget *budgets, size_t *count, ldr_error *error) {
    for (size_t i = 0; i < settings->gpu_count; i++)
        budgets[(*count)++].device = settings->gpus[i];
    for (size_t i = 0; settings->gpu_count == 0 && i < settings->max_memory_count; i++)
        if (settings->max_memory[i].device != LDR_HOST)
            budgets[(*count)++].device = settings->max_memory[i].device;
    if (*count > 0 || (settings->device == LDR_DEVICE_AUTO && settings->max_memory_count > 0))
        return LDR_OK;
    ldr_error why;
    int visible = ldr_gpu_count(&why);
    if (visible == 0 && settings->device == LDR_DEVICE_CUDA)
        return ldr_fail(error, LDR_ERROR_DEVICE, "%s", why.message);
    if (visible == 0 && why.status != LDR_ERROR_NOT_FOUND)
        ldr_warn(warnings, "using host memory, because %s", why.message);
    for (int device = 0; device < LDR_MIN(visible, LDR_MAX_DEVICES); device++)
        budgets[(*count)++].device = device;
    return LDR_OK;
}

/* One rank takes the GPU of its local rank, unless it was shown or told just one. */
static ldr_status keep_own_gpu(const ldr_settings *settings, ldr_budget *budgets, size_t *count,
                               ldr_error *error) {
    bool assigned = *count == 1 && (settings->gpu_count > 0 || settings->max_memory_count > 0 ||
                                    getenv("CUDA_VISIBLE_DEVICES"));
    size_t own = (size_t)settings->rank % *count;
    if (settings->local_rank >= 0 && !assigned)
        own = (size_t)settings->local_rank;
    if (own >= *count)
        return ldr_fail(error, LDR_ERROR_DEVICE,
                        "local rank %d needs a GPU of its own, and only %zu are available. Start "
                        "fewer ranks on this machine, or use --device cpu",
                        settings->local_rank, *count);
    budgets[0] = budgets[own];
    *count = 1;
    return LDR_OK;
}

ldr_status ldr_choose_devices(const ldr_settings *settings, const ldr_warnings *warnings,
                              ldr_arena *arena, ldr_budget **budgets, size_t *count,
                              ldr_error *error) {
    size_t ranks = (size_t)settings->tp * (size_t)settings->pp;
    *count = 0;
    *budgets = LDR_NEW(arena, ldr_budget,
                       LDR_MAX_DEVICES + settings->gpu_count + settings->max_memory_count + 1);
    if (!*budgets)
        return ldr_out_of_memory(error);
    if (settings->device != LDR_DEVICE_CPU)
        LDR_TRY(list_gpus(settings, warnings, *budgets, count, error));
    if (ranks > 1 && *count > 0 && settings->rank >= 0)
        LDR_TRY(keep_own_gpu(settings, *budgets, count, error));
    if (ranks > 1)
        *count = LDR_MIN(*count, ranks);
    if (*count == 0 || (ranks == 1 && stated_budget(settings, LDR_HOST)))
        (*budgets)[(*count)++].device = LDR_HOST;
    return LDR_OK;
}

ldr_status ldr_choose_budgets(const ldr_settings *settings, const ldr_warnings *warnings,
                              ldr_arena *arena, ldr_budget **budgets, size_t *count,
                              ldr_error *error) {
    LDR_TRY(ldr_choose_devices(settings, warnings, arena, budgets, count, error));
    return set_budgets(settings, *budgets, *count, error);
}
