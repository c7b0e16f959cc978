#include "host/load/from_memory.h"

#include <stdlib.h>

static bool add_view(ldr_files *files, const ldr_tensor *tensor, const ldr_view *view,
                     size_t target, ldr_transfers *transfers) {
    ldr_element type = ldr_dtype_of(ldr_dtype_named(tensor->dtype))->element;
    ldr_source *source;
    if (ldr_files_borrow_memory(files, tensor->name, tensor->data, tensor->bytes, &source, NULL))
        return false;
    ldr_transfer whole = {.source = source,
                          .copy = {.rows = (int64_t)tensor->bytes / ldr_element_bytes(type),
                                   .columns = 1,
                                   .source_strides = {1, 1},
                                   .source_type = type}};
    return ldr_view_transfers(view, &(ldr_transfers){&whole, 1, 1}, 1, target, transfers);
}

ldr_status ldr_fill_from_memory(ldr_fill *fill, const ldr_tensor *tensors,
                                const ldr_request *requests, ldr_target *targets, size_t count,
                                ldr_progress *progress, ldr_error *error) {
    ldr_pipeline_options options = {.threads = fill->settings->threads, .warnings = fill->warnings};
    ldr_status status = ldr_pipeline_new(&options, &fill->pipeline, error);
    ldr_files files = {0};
    ldr_transfers transfers = {0};
    for (size_t i = 0; status == LDR_OK && i < count; i++)
        if (!add_view(&files, &tensors[requests[i].output], requests[i].view, i, &transfers))
            status = ldr_out_of_memory(error);
    if (status == LDR_OK)
        status = ldr_pipeline_run(fill->pipeline, &transfers, targets, count, progress, error);
    for (size_t i = 0; status == LDR_OK && i < count; i++)
        if (targets[i].overflowed)
            status = ldr_fill_overflowed(fill, tensors[requests[i].output].name,
                                         requests[i].view->dtype, error);
    free(transfers.items);
    ldr_files_close(&files);
    return status;
}
