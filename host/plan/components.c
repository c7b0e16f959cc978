#include "host/plan/components.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/plan/compile.h"
#include "host/plan/coverage.h"

#include <inttypes.h>
#include <stdlib.h>

enum { OUTPUTS, INPUTS };

/* `count` outputs or inputs go from `from`, from + from_step, ... to `to`, to + to_step, ... */
typedef struct axis_move {
    int64_t count, from, from_step, to, to_step;
} axis_move;

/* A rectangle of a stored matrix, and its place in the loaded one. */
typedef struct part {
    const ldr_packed *packed; /* NULL for padding */
    axis_move axes[2];
} part;

/* A tensor at a position, as a packed matrix. */
typedef struct cut {
    const ldr_binding *binding;
    const ldr_layout_tensor *tensor;
    const ldr_packed *model; /* any of its sources: they are packed alike */
    int64_t sheets, sides[2];
    LDR_LIST(part) parts;
    ldr_error *error;
} cut;

const ldr_packed *ldr_packed_in(const ldr_binding *binding, const ldr_layout_tensor *tensor) {
    for (size_t i = 0; i < tensor->count; i++) {
        const ldr_weight *weight = tensor->members[i].weight;
        int64_t end = tensor->sheet < 0 ? weight->sheets : tensor->sheet + 1;
        for (int64_t sheet = LDR_MAX(tensor->sheet, 0); sheet < end; sheet++) {
            const ldr_origin *origin = ldr_origin_of(binding, weight, sheet);
            if (origin->count > 0 && origin->slices->stored->packed)
                return origin->slices->stored->packed;
        }
    }
    return NULL;
}

static ldr_status refuse(const cut *self, const char *why) {
    return ldr_fail(self->error, LDR_ERROR_MODEL, "%s is packed as %s, and %s", self->tensor->name,
                    self->model->encoding, why);
}

static int64_t side_of(const ldr_packed *packed, int axis) {
    return axis == OUTPUTS ? packed->outputs : packed->inputs;
}

static int64_t grain_of(const ldr_component *component, int axis) {
    return axis == OUTPUTS ? component->grain.outputs : component->grain.inputs;
}

/* ---- The rectangles ---- */

static part part_of(const cut *self, const ldr_transfer *transfer, int64_t width) {
    const ldr_copy *copy = &transfer->copy;
    const ldr_decoding *from = &copy->decoding;
    const int64_t start = (int64_t)(transfer->target_offset / sizeof(float));
    axis_move rows = {copy->rows, 0, 1, start / width, copy->destination_strides.row / width};
    axis_move columns = {copy->columns, 0, 1, start % width, copy->destination_strides.column};
    part made = {transfer->packed, {rows, columns}};
    if (self->model->transposed) {
        columns.to += rows.to / self->sides[INPUTS] * width;
        rows.to %= self->sides[INPUTS];
        made = (part){transfer->packed, {columns, rows}};
    }
    made.axes[OUTPUTS].from = from->output;
    made.axes[OUTPUTS].from_step = from->output_step;
    made.axes[INPUTS].from = from->input;
    made.axes[INPUTS].from_step = from->input_step;
    for (axis_move *move = made.axes; move < made.axes + 2; move++)
        if (move->count == 1)
            move->from_step = move->to_step = 1;
    return made;
}

static const ldr_component *counterpart(const ldr_packed *packed, const ldr_component *component) {
    for (const ldr_component *other = packed->components;
         other < packed->components + packed->count; other++)
        if (ldr_equal(other->suffix, component->suffix) &&
            other->dropped_words == component->dropped_words)
            return other;
    return NULL;
}

/* Only the ranks of one matrix are known to agree in what serves all of its outputs. */
static bool packed_alike(const cut *self, const ldr_packed *other) {
    const ldr_packed *model = self->model;
    bool same_matrix = other == model || (self->binding->checkpoint->sharding == LDR_RANKS &&
                                          ldr_equal(other->name, model->name));
    bool alike = other->codec == model->codec && other->count == model->count &&
                 other->shuffled == model->shuffled;
    for (const ldr_component *ours = model->components;
         alike && ours < model->components + model->count; ours++) {
        const ldr_component *theirs = counterpart(other, ours);
        alike = theirs && theirs->stored->dtype == ours->stored->dtype &&
                theirs->grain.outputs == ours->grain.outputs &&
                theirs->grain.inputs == ours->grain.inputs &&
                (same_matrix || ours->grain.outputs != LDR_WHOLE_AXIS);
    }
    return alike;
}

