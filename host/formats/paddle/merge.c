/* Joins the slices that Paddle's ranks saved into whole tensors, as pieces: nothing is copied. */
#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/export_set.h"
#include "host/formats/limits.h"
#include "host/formats/paddle/paddle.h"
#include "host/formats/stored.h"
#include "host/formats/torch/pickle.h"

#include <stdlib.h>

enum { MAX_MESH_AXES = 8 };

/* One entry of a .pdattr. */
typedef struct distribution {
    const char *name, *file;
    int64_t mesh[MAX_MESH_AXES];
    int64_t mapping[LDR_MAX_AXES];
    int mesh_axes, axes, size;
    const int64_t *group;
} distribution;

typedef struct merger {
    ldr_checkpoint *checkpoint;
    ldr_checkpoint slices; /* every rank's arrays, with the rank as the shard */
    ldr_map distributions; /* by name */
    ldr_map members;       /* by name and rank: whose .pdattr has that entry */
    int64_t *group;        /* room for LDR_MAX_RANKS */
    int rank_count;        /* one more than the highest rank that any file mentions */
    LDR_LIST(ldr_piece) pieces;
    ldr_error *error;
} merger;

/* The mesh has as many places as the group has ranks, and each of its axes splits at most one. */
static bool is_possible(const distribution *entry) {
    int64_t places = 1;
    unsigned used = 0;
    for (int i = 0; i < entry->mesh_axes; i++)
        if (entry->mesh[i] < 1 || !ldr_multiply(places, entry->mesh[i], &places))
            return false;
    for (int i = 0; i < entry->axes; i++) {
        int64_t axis = entry->mapping[i];
        if (axis < -1 || axis >= entry->mesh_axes || (axis >= 0 && used >> axis & 1))
            return false;
        used |= axis >= 0 ? 1U << axis : 0;
    }
    uint8_t seen[LDR_MAX_RANKS / 8] = {0};
    for (int i = 0; i < entry->size; i++) {
        int64_t rank = entry->group[i];
        if (rank < 0 || rank >= LDR_MAX_RANKS || seen[rank / 8] >> rank % 8 & 1)
            return false;
        seen[rank / 8] |= 1U << rank % 8;
    }
    return places == entry->size;
}

static bool is_same(const distribution *a, const distribution *b) {
    return a->mesh_axes == b->mesh_axes && a->axes == b->axes && a->size == b->size &&
           memcmp(a->mesh, b->mesh, sizeof a->mesh) == 0 &&
           memcmp(a->mapping, b->mapping, sizeof a->mapping) == 0 &&
           memcmp(a->group, b->group, (size_t)a->size * sizeof *a->group) == 0;
}

static ldr_status keep_distribution(merger *self, distribution *entry) {
    ldr_arena *arena = &self->slices.arena;
    for (int i = 0; i < entry->size; i++)
        self->rank_count = LDR_MAX(self->rank_count, (int)entry->group[i] + 1);
    self->slices.piece_count += (uint64_t)entry->size;
    if (self->slices.piece_count > LDR_MAX_PIECES)
        return ldr_fail(self->error, LDR_ERROR_MODEL, "%s passes the limit of %d slices",
                        entry->file, LDR_MAX_PIECES);
    entry->group = ldr_arena_copy(arena, entry->group, (size_t)entry->size, sizeof *entry->group);
    const distribution *kept = ldr_arena_copy(arena, entry, 1, sizeof *entry);
    if (!entry->group || !kept || !ldr_map_put(&self->distributions, entry->name, 0, kept))
        return ldr_out_of_memory(self->error);
    return LDR_OK;
}

static ldr_status add_distribution(merger *self, const ldr_stored *slice, const char *file,
                                   const ldr_pickled *value) {
    distribution entry = {.name = slice->name, .file = file, .group = self->group};
    bool in_group = false;
    bool read = ldr_pickled_integers(ldr_pickled_get(value, "process_shape"), entry.mesh,
                                     MAX_MESH_AXES, &entry.mesh_axes) &&
                ldr_pickled_integers(ldr_pickled_get(value, "dims_mapping"), entry.mapping,
                                     LDR_MAX_AXES, &entry.axes) &&
                ldr_pickled_integers(ldr_pickled_get(value, "process_group"), self->group,
                                     LDR_MAX_RANKS, &entry.size);
    for (int i = 0; read && i < entry.size; i++)
        in_group |= entry.group[i] == slice->shard;
    if (!in_group || entry.axes != slice->ndim || !is_possible(&entry))
        return ldr_fail(self->error, LDR_ERROR_MODEL,
                        "%s is damaged: %s needs a process_shape, a process_group of that size "
                        "that includes rank %d, and a dims_mapping onto it for %d axes",
                        file, slice->name, slice->shard, slice->ndim);
    if (!ldr_map_put(&self->members, slice->name, slice->shard, self))
        return ldr_out_of_memory(self->error);
    const distribution *earlier = ldr_map_get(&self->distributions, slice->name, 0);
    if (!earlier)
        return keep_distribution(self, &entry);
    if (is_same(earlier, &entry))
        return LDR_OK;
    return ldr_fail(self->error, LDR_ERROR_MODEL,
                    "%s and %s disagree on how %s is split: they come from different saves, or two "
                    "stages use that name",
                    earlier->file, file, slice->name);
}

