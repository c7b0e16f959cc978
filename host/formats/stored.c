#include "host/formats/stored.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/limits.h"

#include <inttypes.h>

const ldr_stored *ldr_checkpoint_find(const ldr_checkpoint *checkpoint, const char *name,
                                      int shard) {
    const size_t *position = ldr_map_get(&checkpoint->positions, name, shard);
    return position ? &checkpoint->tensors.items[*position] : NULL;
}

static ldr_status check_shape(const ldr_stored *tensor, uint64_t *bytes, ldr_error *error) {
    if (tensor->ndim <= LDR_MAX_AXES &&
        ldr_shape_bytes(tensor->dtype, tensor->shape, tensor->ndim, bytes))
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL, "%s is damaged: %s cannot have the shape %s in %s",
                    tensor->file, tensor->name, ldr_shape_text(tensor->shape, tensor->ndim).text,
                    ldr_dtype_of(tensor->dtype)->name);
}

static ldr_status check_name(ldr_checkpoint *checkpoint, const ldr_stored *tensor,
                             ldr_error *error) {
    size_t length = strlen(tensor->name);
    checkpoint->name_bytes += length;
    if (length > LDR_MAX_STORED_NAME_BYTES || checkpoint->name_bytes > LDR_MAX_ALL_NAME_BYTES)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: tensor names pass the limit of %d bytes each, or %s in all, at %.100s",
                        tensor->file, LDR_MAX_STORED_NAME_BYTES,
                        ldr_size_text(LDR_MAX_ALL_NAME_BYTES).text, tensor->name);
    for (size_t at = 0, step; at < length; at += step) {
        step = ldr_utf8_length(tensor->name + at, length - at);
        if (step == 0)
            return ldr_fail(error, LDR_ERROR_MODEL, "%s is damaged: the name %s is not UTF-8",
                            tensor->file, tensor->name);
    }
    const ldr_stored *earlier = ldr_checkpoint_find(checkpoint, tensor->name, tensor->shard);
    if (earlier && ldr_equal(earlier->file, tensor->file))
        return ldr_fail(error, LDR_ERROR_MODEL, "%s holds a duplicate: two tensors are named %s",
                        tensor->file, tensor->name);
    if (earlier)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is stored twice, in %s and in %s. The files may come from different "
                        "revisions: download the model again, into an empty folder",
                        tensor->name, earlier->file, tensor->file);
    return LDR_OK;
}

ldr_status ldr_stored_add(ldr_checkpoint *checkpoint, const ldr_stored *tensor, ldr_error *error) {
    ldr_arena *arena = &checkpoint->arena;
    uint64_t bytes;
    LDR_TRY(check_shape(tensor, &bytes, error));
    LDR_TRY(check_name(checkpoint, tensor, error));
    if (checkpoint->tensors.count >= LDR_MAX_TENSORS)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: too many tensors; the limit is %d",
                        tensor->file, LDR_MAX_TENSORS);
    ldr_stored added = *tensor;
    added.name = ldr_arena_string(arena, tensor->name);
    added.shape = ldr_arena_copy(arena, tensor->shape, (size_t)tensor->ndim, sizeof(int64_t));
    size_t *position = ldr_arena_copy(arena, &checkpoint->tensors.count, 1, sizeof(size_t));
    if (!added.name || !added.shape || !position || !LDR_PUSH(&checkpoint->tensors, added) ||
        !ldr_map_put(&checkpoint->positions, added.name, added.shard, position))
        return ldr_out_of_memory(error);
    return LDR_OK;
}

static ldr_status new_pieces(ldr_checkpoint *checkpoint, const ldr_stored *tensor, uint64_t count,
                             ldr_piece **pieces, ldr_error *error) {
    checkpoint->piece_count += count;
    if (checkpoint->piece_count > LDR_MAX_PIECES)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: with %s, the tensors are scattered over more than the limit of %d "
                        "pieces. Save them again, whole and .contiguous()",
                        tensor->file, tensor->name, LDR_MAX_PIECES);
    *pieces = LDR_NEW(&checkpoint->arena, ldr_piece, count);
    return *pieces ? LDR_OK : ldr_out_of_memory(error);
}

static uint64_t element_bytes(const ldr_stored *tensor) {
    return (uint64_t)ldr_element_bytes(ldr_dtype_of(tensor->dtype)->element);
}

/* ---- Strided views ---- */

typedef struct axis {
    int64_t size, stride;
} axis;

/* Drops axes of one element, and joins neighbours that step evenly. Gives at least one axis. */
static int join_axes(const int64_t *shape, const int64_t *strides, int ndim, axis *axes) {
    int count = 0;
    for (int i = 0; i < ndim; i++) {
        if (shape[i] == 1)
            continue;
        if (count > 0 && axes[count - 1].stride == shape[i] * strides[i])
            axes[count - 1] = (axis){axes[count - 1].size * shape[i], strides[i]};
        else
            axes[count++] = (axis){shape[i], strides[i]};
    }
    if (count == 0)
        axes[count++] = (axis){1, 1};
    return count;
}

/* From the first byte of a view that is not empty to past its last. False if that is absurd. */
static bool view_span(const ldr_stored *tensor, const int64_t *strides, uint64_t *bytes) {
    uint64_t elements = 1, reach;
    for (int i = 0; i < tensor->ndim; i++)
        if (strides[i] < 0 || !ldr_multiply(tensor->shape[i] - 1, strides[i], &reach) ||
            !ldr_add(elements, reach, &elements))
            return false;
    return ldr_multiply(elements, element_bytes(tensor), bytes) && *bytes <= LDR_MAX_BYTES;
}