static ldr_status take_parts(cut *self, const ldr_transfers *transfers, int64_t width) {
    for (const ldr_transfer *next = transfers->items; next < transfers->items + transfers->count;
         next++) {
        if (next->source && (!next->packed || !packed_alike(self, next->packed)))
            return refuse(self, "joins weights that are not packed alike");
        if (next->source && next->copy.decoding.transposed != self->model->transposed)
            return refuse(self, "this layout transposes it");
        if (next->copy.update.rank > 0)
            return refuse(self, "this layout changes its values");
        if (!LDR_PUSH(&self->parts, part_of(self, next, width)))
            return ldr_out_of_memory(self->error);
    }
    return LDR_OK;
}

static bool has_update(const cut *self, const ldr_geometry *geometry) {
    for (size_t i = 0; i < self->tensor->count; i++) {
        for (int64_t sheet = 0; sheet < geometry->sheets; sheet++) {
            const ldr_bound_delta *delta =
                ldr_origin_of(self->binding, self->tensor->members[i].weight,
                              geometry->first_sheet + sheet)
                    ->delta;
            if (delta && delta->lora->a)
                return true;
        }
    }
    return false;
}

/* Free self->parts after a failure too. */
static ldr_status start_cut(cut *self, const ldr_binding *binding, const ldr_output_source *made_of,
                            ldr_error *error) {
    const ldr_geometry geometry = ldr_geometry_of(made_of->tensor, made_of->position);
    *self = (cut){binding, made_of->tensor, ldr_packed_in(binding, made_of->tensor),
                  geometry.sheets, .error = error};
    const int64_t height = geometry.turned ? geometry.extent.columns : geometry.extent.rows;
    const int64_t width = geometry.turned ? geometry.extent.rows : geometry.extent.columns;
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): only packed tensors are cut
    self->sides[OUTPUTS] = geometry.sheets * (self->model->transposed ? width : height);
    self->sides[INPUTS] = self->model->transposed ? height : width;
    if (has_update(self, &geometry))
        return refuse(self, "an adapter merges only into floats");
    ldr_transfers transfers = {0};
    ldr_status status = ldr_compile_tensor(binding, made_of->tensor, made_of->position, LDR_F32,
                                           NULL, 0, &transfers, error);
    if (status == LDR_OK)
        status = take_parts(self, &transfers, width);
    free(transfers.items);
    return status;
}

/* Whether each of that axis's positions stays where it is, in a matrix of the same length. */
static bool keeps_axis(const cut *self, int axis) {
    for (const part *next = self->parts.items; next < self->parts.items + self->parts.count;
         next++) {
        const axis_move *move = &next->axes[axis];
        if (!next->packed || move->from != move->to || move->from_step != move->to_step ||
            side_of(next->packed, axis) != self->sides[axis])
            return false;
    }
    return true;
}

/* The stored matrix that the tensor is, unchanged; NULL if it is cut, joined or reordered. */
static const ldr_packed *kept_whole(const cut *self) {
    for (size_t i = 1; i < self->parts.count; i++)
        if (self->parts.items[i].packed != self->parts.items[0].packed)
            return NULL;
    return self->parts.count > 0 && keeps_axis(self, OUTPUTS) && keeps_axis(self, INPUTS)
               ? self->parts.items[0].packed
               : NULL;
}

/* ---- One component ---- */

/* Whether every position has all of the component along that axis. That holds for scales and zero
 * points if a row has one group, or if the groups are shuffled. */
static bool is_copied(const cut *self, const ldr_component *component, int axis) {
    bool by_group = axis == INPUTS && (component->kind == LDR_COMPONENT_SCALES ||
                                       component->kind == LDR_COMPONENT_ZEROS);
    const ldr_weight *weight = ldr_first_weight(self->tensor);
    int64_t inputs =
        self->tensor->transposed != self->model->transposed ? weight->rows : weight->columns;
    return grain_of(component, axis) == LDR_WHOLE_AXIS ||
           (by_group && (self->model->shuffled || inputs <= component->grain.inputs));
}

static bool is_on_grain(const part *moved, int axis, int64_t grain) {
    const axis_move *move = &moved->axes[axis];
    return grain == 1 ||
           (move->from_step == 1 && move->to_step == 1 && move->from % grain == 0 &&
            move->to % grain == 0 &&
            (move->count % grain == 0 || move->from + move->count == side_of(moved->packed, axis)));
}