static ldr_status add_distributions(merger *self, const ldr_pickled *root, const char *file,
                                    int rank) {
    if (!ldr_pickled_is(root, LDR_PICKLED_DICT))
        return ldr_fail(self->error, LDR_ERROR_MODEL,
                        "%s is damaged: it should hold a dictionary of parameters", file);
    for (size_t i = 0; i + 1 < root->count; i += 2) {
        const char *name = ldr_pickled_text(root->items[i]);
        const ldr_stored *slice = name ? ldr_checkpoint_find(&self->slices, name, rank) : NULL;
        if (!slice)
            return ldr_fail(self->error, LDR_ERROR_MODEL,
                            "%s lists %s, which is missing from that rank's " LDR_PADDLE_PARAMETERS,
                            file, name ? name : "a key that is no name");
        LDR_TRY(add_distribution(self, slice, file, root->items[i + 1]));
    }
    return LDR_OK;
}

static ldr_status add_rank(merger *self, const char *prefix, int rank,
                           const ldr_warnings *warnings) {
    ldr_source *parameters, *attributes;
    LDR_TRY(ldr_paddle_open_file(self->checkpoint, prefix, rank, LDR_PADDLE_PARAMETERS, &parameters,
                                 self->error));
    LDR_TRY(ldr_paddle_open_file(self->checkpoint, prefix, rank, LDR_PADDLE_ATTRIBUTES, &attributes,
                                 self->error));
    LDR_TRY(ldr_paddle_add_file(&self->slices, parameters, rank, NULL, warnings, self->error));
    self->rank_count = LDR_MAX(self->rank_count, rank + 1);
    ldr_pickle pickle = {0};
    ldr_pickled *root = NULL;
    ldr_cursor cursor;
    ldr_cursor_start(&cursor, attributes, 0, attributes->size);
    ldr_status status = ldr_pickle_read(&pickle, &cursor, &root, self->error);
    if (status == LDR_OK)
        status = add_distributions(self, root, attributes->path, rank);
    ldr_pickle_free(&pickle);
    return status;
}

/* Where the slice at that place of the mesh starts. False if it repeats an earlier one. */
static bool find_origin(const distribution *entry, int place, const ldr_stored *slice,
                        int64_t *origin) {
    int64_t position[MAX_MESH_AXES], rest = place, unexplained = 0;
    for (int i = entry->mesh_axes; i-- > 0; rest /= entry->mesh[i]) {
        position[i] = rest % entry->mesh[i];
        unexplained += position[i];
    }
    for (int i = 0; i < entry->axes; i++) {
        int64_t block = entry->mapping[i] < 0 ? 0 : position[entry->mapping[i]];
        origin[i] = block * slice->shape[i];
        unexplained -= block;
    }
    return unexplained == 0;
}

/* A slice's rows stay neighbours only within the innermost of the leading axes that is split. */
static ldr_status place_piece(merger *self, const ldr_stored *whole, const ldr_stored *slice,
                              const int64_t *origin, ldr_piece piece) {
    int leading = whole->ndim == 1 ? 1 : whole->ndim - 1;
    int64_t run = 1, element = ldr_dtype_of(whole->dtype)->block_bytes;
    for (int i = leading; i-- > 0;) {
        run *= slice->shape[i];
        if (slice->shape[i] != whole->shape[i])
            break;
    }
    while (piece.rows > 0 && run > 0) {
        ldr_piece placed = piece;
        placed.rows = LDR_MIN(piece.rows, run - piece.row % run);
        placed.column += whole->ndim > 1 ? origin[whole->ndim - 1] : 0;
        placed.row = 0;
        int64_t rest = piece.row, step = 1;
        for (int i = leading; i-- > 0; rest /= slice->shape[i], step *= whole->shape[i])
            placed.row += (rest % slice->shape[i] + origin[i]) * step;
        if (++self->checkpoint->piece_count > LDR_MAX_PIECES)
            return ldr_fail(self->error, LDR_ERROR_MODEL,
                            "%s: with %s, the tensors are scattered over more than the limit of %d "
                            "pieces",
                            slice->file, slice->name, LDR_MAX_PIECES);
        if (!LDR_PUSH(&self->pieces, placed))
            return ldr_out_of_memory(self->error);
        piece.row += placed.rows;
        piece.rows -= placed.rows;
        piece.offset += (uint64_t)(placed.rows * piece.strides.row * element);
    }
    return LDR_OK;
}

