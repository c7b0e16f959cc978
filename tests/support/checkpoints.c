#include "tests/support/checkpoints.h"

ldr_files opened_files;
ldr_checkpoint opened;
ldr_adapter opened_adapter;
const char *last_warning;

static void keep_warning(void *context, const char *message) {
    (void)context;
    last_warning = text_of("%s", message);
}

static const ldr_warnings warnings = {keep_warning, NULL};

static void close_all(void) {
    ldr_checkpoint_close(&opened);
    ldr_adapter_close(&opened_adapter);
    ldr_files_close(&opened_files);
    last_warning = "";
}

ldr_status open_checkpoint(const char *path) {
    close_all();
    return ldr_checkpoint_open(&opened_files, path, &warnings, &opened, &test_error);
}

ldr_status open_adapter(const char *path) {
    close_all();
    return ldr_adapter_open(&opened_files, path, &warnings, &opened_adapter, &test_error);
}

const ldr_stored *stored_named(const char *name) {
    const ldr_stored *tensor = ldr_checkpoint_find(&opened, name, 0);
    ck_assert_msg(tensor, "no tensor is named %s", name);
    return tensor;
}

const float *stored_values(const ldr_stored *tensor) {
    ldr_extent extent = ldr_matrix_extent(tensor->dtype, tensor->shape, tensor->ndim);
    size_t left = (size_t)(extent.rows * extent.columns);
    float *values = LDR_NEW(&opened.arena, float, left);
    bool *seen = LDR_NEW(&opened.arena, bool, left);
    ck_assert(values && seen && tensor->dtype == LDR_F32);
    for (size_t p = 0; p < tensor->piece_count; p++) {
        const ldr_piece *piece = &tensor->pieces[p];
        ck_assert(piece->row + piece->rows <= extent.rows &&
                  piece->column + piece->columns <= extent.columns);
        for (int64_t n = 0; n < piece->rows * piece->columns; n++, left--) {
            int64_t i = n / piece->columns, j = n % piece->columns;
            int64_t at = (piece->row + i) * extent.columns + piece->column + j;
            int64_t from = i * piece->strides.row + j * piece->strides.column;
            if (seen[at] || ldr_source_read(piece->source, piece->offset + 4 * (uint64_t)from,
                                            &values[at], 4, &test_error) != LDR_OK)
                ck_abort_msg("%s: a piece overlaps another, or leaves its file", tensor->name);
            seen[at] = true;
        }
    }
    ck_assert_uint_eq(left, 0);
    return values;
}

void assert_counts_up(const char *name, int first, int count) {
    const ldr_stored *tensor = stored_named(name);
    ldr_extent extent = ldr_matrix_extent(tensor->dtype, tensor->shape, tensor->ndim);
    ck_assert_int_eq(extent.rows * extent.columns, count);
    const float *values = stored_values(tensor);
    for (int i = 0; i < count; i++)
        ck_assert_msg(values[i] == (float)(first + i), "%s[%d] is %g", name, i, values[i]);
}
