/* Loading views of tensors into views of the caller's memory. */
#include "host/api/report.h"
#include "host/base/checked.h"
#include "host/load/from_memory.h"
#include "host/load/overlap.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* The slices that are not empty, checked. The three arrays run in parallel. */
typedef struct slice_list {
    const ldr_tensors *tensors;
    ldr_arena arena;
    ldr_request *requests;
    ldr_view *views;
    ldr_target *targets;
    size_t count;
    uint64_t bytes;
} slice_list;

static ldr_status choose_dtype(const ldr_slice_copy *slice, ldr_dtype *dtype, ldr_error *error) {
    ldr_dtype own = ldr_dtype_named(slice->tensor->dtype);
    *dtype = slice->dtype ? ldr_dtype_named(slice->dtype) : own;
    if (*dtype == own ||
        (ldr_dtype_castable(own) && ldr_dtype_castable(*dtype) && *dtype != LDR_F64))
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_USAGE,
                    "%s cannot be cast to %.40s: only floats of 16 bits or more are cast, and only "
                    "to F16, BF16 or F32",
                    slice->tensor->dtype, slice->dtype);
}

/* Gives the number of elements. */
static ldr_status read_axes(const ldr_slice_copy *slice, ldr_view_axis *axes, uint64_t *elements,
                            ldr_error *error) {
    if (slice->ndim < 0 || slice->ndim > LDR_MAX_VIEW_AXES)
        return ldr_fail(error, LDR_ERROR_USAGE, "it has %" PRId64 " axes, and may have 0 to %d",
                        slice->ndim, LDR_MAX_VIEW_AXES);
    if (slice->ndim > 0 && !(slice->shape && slice->strides && slice->data_strides))
        return ldr_fail(error, LDR_ERROR_USAGE, "its shape or strides are NULL");
    for (int i = 0; i < slice->ndim; i++) {
        axes[i] = (ldr_view_axis){slice->shape[i], slice->strides[i], slice->data_strides[i]};
        if (axes[i].count < 0 || axes[i].from < 0 || axes[i].to < 0)
            return ldr_fail(error, LDR_ERROR_USAGE, "axis %d has a negative size or stride", i);
    }
    if (!ldr_shape_bytes(LDR_U8, slice->shape, (int)slice->ndim, elements))
        return ldr_fail(error, LDR_ERROR_USAGE, "it is larger than any memory");
    return LDR_OK;
}

/* Whether the last element lies below `limit`. *reach is one more than its distance from the first.
 */
static bool stays_below(const int64_t *shape, const int64_t *strides, int64_t ndim, uint64_t limit,
                        uint64_t *reach) {
    *reach = 1;
    for (uint64_t i = 0, distance; i < (uint64_t)ndim; i++)
        if (!ldr_multiply(shape[i] - 1, strides[i], &distance) || !ldr_add(*reach, distance, reach))
            return false;
    return *reach <= LDR_MIN(limit, LDR_MAX_BYTES);
}

static ldr_status check_source(const ldr_slice_copy *slice, ldr_error *error) {
    const ldr_tensor *tensor = slice->tensor;
    ldr_element element = ldr_dtype_of(ldr_dtype_named(tensor->dtype))->element;
    uint64_t elements = tensor->bytes / (uint64_t)ldr_element_bytes(element), reach;
    if ((uint64_t)slice->offset >= elements ||
        !stays_below(slice->shape, slice->strides, slice->ndim, elements - (uint64_t)slice->offset,
                     &reach))
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "it reaches outside the tensor's %" PRIu64 " elements", elements);
    if (tensor->device != LDR_HOST)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "the tensor is on a GPU; load or attach it with the device cpu");
    return LDR_OK;
}

static ldr_status make_target(const ldr_slice_copy *slice, uint64_t element_bytes,
                              ldr_target *target, ldr_error *error) {
    uintptr_t address = (uintptr_t)slice->data;
    uint64_t reach;
    if (slice->device < LDR_HOST || slice->device >= LDR_MAX_DEVICES)
        return ldr_fail(error, LDR_ERROR_USAGE, "its destination names no device");
    if (!address || address % element_bytes)
        return ldr_fail(error, LDR_ERROR_USAGE, "its destination is NULL or not aligned");
    if (!stays_below(slice->shape, slice->data_strides, slice->ndim,
                     LDR_MIN(slice->bytes, UINTPTR_MAX - address) / element_bytes, &reach))
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "it reaches outside its destination's %" PRIu64 " bytes", slice->bytes);
    *target = (ldr_target){
        .data = slice->data, .bytes = reach * element_bytes, .device = (int)slice->device};
    return ldr_device_check_range(target->device, target->data, target->bytes, error);
}

