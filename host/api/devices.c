/* ldr_devices: budgets without a model. */
#include "host/api/report.h"

static ldr_status add_device(const ldr_budget *budget, json_t *devices, ldr_error *error) {
    bool host = budget->device == LDR_HOST;
    ldr_gpu_uuid uuid;
    if (!host)
        LDR_TRY(ldr_gpu_uuid_of(budget->device, &uuid, error));
    /* A reserve that takes a whole budget is not all there. */
    json_t *device =
        json_pack("{so ss* sI sI}", "id", host ? json_string("cpu") : json_integer(budget->device),
                  "uuid", host ? NULL : uuid.text, "budget", (json_int_t)budget->available,
                  "reserve", (json_int_t)(budget->available ? budget->reserve : 0));
    return json_array_append_new(devices, device) == 0 ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status add_devices(ldr_settings settings, const ldr_warnings *warnings, ldr_arena *arena,
                              json_t *devices, ldr_error *error) {
    ldr_budget *budgets;
    size_t count;
    settings.tp = settings.pp = 1;
    LDR_TRY(ldr_list_budgets(&settings, warnings, arena, &budgets, &count, error));
    for (size_t i = 0; i < count; i++)
        LDR_TRY(add_device(&budgets[i], devices, error));
    if (settings.max_memory_count > 0 || budgets[count - 1].device == LDR_HOST)
        return LDR_OK;
    settings.device = LDR_DEVICE_CPU;
    settings.reserve = -1;
    return add_devices(settings, warnings, arena, devices, error);
}

ldr_status ldr_devices(const ldr_options *options, ldr_info **report, ldr_error *error) {
    ldr_arena arena = {0};
    ldr_settings settings;
    ldr_report result;
    ldr_report_start(&result, NULL, ldr_options_warnings(options));
    ldr_report_set(&result, "devices", json_array());
    ldr_status status = ldr_settings_resolve(options, &result.warnings, &arena, &settings, error);
    if (status == LDR_OK)
        status = add_devices(settings, &result.warnings, &arena,
                             json_object_get(result.root, "devices"), error);
    ldr_arena_free(&arena);
    return ldr_report_finish(&result, status, report, error);
}
