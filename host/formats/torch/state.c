/* Names the tensors in a saved object by the keys and positions that lead to them. */
#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/torch/torch.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct state_walk {
    ldr_torch_file *file;
    int shard;
    const char *weights_prefix;
    const ldr_warnings *warnings;
    uint64_t steps, bytes_left;
    size_t skipped;
    char name[LDR_MAX_STORED_NAME_BYTES + 1];
} state_walk;

static bool is_container(const ldr_pickled *value) {
    return value->kind == LDR_PICKLED_DICT || ldr_pickled_length(value) > 0;
}

/* The slots of a container that hold its values: every one, or every second. */
static size_t slot_step(const ldr_pickled *container) {
    return container->kind == LDR_PICKLED_DICT ? 2 : 1;
}

/* What count_tensors found. A container's note is that count plus one. */
static uint32_t tensors_in(const ldr_pickled *value) {
    if (is_container(value))
        return value->note > 0 ? value->note - 1 : 0;
    return ldr_torch_is_tensor(value);
}

static ldr_status check_depth(const state_walk *walk, int depth, ldr_error *error) {
    if (depth <= LDR_MAX_PICKLE_NESTING)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL, "%s is nested too deeply; the limit is %d levels",
                    walk->file->source->path, LDR_MAX_PICKLE_NESTING);
}

/* Visits each container once, so that a few bytes of shared references that stand for billions of
 * values are refused, or passed over, at once. */
static ldr_status count_tensors(const state_walk *walk, ldr_pickled *value, int depth,
                                ldr_error *error) {
    if (!is_container(value) || value->note > 0 || value->visiting)
        return LDR_OK;
    LDR_TRY(check_depth(walk, depth, error));
    uint32_t count = 0;
    value->visiting = true;
    for (size_t step = slot_step(value), i = step - 1; i < value->count; i += step) {
        LDR_TRY(count_tensors(walk, value->items[i], depth + 1, error));
        count += tensors_in(value->items[i]);
        if (count > LDR_MAX_TENSORS)
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s expands to too many tensors; the limit is %d",
                            walk->file->source->path, LDR_MAX_TENSORS);
    }
    value->visiting = false;
    value->note = count + 1;
    return LDR_OK;
}

/* Follows the keys that trainers keep the weights under. NULL when memory runs out. */
static const char *find_weights_prefix(ldr_arena *arena, const ldr_pickled *value) {
    static const char *const keys[] = {"state_dict", "model_state_dict", "model", "module"};
    enum { MOST_LEVELS = 4 };
    const char *prefix = "";
    for (int level = 0; prefix && value && level < MOST_LEVELS; level++) {
        const ldr_pickled *outer = value;
        value = NULL;
        for (size_t i = 0; !value && i < LDR_COUNT(keys); i++) {
            const ldr_pickled *inner = ldr_pickled_get(outer, keys[i]);
            if (ldr_pickled_is(inner, LDR_PICKLED_DICT) && inner != outer &&
                tensors_in(inner) > 0) {
                value = inner;
                prefix = ldr_arena_format(arena, "%s%s.", prefix, keys[i]);
            }
        }
    }
    return prefix;
}

static ldr_status add_tensor(state_walk *walk, const ldr_pickled *value, const char *name,
                             ldr_error *error) {
    ldr_checkpoint *checkpoint = walk->file->checkpoint;
    const char *path = walk->file->source->path, *kind = ldr_torch_unsupported(value);
    if (kind && !ldr_starts_with(name, walk->weights_prefix)) {
        if (walk->skipped++ == 0)
            ldr_warn(walk->warnings, "%s: %s is %s; it is skipped, with any like it", path, name,
                     kind);
        return LDR_OK;
    }
    LDR_TRY(ldr_torch_tensor_add(walk->file, value,
                                 (ldr_stored){.name = name, .shard = walk->shard}, error));
    const ldr_stored *added = &checkpoint->tensors.items[checkpoint->tensors.count - 1];
    uint64_t bytes = 0;
    ldr_shape_bytes(added->dtype, added->shape, added->ndim, &bytes);
    if (bytes > walk->bytes_left)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: with %s %s, its views expand past the limit of %d times the file's "
                        "size. Save them .contiguous()",
                        path, name, ldr_shape_text(added->shape, added->ndim).text,
                        LDR_MAX_VIEW_EXPANSION);
    walk->bytes_left -= bytes;
    return LDR_OK;
}

