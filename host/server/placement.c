#include "host/server/placement.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/server/devices.h"

#include <inttypes.h>
#include <stdio.h>

static int64_t integer_at(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

static int64_t allocated_before(const placement *self, int slot) {
    return self->before.idle.bytes[slot] + self->before.kept.bytes[slot];
}

/* Without stated budgets, the limit is what is free now and what the server holds already. */
static ldr_status measure_limit(const recipe *wish, placement *self, ldr_error *error) {
    device_list gpus = {0};
    for (int slot = SLOT_OF(0); slot < SERVER_SLOTS; slot++)
        if (wish->devices[slot])
            device_list_add(&gpus, slot, "");
    char device[sizeof gpus.text + sizeof "cuda:"];
    snprintf(device, sizeof device, "%s%s", gpus.text[0] ? "cuda:" : "cpu", gpus.text);

    ldr_options *options;
    ldr_info *report = NULL;
    LDR_TRY(ldr_options_new(&options, error));
    ldr_status status = ldr_options_set(options, "device", device, error);
    if (status == LDR_OK)
        status = ldr_devices(options, &report, error);
    ldr_options_free(options);
    LDR_TRY(status);

    json_t *tree, *found;
    size_t i;
    LDR_TRY(take_report(report, &tree, error));
    bool default_reserve = !wish->states_budgets && !json_object_get(wish->options, "reserve") &&
                           !json_object_get(wish->options, "context");
    json_array_foreach(json_object_get(tree, "devices"), i, found) {
        int slot = slot_of_report(found);
        self->limit.bytes[slot] = integer_at(found, "budget") + allocated_before(self, slot) +
                                  (default_reserve ? 0 : integer_at(found, "reserve"));
    }
    json_decref(tree);
    return LDR_OK;
}

/* `budgets` are as for recipe_open. */
static ldr_status make_plan(const server_policy *policy, const recipe *wish, const char *budgets,
                            placement *self, ldr_error *error) {
    ldr_plan_free(self->plan);
    self->plan = NULL;
    ldr_model *model;
    LDR_TRY(recipe_open(wish, policy, budgets, self->warnings, &model, error));
    json_array_clear(self->warnings);
    self->changed = !ldr_equal(ldr_info_text(ldr_model_info(model), "identity", ""),
                               json_string_value(wish->identity));
    ldr_status status = self->changed
                            ? ldr_fail(error, LDR_ERROR_MODEL,
                                       "%s keeps changing; load it once it is completely written",
                                       json_string_value(wish->path))
                            : ldr_plan_new(model, &self->plan, error);
    ldr_model_free(model);
    return status;
}

/* `budgets` gets what the plan took each device to have. */
static ldr_status read_plan(placement *self, footprint *budgets, ldr_error *error) {
    json_t *report = json_loads(ldr_info_json(ldr_plan_info(self->plan)), JSON_ALLOW_NUL, NULL);
    json_t *device;
    size_t i;
    if (!report)
        return ldr_out_of_memory(error);
    self->allocated = self->wanted = *budgets = (footprint){0};
    json_array_foreach(json_object_get(report, "devices"), i, device) {
        int slot = slot_of_report(device);
        int64_t allocated = integer_at(device, "allocated");
        budgets->bytes[slot] = integer_at(device, "budget");
        self->allocated.bytes[slot] = allocated;
        self->wanted.bytes[slot] = allocated ? allocated + integer_at(device, "reserve") : 0;
    }
    json_decref(report);
    return LDR_OK;
}

/* Plans as a load without a server would. `fits` is false if that needs room that is taken. */
static ldr_status place_in_free_memory(const server_policy *policy, const recipe *wish,
                                       placement *self, bool *fits, ldr_error *error) {
    footprint budgets;
    *fits = false;
    LDR_TRY(make_plan(policy, wish, NULL, self, error));
    LDR_TRY(read_plan(self, &budgets, error));
    self->wanted = self->allocated;
    *fits = true;
    for (int slot = 0; slot < SERVER_SLOTS; slot++) {
        int64_t allocated = self->allocated.bytes[slot];
        int64_t room = LDR_MAX(budgets.bytes[slot], allocated);
        self->limit.bytes[slot] = room + allocated_before(self, slot);
        *fits = *fits && (allocated == 0 || allocated + self->before.loading.bytes[slot] <= room);
    }
    return LDR_OK;
}

static bool holds_any(const recipe *wish, const footprint *memory) {
    for (int slot = 0; slot < SERVER_SLOTS; slot++)
        if (wish->devices[slot] && memory->bytes[slot] > 0)
            return true;
    return false;
}

/* The budgets if every idle model were evicted, in the order of the request's devices. */
static device_list possible_budgets(const recipe *wish, const placement *self) {
    device_list budgets = {0};
    int slots[SERVER_SLOTS];
    size_t count = listed_slots(json_string_value(json_object_get(wish->options, "device")), slots);
    for (size_t i = 0; i < count; i++) {
        int64_t room = self->limit.bytes[slots[i]] - self->before.kept.bytes[slots[i]] -
                       self->before.loading.bytes[slots[i]];
        char size[24];
        snprintf(size, sizeof size, "=%" PRId64, LDR_MAX(room, 1));
        device_list_add(&budgets, slots[i], size);
    }
    return budgets;
}

ldr_status placement_make(const server_policy *policy, const recipe *wish, placement *self,
                          ldr_error *error) {
    if (!policy->has_budgets && !wish->states_budgets) {
        bool fits;
        ldr_status status = place_in_free_memory(policy, wish, self, &fits, error);
        bool may_find_room =
            holds_any(wish, &self->before.idle) || holds_any(wish, &self->before.loading);
        if (fits || !may_find_room || (status != LDR_OK && status != LDR_ERROR_MEMORY))
            return status;
    }
    if (policy->has_budgets)
        self->limit = policy->budgets;
    else
        LDR_TRY(measure_limit(wish, self, error));
    if (wish->states_budgets)
        LDR_TRY(make_plan(policy, wish, NULL, self, error));
    else
        LDR_TRY(make_plan(policy, wish, possible_budgets(wish, self).text, self, error));
    footprint budgets;
    return read_plan(self, &budgets, error);
}
