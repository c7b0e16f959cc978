/* Loading into memory of the caller's. */
#include "host/api/report.h"

#include <inttypes.h>
#include <stdlib.h>

static ldr_status make_request(const ldr_model *model, const ldr_destination *destination,
                               ldr_request *request, ldr_error *error) {
    const ldr_tensor *tensor = destination->tensor;
    size_t output = ((uintptr_t)tensor - (uintptr_t)model->tensors.items) / sizeof *tensor;
    if (!tensor || tensor != ldr_tensors_at(&model->tensors, output))
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "a destination's tensor is not one of ldr_model_tensors");
    if (destination->bytes != tensor->bytes)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "%s has %" PRIu64 " bytes, and its destination has %" PRIu64, tensor->name,
                        tensor->bytes, destination->bytes);
    ldr_element element = ldr_dtype_of(model->bound.outputs.items[output].dtype)->element;
    if (destination->device < LDR_HOST || destination->device >= LDR_MAX_DEVICES)
        return ldr_fail(error, LDR_ERROR_USAGE, "the destination of %s names no device",
                        tensor->name);
    int device = (int)destination->device;
    *request = (ldr_request){
        .output = output,
        .target = {.data = destination->data, .bytes = tensor->bytes, .device = device}};
    if (tensor->bytes == 0)
        return LDR_OK;
    if (!destination->data || (uintptr_t)destination->data % (size_t)ldr_element_bytes(element))
        return ldr_fail(error, LDR_ERROR_USAGE, "the destination of %s is NULL or not aligned",
                        tensor->name);
    ldr_status status = ldr_device_check_range(device, destination->data, tensor->bytes, error);
    if (status != LDR_OK)
        ldr_error_prepend(error, "the destination of %s: ", tensor->name);
    return status;
}

static int by_address(const void *first, const void *second) {
    const ldr_target *a = &((const ldr_request *)first)->target;
    const ldr_target *b = &((const ldr_request *)second)->target;
    if (a->device != b->device)
        return a->device < b->device ? -1 : 1;
    return ((uintptr_t)a->data > (uintptr_t)b->data) - ((uintptr_t)a->data < (uintptr_t)b->data);
}

static const ldr_tensor *owner_of(const ldr_model *model, const ldr_request *request) {
    const ldr_tensor *tensor = &model->tensors.items[request->output];
    return tensor->alias_of ? tensor->alias_of : tensor;
}

/* Two names of one matrix may share a destination, which is filled once. Any other overlap would
 * leave one tensor with another's values. */
static ldr_status drop_repeats(const ldr_model *model, ldr_request *requests, size_t *count,
                               ldr_error *error) {
    qsort(requests, *count, sizeof *requests, by_address);
    size_t kept = 0;
    for (size_t i = 0; i < *count; i++) {
        const ldr_request *last = kept ? &requests[kept - 1] : NULL, *next = &requests[i];
        bool overlaps =
            last && last->target.device == next->target.device &&
            (uintptr_t)next->target.data - (uintptr_t)last->target.data < last->target.bytes;
        if (next->target.bytes == 0 || (overlaps && last->target.data == next->target.data &&
                                        owner_of(model, last) == owner_of(model, next)))
            continue;
        if (overlaps)
            return ldr_fail(error, LDR_ERROR_USAGE, "the destinations of %s and %s overlap",
                            model->tensors.items[last->output].name,
                            model->tensors.items[next->output].name);
        requests[kept++] = *next;
    }
    *count = kept;
    return LDR_OK;
}

static ldr_status fill_destinations(const ldr_model *model, const ldr_destination *destinations,
                                    size_t count, ldr_request *requests, ldr_fill *fill,
                                    ldr_progress *progress, ldr_error *error) {
    if (!requests)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < count; i++)
        LDR_TRY(make_request(model, &destinations[i], &requests[i], error));
    LDR_TRY(drop_repeats(model, requests, &count, error));
    for (size_t i = 0; i < count; i++)
        progress->total += requests[i].target.bytes;
    LDR_TRY(ldr_progress_add(progress, 0, error));
    return ldr_fill_run(fill, requests, count, progress, error);
}

ldr_status ldr_load_into(const ldr_model *model, const ldr_destination *destinations, size_t count,
                         ldr_progress_fn progress, void *context, ldr_info **report,
                         ldr_error *error) {
    ldr_progress counter = {progress, context, 0, 0};
    ldr_request *requests = calloc(count + 1, sizeof *requests);
    ldr_fill fill;
    ldr_report result;
    ldr_report_start(&result, model->info, model->settings.warnings);
    ldr_status status =
        ldr_fill_init(&fill, &model->bound, &model->settings, &result.warnings, 0, error);
    if (status == LDR_OK)
        status = fill_destinations(model, destinations, count, requests, &fill, &counter, error);
    if (status == LDR_OK)
        ldr_report_add_run(&result, &fill, (ldr_phase_times){.open = model->open_seconds});
    ldr_fill_free(&fill);
    free(requests);
    return ldr_report_finish(&result, status, report, error);
}