static ldr_status check_grain(const cut *self, const ldr_component *component) {
    for (const part *next = self->parts.items; next < self->parts.items + self->parts.count;
         next++) {
        if (!next->packed && !is_copied(self, component, OUTPUTS) &&
            (self->model->transposed || ldr_component_transposed(component) ||
             component->grain.outputs > 1))
            return refuse(self, "cannot take the rows of zeros that even out its ranks");
        for (int axis = OUTPUTS; next->packed && axis <= INPUTS; axis++) {
            const axis_move *move = &next->axes[axis];
            if (is_copied(self, component, axis) ||
                is_on_grain(next, axis, grain_of(component, axis)))
                continue;
            ldr_error why;
            ldr_error_set(
                &why, LDR_ERROR_MODEL,
                "its %s go in runs of %" PRId64 ", which a share of %" PRId64 " would cut",
                axis == OUTPUTS ? "outputs" : "inputs", grain_of(component, axis), move->count);
            return refuse(self, why.message);
        }
    }
    return LDR_OK;
}

/* How many of a component's stored columns one grain has: 1, or the bytes of a block. */
static int64_t grain_width(const ldr_packed *packed, const ldr_component *component) {
    return component->kind != LDR_COMPONENT_VALUES
               ? 1
               : ldr_component_piece(packed, component).columns /
                     ldr_grains(packed->inputs, component->grain.inputs);
}

/* The loaded component in grains, with its outputs as rows. */
static ldr_extent grains_of(const cut *self, const ldr_component *component) {
    ldr_piece stored = ldr_component_piece(self->model, component);
    return (ldr_extent){ldr_grains(self->sides[OUTPUTS], component->grain.outputs),
                        is_copied(self, component, INPUTS)
                            ? stored.columns
                            : ldr_grains(self->sides[INPUTS], component->grain.inputs)};
}

static axis_move in_grains(axis_move move, int64_t grain, int64_t width) {
    return (axis_move){ldr_grains(move.count, grain) * width, move.from / grain * width,
                       move.from_step, move.to / grain * width, move.to_step};
}

/* False when memory runs out. */
static bool move_grains(const cut *self, const ldr_component *component, const part *moved,
                        ldr_extent extent, size_t target, ldr_transfers *transfers) {
    const ldr_element type = ldr_dtype_of(component->stored->dtype)->element;
    axis_move moves[2];
    for (int axis = OUTPUTS; axis <= INPUTS; axis++) {
        moves[axis] = in_grains(moved->axes[axis], grain_of(component, axis),
                                axis == INPUTS ? grain_width(self->model, component) : 1);
        if (is_copied(self, component, axis) && moved->axes[axis].to != 0)
            return true;
        if (is_copied(self, component, axis))
            moves[axis] = (axis_move){axis == OUTPUTS ? extent.rows : extent.columns, 0, 1, 0, 1};
    }
    const bool transposed = ldr_component_transposed(component);
    const ldr_strides to =
        transposed ? (ldr_strides){1, extent.rows} : (ldr_strides){extent.columns, 1};
    ldr_transfer transfer = {
        .target = target,
        .target_offset = (uint64_t)ldr_byte_offset(to, type, moves[OUTPUTS].to, moves[INPUTS].to),
        .copy = {.rows = moves[OUTPUTS].count,
                 .columns = moves[INPUTS].count,
                 .destination_strides = {to.row * moves[OUTPUTS].to_step,
                                         to.column * moves[INPUTS].to_step},
                 .source_type = type,
                 .destination_type = type}};
    if (moved->packed) {
        ldr_piece from = ldr_component_piece(moved->packed, counterpart(moved->packed, component));
        transfer.source = from.source;
        transfer.source_offset =
            from.offset +
            (uint64_t)ldr_byte_offset(from.strides, type, moves[OUTPUTS].from, moves[INPUTS].from);
        transfer.copy.source_strides = (ldr_strides){from.strides.row * moves[OUTPUTS].from_step,
                                                     from.strides.column * moves[INPUTS].from_step};
    }
    return LDR_PUSH(transfers, transposed ? ldr_transfer_swapped(&transfer) : transfer);
}

