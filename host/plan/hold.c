/* Takes one stored tensor as the home of the weights that its name stands for. */
#include "host/base/text.h"
#include "host/plan/binding.h"

static ldr_text shape_text(const ldr_layout_tensor *tensor, ldr_position position) {
    ldr_geometry geometry = ldr_geometry_of(tensor, position);
    int64_t shape[LDR_MAX_WEIGHT_AXES + 1];
    int ndim = ldr_geometry_shape(&geometry, shape);
    return ldr_shape_text(shape, ndim);
}

bool ldr_has_shape(const ldr_stored *stored, const ldr_layout_tensor *tensor,
                   ldr_position position) {
    ldr_geometry geometry = ldr_geometry_of(tensor, position);
    int64_t shape[LDR_MAX_WEIGHT_AXES + 1];
    int ndim = ldr_geometry_shape(&geometry, shape);
    return stored->ndim == ndim &&
           (ndim == 0 || memcmp(stored->shape, shape, (size_t)ndim * sizeof *shape) == 0);
}

static ldr_status check_stored(const ldr_layout_tensor *tensor, const ldr_stored *stored,
                               ldr_position position, ldr_error *error) {
    const ldr_weight_row *row = ldr_first_weight(tensor)->row;
    if (stored->ndim == 1 && stored->shape[0] == 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: %s is an empty ZeRO-3 placeholder: the model was saved without "
                        "gathering its weights. Load the DeepSpeed checkpoint folder instead",
                        stored->file, stored->name);
    if (!ldr_dtype_castable(stored->dtype) &&
        (!(row->flags & LDR_WEIGHT_NEVER_CAST) || ldr_dtype_of(stored->dtype)->block_elements > 1))
        return ldr_fail(
            error, LDR_ERROR_MODEL,
            "%s: %s is stored as %s, where a float of 16 bits or more is expected. "
            "No quantization_config says what it means; --layout raw loads it as stored",
            stored->file, stored->name, ldr_dtype_of(stored->dtype)->name);
    if (ldr_has_shape(stored, tensor, position))
        return LDR_OK;
    ldr_error_set(error, LDR_ERROR_MODEL, "%s: %s has the shape %s, but the configuration gives %s",
                  stored->file, stored->name, ldr_shape_text(stored->shape, stored->ndim).text,
                  shape_text(tensor, position).text);
    bool is_plain = tensor->count == 1 && position.count == 1 && !tensor->transposed && !row->stack;
    for (int axis = 0; is_plain && axis < row->ndim; axis++)
        ldr_error_append(error, "%s%s%s", axis ? " by " : " (", row->axes[axis],
                         axis + 1 == row->ndim ? ")" : "");
    ldr_error_append(error, ". Do the weights and the configuration belong together?");
    return LDR_ERROR_MODEL;
}

static ldr_status add_slice(ldr_binding *binding, ldr_origin *origin, const ldr_stored_slice *held,
                            ldr_position within_sheet, ldr_error *error) {
    if (within_sheet.index == 0) {
        origin->slices = LDR_NEW(&binding->arena, ldr_stored_slice, (size_t)within_sheet.count);
        origin->count = 0;
        origin->dtype = held->stored->dtype;
    }
    if (!origin->slices)
        return ldr_out_of_memory(error);
    /* Of the ranks that hold the same rectangle, the first is read. */
    const ldr_slice *last = origin->count ? &origin->slices[origin->count - 1].slice : NULL;
    if (!last || last->row != held->slice.row || last->column != held->slice.column)
        origin->slices[origin->count++] = *held;
    if (origin->dtype != held->stored->dtype)
        origin->dtype = LDR_F32;
    return LDR_OK;
}

/* `as_cut` is the tensor whose geometry the stored one has, which may split another way. */
static ldr_status hold_as(ldr_binding *binding, const ldr_layout_tensor *tensor,
                          const ldr_layout_tensor *as_cut, const ldr_stored *stored,
                          ldr_position position, ldr_error *error) {
    LDR_TRY(check_stored(as_cut, stored, position, error));
    ldr_geometry geometry = ldr_geometry_of(as_cut, position);
    int64_t sheet_rows = geometry.turned ? geometry.extent.columns : geometry.extent.rows;
    for (size_t i = 0; i < tensor->count; i++) {
        ldr_stored_slice held = {stored, ldr_next_slice(&geometry), 0, geometry.turned};
        if (held.slice.flags & (LDR_NAMING_PAIRED | LDR_NAMING_UNPAIRED) &&
            held.slice.run_rows % held.slice.group_rows != 0)
            return ldr_fail(error, LDR_ERROR_MODEL, "%s: the rows of %s do not form pairs by head",
                            stored->file, stored->name);
        for (int64_t sheet = 0; sheet < geometry.sheets; sheet++, held.sheet_row += sheet_rows) {
            ldr_origin *origin =
                ldr_origin_of(binding, tensor->members[i].weight, geometry.first_sheet + sheet);
            LDR_TRY(add_slice(binding, origin, &held, geometry.position, error));
        }
    }
    return LDR_OK;
}

ldr_status ldr_hold(ldr_binding *binding, const ldr_layout_tensor *tensor, const ldr_stored *stored,
                    ldr_position position, ldr_error *error) {
    return hold_as(binding, tensor, tensor, stored, position, error);
}

/* The first shard's shape shows the cut: the family's own, none, rows or columns. */
ldr_status ldr_hold_shard(ldr_binding *binding, const ldr_layout_tensor *tensor,
                          const ldr_stored *stored, ldr_position position, ldr_error *error) {
    ldr_weight weight = *ldr_first_weight(tensor);
    bool splits = true, only_own_cut = tensor->count > 1 || weight.stack >= 0;
    for (size_t i = 0; i < tensor->count; i++)
        splits &= ldr_weight_splits(tensor->members[i].weight, position.count, 1);
    const ldr_stored *first = position.index && !only_own_cut
                                  ? ldr_origin_of(binding, &weight, 0)->slices[0].stored
                                  : stored;
    if (splits && (only_own_cut || ldr_has_shape(first, tensor, position)))
        return ldr_hold(binding, tensor, stored, position, error);
    ldr_member member = tensor->members[0];
    ldr_layout_tensor as_cut = *tensor;
    member.weight = &weight;
    as_cut.members = &member;
    const uint32_t cuts[] = {LDR_SPLIT_NONE, LDR_SPLIT_ROWS, LDR_SPLIT_COLUMNS};
    for (size_t i = 0; !only_own_cut && i < LDR_COUNT(cuts) && (int)i <= weight.row->ndim; i++) {
        weight.split = cuts[i];
        weight.groups = weight.shape[weight.split == LDR_SPLIT_COLUMNS];
        if (ldr_weight_splits(&weight, position.count, 1) &&
            ldr_has_shape(first, &as_cut, position))
            return hold_as(binding, tensor, &as_cut, stored, position, error);
    }
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s: %s has the shape %s, and %d such shards do not make the %s that the "
                    "configuration gives. Is a shard missing?",
                    stored->file, stored->name, ldr_shape_text(stored->shape, stored->ndim).text,
                    position.count, shape_text(tensor, LDR_UNSPLIT).text);
}
