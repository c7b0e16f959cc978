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

/* `measured` is NULL for a budget that is stated. */
static ldr_budget budget_of(const ldr_settings *settings, int device,
                            const ldr_measurement *measured, bool overflow_only) {
    ldr_budget budget = {.device = device};
    if (measured) {
        uint64_t staging = LDR_MIN(ldr_device_staging_bytes(device), measured->free_bytes);
        budget.bytes =
            (measured->free_bytes - staging) / LDR_BLOCK_GRANULARITY * LDR_BLOCK_GRANULARITY;
    } else {
        budget.bytes = stated_budget(settings, device)->bytes;
    }
    if (settings->reserve >= 0 && !overflow_only)
        budget.reserve = (uint64_t)settings->reserve;
    else if (measured && settings->context == 0)
        budget.reserve = LDR_MIN(measured->free_bytes / 10, LDR_GIB);
    /* A device that is too full for its reserve takes nothing; others may hold the model. */
    budget.available = budget.bytes - LDR_MIN(budget.reserve, budget.bytes);
    return budget;
}

/* Clears `bytes`, which until here held each budget before its reserve. */
static ldr_status check_reserve(const ldr_settings *settings, ldr_budget *budgets, size_t count,
                                ldr_error *error) {
    ldr_budget roomiest = {0};
    bool any_budget = false;
    for (size_t i = 0; i < count; i++) {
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
    size_t own = (size_t)LDR_MAX(settings->rank, 0) % *count;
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

static size_t ranks_of(const ldr_settings *settings) {
    return (size_t)settings->tp * (size_t)settings->pp;
}

static bool has_own_gpu(const ldr_settings *settings) {
    return settings->local_gpu || (ranks_of(settings) > 1 && settings->rank >= 0);
}

/* The GPUs that a load may use, in a list with room for the host too. */
static ldr_status list_candidates(const ldr_settings *settings, const ldr_warnings *warnings,
                                  ldr_arena *arena, ldr_budget **budgets, size_t *count,
                                  ldr_error *error) {
    *count = 0;
    *budgets = LDR_NEW(arena, ldr_budget,
                       LDR_MAX_DEVICES + settings->gpu_count + settings->max_memory_count + 1);
    if (!*budgets)
        return ldr_out_of_memory(error);
    if (settings->device != LDR_DEVICE_CPU)
        LDR_TRY(list_gpus(settings, warnings, *budgets, count, error));
    return *count > 0 && has_own_gpu(settings) ? keep_own_gpu(settings, *budgets, count, error)
                                               : LDR_OK;
}

static size_t gpus_wanted(const ldr_settings *settings, size_t candidates) {
    return ranks_of(settings) > 1 ? LDR_MIN(candidates, ranks_of(settings)) : candidates;
}

static bool uses_host(const ldr_settings *settings, size_t gpus) {
    return gpus == 0 || (ranks_of(settings) == 1 && stated_budget(settings, LDR_HOST));
}

ldr_status ldr_choose_devices(const ldr_settings *settings, const ldr_warnings *warnings,
                              ldr_arena *arena, ldr_budget **budgets, size_t *count,
                              ldr_error *error) {
    LDR_TRY(list_candidates(settings, warnings, arena, budgets, count, error));
    *count = gpus_wanted(settings, *count);
    if (uses_host(settings, *count))
        (*budgets)[(*count)++].device = LDR_HOST;
    return LDR_OK;
}

/* Candidates on their way to budgets, in place: those before `kept` are budgets, and those from
 * `next` on are untouched. */
typedef struct survey {
    const ldr_settings *settings;
    const ldr_warnings *warnings;
    bool lists_busy_gpus;
    ldr_budget *budgets;
    size_t kept, next, count, wanted;
    ldr_measurement *measured; /* in the candidates' order, but for those with stated budgets */
    size_t measured_count;
} survey;

/* Without any GPU, only a load that did not ask for one goes on in host memory. */
static ldr_status leave_out(const survey *self, const ldr_error *why, ldr_error *error) {
    const ldr_settings *settings = self->settings;
    if (self->kept > 0 || self->next < self->count)
        ldr_warn(self->warnings, "leaving out a GPU, because %s", why->message);
    else if (settings->device == LDR_DEVICE_AUTO && !has_own_gpu(settings))
        ldr_warn(self->warnings, "using host memory, because %s", why->message);
    else
        return ldr_fail(error, why->status, "%s", why->message);
    return LDR_OK;
}

/* Measures together as many candidates as are still wanted, and keeps those that can be used. */
static ldr_status take_candidates(survey *self, ldr_error *error) {
    size_t end = LDR_MIN(self->next + self->wanted - self->kept, self->count);
    ldr_measurement *measured = self->measured + self->measured_count;
    for (size_t i = self->next; i < end; i++)
        if (!stated_budget(self->settings, self->budgets[i].device))
            self->measured[self->measured_count++].device = self->budgets[i].device;
    ldr_devices_measure(measured, (size_t)(self->measured + self->measured_count - measured));

    while (self->next < end) {
        int device = self->budgets[self->next++].device;
        const ldr_measurement *found = stated_budget(self->settings, device) ? NULL : measured++;
        if (found && found->failure.status != LDR_OK && device >= ldr_gpu_count(NULL))
            return ldr_fail(error, found->failure.status, "%s", found->failure.message);
        if (found && found->failure.status != LDR_OK) {
            if (!self->lists_busy_gpus || found->too_old) {
                LDR_TRY(leave_out(self, &found->failure, error));
                continue;
            }
            ldr_warn(self->warnings, "%s", found->failure.message);
        }
        ldr_budget budget = budget_of(self->settings, device, found, false);
        bool replaceable = self->count - self->next >= self->wanted - self->kept;
        if (budget.available > 0 || !replaceable)
            self->budgets[self->kept++] = budget;
    }
    return LDR_OK;
}

static ldr_status add_host(survey *self, ldr_error *error) {
    ldr_measurement *host = &self->measured[self->measured_count];
    bool stated = stated_budget(self->settings, LDR_HOST);
    if (!stated)
        LDR_TRY(ldr_device_free_bytes(LDR_HOST, &host->free_bytes, error));
    self->budgets[self->kept] =
        budget_of(self->settings, LDR_HOST, stated ? NULL : host, self->kept > 0);
    self->kept++;
    return LDR_OK;
}

static ldr_status run_survey(survey *self, ldr_arena *arena, ldr_error *error) {
    const ldr_settings *settings = self->settings;
    LDR_TRY(list_candidates(settings, self->warnings, arena, &self->budgets, &self->count, error));
    self->wanted = gpus_wanted(settings, self->count);
    self->measured = calloc(self->count + 1, sizeof *self->measured);
    if (!self->measured)
        return ldr_out_of_memory(error);
    ldr_status status = LDR_OK;
    while (status == LDR_OK && self->kept < self->wanted && self->next < self->count)
        status = take_candidates(self, error);
    if (status == LDR_OK && uses_host(settings, self->kept))
        status = add_host(self, error);
    free(self->measured);
    return status == LDR_OK ? check_reserve(settings, self->budgets, self->kept, error) : status;
}

ldr_status ldr_choose_budgets(const ldr_settings *settings, const ldr_warnings *warnings,
                              ldr_arena *arena, ldr_budget **budgets, size_t *count,
                              ldr_error *error) {
    survey all = {.settings = settings, .warnings = warnings};
    ldr_status status = run_survey(&all, arena, error);
    *budgets = all.budgets;
    *count = all.kept;
    return status;
}

ldr_status ldr_list_budgets(const ldr_settings *settings, const ldr_warnings *warnings,
                            ldr_arena *arena, ldr_budget **budgets, size_t *count,
                            ldr_error *error) {
    survey all = {.settings = settings, .warnings = warnings, .lists_busy_gpus = true};
    ldr_status status = run_survey(&all, arena, error);
    ldr_gpus_close_unused(NULL, 0);
    *budgets = all.budgets;
    *count = all.kept;
    return status;
}