ldr_status ldr_compile_component(const ldr_bound_outputs *bound, size_t output, size_t target,
                                 ldr_transfers *transfers, ldr_error *error) {
    const ldr_component *component = bound->made_of[output].component;
    const size_t first = transfers->count;
    cut self;
    ldr_status status = start_cut(&self, bound->binding, &bound->made_of[output], error);
    ldr_extent extent = grains_of(&self, component);
    extent.columns *= grain_width(self.model, component);
    for (size_t i = 0; status == LDR_OK && i < self.parts.count; i++)
        if (!move_grains(&self, component, &self.parts.items[i], extent, target, transfers))
            status = ldr_out_of_memory(error);
    free(self.parts.items);
    LDR_TRY(status);
    if (ldr_component_transposed(component))
        extent = (ldr_extent){extent.columns, extent.rows};
    return ldr_prove_coverage(transfers, first, extent, bound->outputs.items[output].name, error);
}

/* ---- Components that are made, not moved ---- */

/* A tensor like the stored one, of `count` integers. Equal `key`s share it. */
static ldr_status make_integers(ldr_bound_outputs *bound, const ldr_stored *like, const char *key,
                                const void *integers, int64_t count, const ldr_stored **made,
                                ldr_error *error) {
    ldr_source *source;
    size_t bytes = (size_t)(count * ldr_element_bytes(ldr_dtype_of(like->dtype)->element));
    LDR_TRY(ldr_files_add_memory(bound->binding->checkpoint->files, key, integers, bytes, &source,
                                 error));
    ldr_piece piece = {source, 0, 0, 0, count, 1, {1, 1}};
    ldr_stored tensor = {.name = ldr_arena_string(&bound->arena, key),
                         .file = like->file,
                         .dtype = like->dtype,
                         .ndim = 1,
                         .shape = ldr_arena_copy(&bound->arena, &count, 1, sizeof count),
                         .pieces = ldr_arena_copy(&bound->arena, &piece, 1, sizeof piece),
                         .piece_count = 1};
    *made = ldr_arena_copy(&bound->arena, &tensor, 1, sizeof tensor);
    return *made && tensor.name && tensor.shape && tensor.pieces &&
                   ldr_map_put(&bound->made, tensor.name, (int32_t)like->dtype, *made)
               ? LDR_OK
               : ldr_out_of_memory(error);
}

static ldr_status make_shape(ldr_bound_outputs *bound, const cut *self, const ldr_stored *like,
                             const ldr_stored **made) {
    const int32_t narrow[] = {(int32_t)self->sides[OUTPUTS], (int32_t)self->sides[INPUTS]};
    ldr_text key = ldr_shape_text(self->sides, 2);
    *made = ldr_map_get(&bound->made, key.text, (int32_t)like->dtype);
    return *made ? LDR_OK
                 : make_integers(bound, like, key.text,
                                 like->dtype == LDR_I64 ? (const void *)self->sides : narrow, 2,
                                 made, self->error);
}

/* The configuration says that groups are in their natural order. Were it wrong, new indices would
 * give each input another group's scale, so the stored ones are read. */
static ldr_status check_natural_groups(const cut *self, const part *moved, int64_t size,
                                       int32_t *buffer) {
    const ldr_piece *stored = ldr_component_of(moved->packed, LDR_COMPONENT_GROUPS)->stored->pieces;
    const axis_move *move = &moved->axes[INPUTS];
    LDR_TRY(ldr_source_read(stored->source, stored->offset + (uint64_t)move->from * sizeof *buffer,
                            buffer, (size_t)move->count * sizeof *buffer, self->error));
    for (int64_t i = 0; i < move->count; i++)
        if (buffer[i] != (move->from + i) / size)
            return refuse(self, "its group indices are shuffled or out of range, although the "
                                "configuration has them in order");
    return LDR_OK;
}

/* A cut's groups count from 0. */
static ldr_status make_groups(ldr_bound_outputs *bound, const cut *self, const ldr_stored *like,
                              const ldr_stored **made) {
    const int64_t count = self->sides[INPUTS],
                  size = ldr_component_of(self->model, LDR_COMPONENT_SCALES)->grain.inputs;
    int32_t *groups = malloc((size_t)count * sizeof *groups);
    ldr_status status = groups ? LDR_OK : ldr_out_of_memory(self->error);
    for (size_t i = 0; status == LDR_OK && i < self->parts.count; i++)
        if (self->parts.items[i].packed)
            status = check_natural_groups(self, &self->parts.items[i], size, groups);
    ldr_text key = ldr_shape_text((int64_t[]){count, size, 0}, 3);
    *made = ldr_map_get(&bound->made, key.text, (int32_t)like->dtype);
    for (int64_t i = 0; status == LDR_OK && i < count; i++)
        groups[i] = (int32_t)(i / size);
    if (status == LDR_OK && !*made)
        status = make_integers(bound, like, key.text, groups, count, made, self->error);
    free(groups);
    return status;
}