static ldr_status check_slice(const merger *self, const ldr_stored *first, const ldr_stored *slice,
                              int rank) {
    if (!slice)
        return ldr_fail(self->error, LDR_ERROR_MODEL,
                        "%s is missing from rank %d of %s, which is in its process_group",
                        first->name, rank, self->checkpoint->path);
    if (slice->dtype == first->dtype && slice->ndim == first->ndim &&
        memcmp(slice->shape, first->shape, (size_t)first->ndim * sizeof *first->shape) == 0)
        return LDR_OK;
    return ldr_fail(self->error, LDR_ERROR_MODEL,
                    "the slices of %s must be equal, but it is %s %s in %s and %s %s in %s",
                    first->name, ldr_dtype_of(first->dtype)->name,
                    ldr_shape_text(first->shape, first->ndim).text, first->file,
                    ldr_dtype_of(slice->dtype)->name,
                    ldr_shape_text(slice->shape, slice->ndim).text, slice->file);
}

static ldr_status add_whole(merger *self, const ldr_stored *first, const distribution *entry) {
    int64_t shape[LDR_MAX_AXES] = {0}, origin[LDR_MAX_AXES] = {0};
    ldr_stored whole = *first;
    whole.shard = 0;
    whole.shape = shape;
    uint64_t bytes;
    bool fits = true;
    for (int i = 0; i < whole.ndim; i++)
        fits &= ldr_multiply(first->shape[i],
                             entry->mapping[i] < 0 ? 1 : entry->mesh[entry->mapping[i]], &shape[i]);
    if (!fits || !ldr_shape_bytes(whole.dtype, shape, whole.ndim, &bytes))
        return ldr_fail(self->error, LDR_ERROR_MODEL, "%s is damaged: %s is impossibly large",
                        entry->file, whole.name);
    self->pieces.count = 0;
    for (int place = 0; place < entry->size; place++) {
        int rank = (int)entry->group[place];
        const ldr_stored *slice = ldr_checkpoint_find(&self->slices, whole.name, rank);
        LDR_TRY(check_slice(self, first, slice, rank));
        if (!find_origin(entry, place, slice, origin))
            continue;
        for (size_t i = 0; i < slice->piece_count; i++)
            LDR_TRY(place_piece(self, &whole, slice, origin, slice->pieces[i]));
    }
    whole.piece_count = self->pieces.count;
    whole.pieces = ldr_arena_copy(&self->checkpoint->arena, self->pieces.items, self->pieces.count,
                                  sizeof(ldr_piece));
    if (!whole.pieces)
        return ldr_out_of_memory(self->error);
    return ldr_stored_add(self->checkpoint, &whole, self->error);
}

static ldr_status merge(merger *self, const char *prefix, const bool *present,
                        const ldr_warnings *warnings) {
    for (int rank = 0; rank < LDR_MAX_RANKS; rank++)
        if (present[rank])
            LDR_TRY(add_rank(self, prefix, rank, warnings));
    LDR_TRY(
        ldr_require_all(self->checkpoint->path, "rank", present, self->rank_count, 0, self->error));
    for (size_t i = 0; i < self->slices.tensors.count; i++) {
        const ldr_stored *slice = &self->slices.tensors.items[i];
        if (!ldr_map_get(&self->members, slice->name, slice->shard))
            return ldr_fail(self->error, LDR_ERROR_MODEL,
                            "%s holds %s, which is missing from that rank's " LDR_PADDLE_ATTRIBUTES,
                            slice->file, slice->name);
        if (!ldr_checkpoint_find(self->checkpoint, slice->name, 0))
            LDR_TRY(add_whole(self, slice, ldr_map_get(&self->distributions, slice->name, 0)));
    }
    return LDR_OK;
}

ldr_status ldr_paddle_merge(ldr_checkpoint *checkpoint, const char *prefix, const bool *present,
                            const ldr_warnings *warnings, ldr_error *error) {
    merger self = {.checkpoint = checkpoint, .slices.files = checkpoint->files, .error = error};
    self.group = LDR_NEW(&self.slices.arena, int64_t, LDR_MAX_RANKS);
    ldr_status status =
        self.group ? merge(&self, prefix, present, warnings) : ldr_out_of_memory(error);
    free(self.pieces.items);
    ldr_map_free(&self.distributions);
    ldr_map_free(&self.members);
    ldr_checkpoint_close(&self.slices);
    return status;
}