/* Writes the name of the value in `slot` at walk->name + *length, and advances *length. A key that
 * is no text, integer or constant gives way to its position. */
static ldr_status append_key(state_walk *walk, const ldr_pickled *container, size_t slot, int depth,
                             size_t *length, ldr_error *error) {
    const ldr_pickled *key =
        container->kind == LDR_PICKLED_DICT ? container->items[slot - 1] : NULL;
    const char *text = ldr_pickled_text(key), *dot = depth > 0 ? "." : "";
    int64_t number = (int64_t)(slot / slot_step(container));
    if (ldr_pickled_is(key, LDR_PICKLED_NONE))
        text = "None";
    if (key && key->kind == LDR_PICKLED_BOOL)
        text = key->integer ? "True" : "False";
    ldr_pickled_integer(key, &number);
    size_t room = sizeof walk->name - *length;
    int added = text ? snprintf(walk->name + *length, room, "%s%s", dot, text)
                     : snprintf(walk->name + *length, room, "%s%" PRId64, dot, number);
    if ((size_t)added >= room || (!text && ldr_pickled_is(key, LDR_PICKLED_TEXT)))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: a tensor's name holds a NUL or passes the limit of %d bytes: %.100s",
                        walk->file->source->path, LDR_MAX_STORED_NAME_BYTES, walk->name);
    *length += (size_t)added;
    return LDR_OK;
}

static ldr_status add_tensors(state_walk *walk, ldr_pickled *value, int depth, size_t name_length,
                              ldr_error *error) {
    if (!is_container(value))
        return add_tensor(walk, value, depth > 0 ? walk->name : "tensor", error);
    LDR_TRY(check_depth(walk, depth, error));
    /* The count leaves out paths that turn back on themselves, so this walk needs its own bound. */
    walk->steps += value->count;
    if (walk->steps > LDR_MAX_PICKLE_STEPS)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s expands to too many values through shared references; the limit is %d",
                        walk->file->source->path, LDR_MAX_PICKLE_STEPS);
    value->visiting = true;
    for (size_t step = slot_step(value), i = step - 1; i < value->count; i += step) {
        size_t length = name_length;
        if (value->items[i]->visiting || tensors_in(value->items[i]) == 0)
            continue;
        LDR_TRY(append_key(walk, value, i, depth, &length, error));
        LDR_TRY(add_tensors(walk, value->items[i], depth + 1, length, error));
    }
    value->visiting = false;
    return LDR_OK;
}

static ldr_status refuse_hidden_tensors(const ldr_torch_file *file, ldr_error *error) {
    const char *type = ldr_pickled_name(file->root);
    if (file->pickle.references.count == 0 && is_container(file->root))
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s holds no tensors outside Python objects%s%s, and those are never rebuilt. "
                    "Save the weights with torch.save(model.state_dict(), path)",
                    file->source->path, type ? " such as " : "", type ? type : "");
}

static ldr_status add_object(state_walk *walk, ldr_error *error) {
    ldr_torch_file *file = walk->file;
    ldr_checkpoint *checkpoint = file->checkpoint;
    LDR_TRY(count_tensors(walk, file->root, 0, error));
    if (tensors_in(file->root) == 0)
        return refuse_hidden_tensors(file, error);
    walk->weights_prefix = find_weights_prefix(&checkpoint->arena, file->root);
    if (!walk->weights_prefix)
        return ldr_out_of_memory(error);
    if (checkpoint->tensors.count > 0 &&
        !ldr_equal(walk->weights_prefix, checkpoint->weights_prefix))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s nests its weights under \"%s\", but %s under \"%s\". The files may "
                        "belong to different checkpoints",
                        file->source->path, walk->weights_prefix, checkpoint->tensors.items[0].file,
                        checkpoint->weights_prefix);
    checkpoint->weights_prefix = walk->weights_prefix;
    return add_tensors(walk, file->root, 0, 0, error);
}

ldr_status ldr_torch_add(ldr_checkpoint *checkpoint, const ldr_source *source, int shard,
                         const ldr_warnings *warnings, ldr_error *error) {
    ldr_torch_file file;
    state_walk walk = {.file = &file, .shard = shard, .warnings = warnings};
    walk.bytes_left = LDR_GIB + LDR_MAX_VIEW_EXPANSION * LDR_MIN(source->size, LDR_MAX_BYTES / 2);
    ldr_status status = ldr_torch_open(checkpoint, source, &file, error);
    if (status == LDR_OK)
        status = add_object(&walk, error);
    ldr_torch_close(&file);
    return status;
}