/* ---- The outputs ---- */

/* The stored shape, with the loaded number of sheets and of grains. */
static void shape_component(const cut *self, const ldr_component *component, int64_t *shape) {
    const ldr_extent grains = grains_of(self, component);
    const int output_axis = component->output_axis, input_axis = component->input_axis;
    const bool has_sheets = self->model->sheets > 1 || (output_axis == 1 && input_axis != 0);
    if (has_sheets && component->grain.outputs != LDR_WHOLE_AXIS)
        shape[0] = self->sheets;
    if (output_axis >= 0)
        shape[output_axis] = grains.rows / (has_sheets ? self->sheets : 1);
    if (input_axis >= 0)
        shape[input_axis] = grains.columns * ldr_dtype_of(component->stored->dtype)->block_elements;
}

static ldr_status add_component(ldr_bound_outputs *bound, const cut *self, const ldr_packed *whole,
                                size_t index, ldr_output output, ldr_output_source made_of) {
    const ldr_component *component = &(whole ? whole : self->model)->components[index];
    const ldr_stored *like = component->stored;
    if (whole)
        made_of.stored = like;
    else if (component->kind == LDR_COMPONENT_SHAPE)
        LDR_TRY(make_shape(bound, self, like, &made_of.stored));
    else if (component->kind == LDR_COMPONENT_GROUPS && !self->model->shuffled &&
             !keeps_axis(self, INPUTS))
        LDR_TRY(make_groups(bound, self, like, &made_of.stored));
    else
        made_of.component = component;
    like = made_of.stored ? made_of.stored : like;
    int64_t *shape = LDR_NEW(&bound->arena, int64_t, (size_t)LDR_MAX(like->ndim, 3));
    if (!shape)
        return ldr_out_of_memory(self->error);
    memcpy(shape, like->shape, (size_t)like->ndim * sizeof *shape);
    const int decoded_ndim = output.ndim;
    output.ndim = like->ndim;
    if (ldr_codec_has_blocks(self->model->codec)) {
        memcpy(shape, output.shape, (size_t)LDR_MIN(decoded_ndim, 3) * sizeof *shape);
        output.ndim = decoded_ndim;
    } else if (made_of.component) {
        shape_component(self, component, shape);
    }
    bool by_inputs = (output.split_axis == decoded_ndim - 1) != self->model->transposed;
    if (output.split_axis >= 0 && !ldr_codec_has_blocks(self->model->codec))
        output.split_axis = is_copied(self, component, by_inputs) ? -1
                            : by_inputs                           ? component->input_axis
                                                                  : component->output_axis;
    output.name =
        ldr_component_name(&bound->arena, output.name, component->dropped_words, component->suffix);
    output.dtype = like->dtype;
    output.shape = shape;
    output.alias_of += output.alias_of == LDR_NO_ALIAS ? 0 : index;
    return ldr_add_output(bound, output, made_of, self->error);
}

static ldr_status add_components(ldr_bound_outputs *bound, const cut *self, ldr_output decoded,
                                 ldr_output_source made_of) {
    const ldr_packed *whole = kept_whole(self), *model = whole ? whole : self->model;
    const bool blocks = ldr_codec_has_blocks(model->codec);
    if (!whole && model->flat.values)
        return refuse(self, "its blocks run on across its rows, so it is never cut");
    if (blocks ? decoded.ndim > 3 : (decoded.ndim > 2) != (model->components->stored->ndim > 2))
        return refuse(self, "this layout stacks it otherwise than it is stored");
    for (size_t i = 0; !whole && i < model->count; i++)
        LDR_TRY(check_grain(self, &model->components[i]));
    for (size_t i = 0; bound && i < model->count; i++)
        LDR_TRY(add_component(bound, self, whole, i, decoded, made_of));
    return LDR_OK;
}

ldr_status ldr_add_components(ldr_bound_outputs *bound, const ldr_binding *binding,
                              ldr_output decoded, ldr_output_source made_of, ldr_error *error) {
    cut self;
    ldr_status status = start_cut(&self, binding, &made_of, error);
    if (status == LDR_OK)
        status = add_components(bound, &self, decoded, made_of);
    free(self.parts.items);
    return status;
}