static ldr_status add_slice(slice_list *list, const ldr_slice_copy *slice, size_t output,
                            ldr_error *error) {
    ldr_view *view = &list->views[list->count];
    ldr_target *target = &list->targets[list->count];
    ldr_view_axis axes[LDR_MAX_VIEW_AXES];
    uint64_t elements;
    LDR_TRY(choose_dtype(slice, &view->dtype, error));
    LDR_TRY(read_axes(slice, axes, &elements, error));
    if (elements == 0)
        return LDR_OK;
    uint64_t element_bytes = (uint64_t)ldr_element_bytes(ldr_view_element(view));
    LDR_TRY(check_source(slice, error));
    LDR_TRY(make_target(slice, element_bytes, target, error));
    view->offset = slice->offset;
    view->axis_count = ldr_simplify_axes(axes, (int)slice->ndim);
    view->axes = ldr_arena_copy(&list->arena, axes, (size_t)view->axis_count, sizeof *axes);
    if (!view->axes)
        return ldr_out_of_memory(error);
    list->requests[list->count++] =
        (ldr_request){.output = output, .target = *target, .view = view};
    list->bytes += elements * element_bytes;
    return LDR_OK;
}

static ldr_status add_row(slice_list *list, const char *row, size_t row_size, size_t index,
                          ldr_error *error) {
    ldr_slice_copy slice;
    memcpy(&slice, row, sizeof slice);
    for (size_t i = sizeof slice; i < row_size; i++)
        if (row[i] != 0)
            return ldr_fail(error, LDR_ERROR_USAGE,
                            "slice %zu uses a field that release %s does not know", index,
                            ldr_version());
    size_t output =
        ((uintptr_t)slice.tensor - (uintptr_t)list->tensors->items) / sizeof(ldr_tensor);
    if (!slice.tensor || slice.tensor != ldr_tensors_at(list->tensors, output))
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "the tensor of slice %zu is not one of the tensors that were given", index);
    ldr_status status = add_slice(list, &slice, output, error);
    if (status != LDR_OK)
        ldr_error_prepend(error, "slice %zu, of %s: ", index, slice.tensor->name);
    return status;
}

static ldr_status list_slices(slice_list *list, const char *rows, size_t count, size_t row_size,
                              ldr_error *error) {
    if (row_size < sizeof(ldr_slice_copy) || (count > 0 && !rows))
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "the slices are NULL, or their size is not sizeof(ldr_slice_copy)");
    list->requests = LDR_NEW(&list->arena, ldr_request, count);
    list->views = LDR_NEW(&list->arena, ldr_view, count);
    list->targets = LDR_NEW(&list->arena, ldr_target, count);
    if (!list->requests || !list->views || !list->targets)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < count; i++)
        LDR_TRY(add_row(list, rows + i * row_size, row_size, i, error));
    size_t overlapping;
    if (!ldr_find_overlap(list->views, list->targets, list->count, &overlapping))
        return ldr_out_of_memory(error);
    if (overlapping < list->count)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "the destination of a slice of %s overlaps itself or another",
                        list->tensors->items[list->requests[overlapping].output].name);
    return LDR_OK;
}

static ldr_status check_tensors(const ldr_tensors *tensors, ldr_error *error) {
    if (!tensors)
        return ldr_fail(error, LDR_ERROR_USAGE, "no tensors were given");
    if (tensors->model && tensors->model->bound.outputs.layout != LDR_LAYOUT_RAW)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "slices are read from stored tensors; open the model with the layout raw");
    for (size_t i = 0; !tensors->model && i < tensors->count; i++)
        if (tensors->items[i].bytes > 0 && !tensors->items[i].data)
            return ldr_fail(error, LDR_ERROR_USAGE,
                            "these are a plan's tensors; give those of its model or its weights");
    return LDR_OK;
}

static ldr_status fill_slices(slice_list *list, const ldr_options *options, ldr_progress *progress,
                              ldr_report *report, ldr_error *error) {
    const ldr_model *model = list->tensors->model;
    ldr_settings settings;
    if (model && !options)
        settings = model->settings;
    else
        LDR_TRY(ldr_settings_resolve(options, &report->warnings, &list->arena, &settings, error));
    progress->total = list->bytes;
    LDR_TRY(ldr_progress_add(progress, 0, error));
    ldr_fill fill;
    ldr_status status;
    if (model) {
        status = ldr_fill_init(&fill, &model->bound, &settings, &report->warnings, 0, error);
        if (status == LDR_OK)
            status = ldr_fill_run(&fill, list->requests, list->count, progress, error);
    } else {
        fill = (ldr_fill){.settings = &settings, .warnings = &report->warnings};
        status = ldr_fill_from_memory(&fill, list->tensors->items, list->requests, list->targets,
                                      list->count, progress, error);
    }
    if (status == LDR_OK)
        ldr_report_add_run(report, &fill, (ldr_phase_times){0});
    ldr_fill_free(&fill);
    return status;
}

ldr_status ldr_load_slices(const ldr_tensors *tensors, const ldr_options *options,
                           const ldr_slice_copy *slices, size_t count, size_t slice_size,
                           ldr_progress_fn progress, void *context, ldr_info **report,
                           ldr_error *error) {
    bool models_own = tensors && tensors->model && !options;
    ldr_report result;
    ldr_report_start(&result, NULL,
                     models_own ? tensors->model->settings.warnings
                                : ldr_options_warnings(options));
    slice_list list = {.tensors = tensors};
    ldr_status status = check_tensors(tensors, error);
    if (status == LDR_OK)
        status = list_slices(&list, (const char *)slices, count, slice_size, error);
    if (status == LDR_OK)
        status =
            fill_slices(&list, options, &(ldr_progress){progress, context, 0, 0}, &result, error);
    ldr_arena_free(&list.arena);
    return ldr_report_finish(&result, status, report, error);
}