static bool is_contiguous(const ldr_stored *tensor, const int64_t *strides) {
    int64_t expected = 1;
    for (int i = tensor->ndim; i-- > 0; expected *= tensor->shape[i])
        if (tensor->shape[i] != 1 && strides[i] != expected)
            return false;
    return true;
}

/* The innermost of the leading axes gives a piece its rows; each step of the others, a piece. */
static ldr_status add_strided(ldr_checkpoint *checkpoint, ldr_stored tensor, ldr_piece whole,
                              const int64_t *strides, ldr_error *error) {
    axis axes[LDR_MAX_AXES];
    int leading = tensor.ndim == 1 ? 1 : tensor.ndim - 1;
    int inner = join_axes(tensor.shape, strides, leading, axes) - 1;
    ldr_piece *pieces;
    tensor.piece_count = (size_t)(whole.rows / axes[inner].size);
    LDR_TRY(new_pieces(checkpoint, &tensor, tensor.piece_count, &pieces, error));
    whole.rows = axes[inner].size;
    whole.strides.row = whole.rows > 1 ? axes[inner].stride : whole.columns;
    whole.strides.column = whole.columns > 1 ? strides[tensor.ndim - 1] : 1;
    for (size_t i = 0; i < tensor.piece_count; i++) {
        int64_t rest = (int64_t)i, start = 0;
        for (int outer = inner; outer-- > 0; rest /= axes[outer].size)
            start += rest % axes[outer].size * axes[outer].stride;
        pieces[i] = whole;
        pieces[i].row = (int64_t)i * whole.rows;
        pieces[i].offset += (uint64_t)start * element_bytes(&tensor);
    }
    tensor.pieces = pieces;
    return ldr_stored_add(checkpoint, &tensor, error);
}

ldr_status ldr_stored_add_view(ldr_checkpoint *checkpoint, const ldr_stored *tensor,
                               const ldr_source *source, uint64_t offset, uint64_t end,
                               const int64_t *strides, ldr_error *error) {
    uint64_t span;
    LDR_TRY(check_shape(tensor, &span, error));
    if (span == 0)
        return ldr_stored_add_runs(checkpoint, tensor, NULL, 0, error);
    bool strided = strides && !is_contiguous(tensor, strides);
    if (strided && ldr_dtype_of(tensor->dtype)->block_elements > 1)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: %s is a strided view of packed elements. Save it .contiguous()",
                        tensor->file, tensor->name);
    if (strided && !view_span(tensor, strides, &span))
        return ldr_fail(error, LDR_ERROR_MODEL, "%s is damaged: %s cannot have the strides %s",
                        tensor->file, tensor->name, ldr_shape_text(strides, tensor->ndim).text);
    end = LDR_MIN(end, source->size);
    if (offset > end || span > end - offset)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is damaged: %s reaches outside its storage: it needs %" PRIu64
                        " bytes, and %" PRIu64 " are there",
                        tensor->file, tensor->name, span, end - LDR_MIN(offset, end));
    ldr_extent extent = ldr_matrix_extent(tensor->dtype, tensor->shape, tensor->ndim);
    if (strided)
        return add_strided(checkpoint, *tensor,
                           (ldr_piece){source, offset, 0, 0, extent.rows, extent.columns, {0, 0}},
                           strides, error);
    ldr_run run = {source, offset, extent.rows * extent.columns};
    return ldr_stored_add_runs(checkpoint, tensor, &run, 1, error);
}

/* ---- Flat runs ---- */

/* Cuts each run into a partial row, whole rows and a partial row. `pieces` may be NULL, to count.
 */
static size_t cut_runs(const ldr_run *runs, size_t count, int64_t columns, uint64_t element,
                       ldr_piece *pieces) {
    size_t made = 0;
    int64_t position = 0;
    for (size_t i = 0; i < count; i++) {
        for (int64_t done = 0; done < runs[i].elements; made++) {
            int64_t left = runs[i].elements - done, column = position % columns;
            int64_t width = LDR_MIN(left, columns - column);
            int64_t rows = width == columns ? left / columns : 1;
            if (pieces)
                pieces[made] = (ldr_piece){.source = runs[i].source,
                                           .offset = runs[i].offset + (uint64_t)done * element,
                                           .row = position / columns,
                                           .column = column,
                                           .rows = rows,
                                           .columns = width,
                                           .strides = {columns, 1}};
            done += rows * width;
            position += rows * width;
        }
    }
    return made;
}

static bool runs_fill(const ldr_run *runs, size_t count, int64_t elements, uint64_t element) {
    for (const ldr_run *run = runs; count > 0; count--, run++) {
        if (run->elements < 0 || run->elements > elements || run->offset > run->source->size ||
            (uint64_t)run->elements * element > run->source->size - run->offset)
            return false;
        elements -= run->elements;
    }
    return elements == 0;
}

ldr_status ldr_stored_add_runs(ldr_checkpoint *checkpoint, const ldr_stored *tensor,
                               const ldr_run *runs, size_t count, ldr_error *error) {
    uint64_t bytes, element = element_bytes(tensor);
    LDR_TRY(check_shape(tensor, &bytes, error));
    ldr_extent extent = ldr_matrix_extent(tensor->dtype, tensor->shape, tensor->ndim);
    if (!runs_fill(runs, count, extent.rows * extent.columns, element))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is damaged: the data of %s does not fill its shape %s", tensor->file,
                        tensor->name, ldr_shape_text(tensor->shape, tensor->ndim).text);
    ldr_stored added = *tensor;
    ldr_piece *pieces;
    added.piece_count = cut_runs(runs, count, extent.columns, element, NULL);
    LDR_TRY(new_pieces(checkpoint, tensor, added.piece_count, &pieces, error));
    cut_runs(runs, count, extent.columns, element, pieces);
    added.pieces = pieces;
    return ldr_stored_add(checkpoint, &added, error);
}
