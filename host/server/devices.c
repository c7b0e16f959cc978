#include "host/server/devices.h"

#include "host/base/text.h"

#include <stdio.h>
#include <stdlib.h>

void device_list_add(device_list *list, int slot, const char *suffix) {
    size_t length = strlen(list->text), room = sizeof list->text - length;
    const char *comma = length ? "," : "";
    if (DEVICE_OF(slot) == LDR_HOST)
        snprintf(list->text + length, room, "%scpu%s", comma, suffix);
    else
        snprintf(list->text + length, room, "%s%d%s", comma, DEVICE_OF(slot), suffix);
}

static const char *next_item(const char *item) {
    const char *comma = strchr(item, ',');
    return comma ? comma + 1 : NULL;
}

static int device_at(const char *item) {
    return ldr_starts_with(item, "cpu") ? LDR_HOST : (int)strtol(item, NULL, 10);
}

size_t listed_slots(const char *device, int slots[SERVER_SLOTS]) {
    size_t count = 0;
    const char *item = ldr_starts_with(device, "cuda:") ? device + strlen("cuda:") : device;
    do
        slots[count++] = SLOT_OF(device_at(item));
    while ((item = next_item(item)) && count < SERVER_SLOTS);
    return count;
}

/* The slot of a client's device, or -1 if the server may not use it. */
static int find_slot(const server_policy *policy, const json_t *client_gpus, int device) {
    if (device == LDR_HOST || !client_gpus)
        return device < SERVER_MAX_GPUS && policy->allowed[SLOT_OF(device)] ? SLOT_OF(device) : -1;
    const char *uuid = json_string_value(json_array_get(client_gpus, (size_t)device));
    for (int slot = SLOT_OF(0); uuid && slot < SERVER_SLOTS; slot++)
        if (policy->allowed[slot] && ldr_equal(policy->uuids[slot], uuid))
            return slot;
    return -1;
}

static ldr_status refuse_device(const server_policy *policy, const char *device, ldr_error *error) {
    ldr_error_set(error, LDR_ERROR_DEVICE, "the server cannot use %s; its devices are", device);
    for (int slot = 0; slot < SERVER_SLOTS; slot++)
        if (policy->allowed[slot])
            ldr_error_append(error, " %s", ldr_device_text(DEVICE_OF(slot)).text);
    ldr_error_append(error, policy->restricted ? " (by its --device or --max-memory)" : "");
    return LDR_ERROR_DEVICE;
}

/* Translates "0,2" or "0=8GiB,cpu=1GiB". */
static ldr_status translate(const server_policy *policy, const json_t *client_gpus,
                            const char *items, device_list *list, bool *slots, ldr_error *error) {
    for (const char *item = items; item; item = next_item(item)) {
        int device = device_at(item), slot = find_slot(policy, client_gpus, device);
        if (slot < 0)
            return refuse_device(policy, ldr_device_text(device).text, error);
        char budget[24];
        const char *rest = item + strcspn(item, "=,");
        snprintf(budget, sizeof budget, "%.*s", (int)strcspn(rest, ","), rest);
        device_list_add(list, slot, budget);
        slots[slot] = true;
    }
    return LDR_OK;
}

static void list_common_gpus(const server_policy *policy, const json_t *client_gpus,
                             device_list *list, bool *slots) {
    size_t count = client_gpus ? json_array_size(client_gpus) : SERVER_MAX_GPUS;
    for (size_t device = 0; device < count; device++) {
        int slot = find_slot(policy, client_gpus, (int)device);
        if (slot >= 0 && !slots[slot]) {
            device_list_add(list, slot, "");
            slots[slot] = true;
        }
    }
}

static ldr_status list_devices(const server_policy *policy, const json_t *client_gpus,
                               const char *device, device_list *list, bool *slots,
                               ldr_error *error) {
    if (ldr_starts_with(device, "cuda:"))
        return translate(policy, client_gpus, device + strlen("cuda:"), list, slots, error);
    if (!ldr_equal(device, "cpu"))
        list_common_gpus(policy, client_gpus, list, slots);
    if (list->text[0])
        return LDR_OK;
    if (ldr_equal(device, "cuda"))
        return refuse_device(policy, client_gpus ? "any GPU that this process sees" : "a GPU",
                             error);
    return translate(policy, NULL, "cpu", list, slots, error);
}

/* A single rank takes one GPU, by the library's rule. Saying which lets a request that names that
 * GPU share the load. */
static void keep_own_gpu(const json_t *options, device_list *list, bool *slots) {
    const json_t *rank = json_object_get(options, "rank");
    if (!rank || (json_integer_value(json_object_get(options, "tp")) <= 1 &&
                  json_integer_value(json_object_get(options, "pp")) <= 1))
        return;
    int listed[SERVER_SLOTS];
    size_t count = listed_slots(list->text, listed);
    int own = listed[(size_t)json_integer_value(rank) % count];
    memset(slots, 0, SERVER_SLOTS * sizeof *slots);
    slots[own] = true;
    list->text[0] = '\0';
    device_list_add(list, own, "");
}

ldr_status choose_devices(const server_policy *policy, const json_t *client_gpus, json_t *options,
                          bool *slots, ldr_error *error) {
    const char *device = json_string_value(json_object_get(options, "device"));
    const char *budgets = json_string_value(json_object_get(options, "max_memory"));
    if (device && ldr_equal(device, "local"))
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "the server has no local rank; name its GPU, as in cuda:0");
    device_list list = {0};
    LDR_TRY(budgets
                ? translate(policy, client_gpus, budgets, &list, slots, error)
                : list_devices(policy, client_gpus, device ? device : "auto", &list, slots, error));
    if (!budgets)
        keep_own_gpu(options, &list, slots);
    json_object_del(options, "device");
    const char *prefix = budgets || slots[SLOT_OF(LDR_HOST)] ? "" : "cuda:";
    if (json_object_set_new(options, budgets ? "max_memory" : "device",
                            json_sprintf("%s%s", prefix, list.text)) != 0)
        return ldr_out_of_memory(error);
    return LDR_OK;
}
