/* Cuts parameters out of ZeRO's flat partitions. Only the pickles are read here. */
#include "host/formats/deepspeed/zero.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/stored.h"
#include "host/formats/torch/torch.h"

#include <inttypes.h>
#include <stdlib.h>

/* A vector that lies in several places, taken from its front. */
typedef struct flat_vector {
    LDR_LIST(ldr_run) runs;
    size_t next;
    int64_t left;
    ldr_dtype dtype;
} flat_vector;

typedef struct zero_reader {
    ldr_checkpoint *checkpoint;
    const ldr_zero_set *set;
    ldr_torch_file model; /* rank 0's, which lists the parameters */
    const ldr_pickled *groups, *frozen;
    /* Trained: one per rank in stage 3, else one per group. Then, in stage 3, one per frozen. */
    flat_vector *vectors;
    size_t trained_count, vector_count;
    int64_t **paddings; /* by group and parameter; NULL if none are stated */
    LDR_LIST(ldr_run) taken;
    ldr_arena scratch;
} zero_reader;

static ldr_status disagreement(const char *path, const char *what, ldr_error *error) {
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s does not fit this ZeRO checkpoint: %s. The files may be damaged, or come "
                    "from different runs",
                    path, what);
}

static size_t entry_count(const ldr_pickled *dict) {
    return ldr_pickled_is(dict, LDR_PICKLED_DICT) ? dict->count / 2 : 0;
}

/* Ranks list their entries in one order, so the position is tried first. */
static const ldr_pickled *entry_named(const ldr_pickled *dict, size_t position, const char *name) {
    const char *key =
        position < entry_count(dict) ? ldr_pickled_text(dict->items[2 * position]) : NULL;
    return key && ldr_equal(key, name) ? dict->items[2 * position + 1]
                                       : ldr_pickled_get(dict, name);
}

static ldr_status open_file(ldr_checkpoint *checkpoint, const char *path, ldr_torch_file *file,
                            ldr_error *error) {
    ldr_source *source;
    *file = (ldr_torch_file){0};
    if (!path)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_files_open(checkpoint->files, path, &source, error));
    return ldr_torch_open(checkpoint, source, file, error);
}

/* ---- Flat vectors ---- */

static uint64_t element_bytes(ldr_dtype dtype) {
    return ldr_dtype_of(dtype)->block_bytes;
}

static ldr_status extend_vector(flat_vector *vector, ldr_torch_file *file, const ldr_pickled *value,
                                const char *name, ldr_error *error) {
    ldr_torch_tensor part;
    uint64_t bytes;
    LDR_TRY(ldr_torch_tensor_read(file, value, name, &part, error));
    if (part.ndim != 1 || (part.shape[0] > 1 && part.strides[0] != 1) ||
        ldr_dtype_of(part.dtype)->block_elements != 1 ||
        !ldr_shape_bytes(part.dtype, part.shape, 1, &bytes) ||
        (bytes > 0 && part.offset + bytes > part.end) ||
        (vector->runs.count > 0 && part.dtype != vector->dtype))
        return disagreement(file->source->path, "a partition is not a flat vector like the others",
                            error);
    vector->dtype = part.dtype;
    vector->left += part.shape[0];
    return LDR_PUSH(&vector->runs, (ldr_run){part.source, part.offset, part.shape[0]})
               ? LDR_OK
               : ldr_out_of_memory(error);
}

/* Takes `count` elements, and appends the first `kept` of them to reader->taken. */
static ldr_status take(zero_reader *reader, flat_vector *vector, int64_t count, int64_t kept,
                       ldr_error *error) {
    if (count > vector->left)
        return disagreement(reader->model.source->path,
                            "it lists more elements than the partitions hold", error);
    vector->left -= count;
    while (count > 0) {
        ldr_run *run = &vector->runs.items[vector->next];
        int64_t length = LDR_MIN(count, run->elements), used = LDR_MIN(length, kept);
        if (used > 0 && !LDR_PUSH(&reader->taken, (ldr_run){run->source, run->offset, used}))
            return ldr_out_of_memory(error);
        run->offset += (uint64_t)length * element_bytes(vector->dtype);
        run->elements -= length;
        vector->next += run->elements == 0;
        count -= length;
        kept -= used;
    }
    return LDR_OK;
}

/* ---- The ranks' files ---- */

static const ldr_pickled *optimizer_value(const ldr_torch_file *file, const char *key) {
    return ldr_pickled_get(ldr_pickled_get(file->root, "optimizer_state_dict"), key);
}

static ldr_status describe(const ldr_torch_file *file, ldr_zero_set *set, ldr_error *error) {
    const ldr_pickled *stated = optimizer_value(file, "zero_stage");
    const ldr_pickled *counts = optimizer_value(file, "partition_count");
    int64_t stage = 0, ranks = 0, count;
    if (!ldr_pickled_integer(stated, &stage))
        ldr_pickled_integer(ldr_pickled_argument(stated, 0), &stage);
    /* The bf16 optimizer partitions as stage 1 does, and does not say so. */
    if (!stated && optimizer_value(file, "single_partition_of_fp32_groups"))
        stage = 1;
    ldr_pickled_integer(counts, &ranks);
    for (size_t i = 0; ldr_pickled_integer(ldr_pickled_at(counts, i), &count); i++)
        ranks = LDR_MAX(ranks, count);
    if (stage < 1 || stage > 3 || ranks < 1 || ranks > LDR_MAX_SHARDS)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is not a ZeRO optimizer file: expected a zero_stage of 1 to 3 and a "
                        "partition_count of 1 to %d, found %" PRId64 " and %" PRId64,
                        file->source->path, LDR_MAX_SHARDS, stage, ranks);
    *set = (ldr_zero_set){.stage = (int)stage, .ranks = (int)ranks};
    return LDR_OK;
}

ldr_status ldr_zero_describe(ldr_checkpoint *checkpoint, const char *path, ldr_zero_set *set,
                             ldr_error *error) {
    ldr_torch_file file;
    size_t listed_digests = checkpoint->digests.count;
    ldr_status status = open_file(checkpoint, path, &file, error);
    if (status == LDR_OK)
        status = describe(&file, set, error);
    ldr_torch_close(&file);
    checkpoint->digests.count = listed_digests; /* the file is opened again with the others */
    return status;
}

static ldr_status read_paddings(zero_reader *reader, const ldr_torch_file *file, ldr_error *error) {
    const ldr_pickled *stated = optimizer_value(file, "param_alignment_paddings");
    if (ldr_pickled_length(stated) == 0)
        return LDR_OK;
    reader->paddings = LDR_NEW(&reader->scratch, int64_t *, reader->groups->count);
    for (size_t group = 0; reader->paddings && group < reader->groups->count; group++) {
        int expected = (int)entry_count(reader->groups->items[group]), found;
        int64_t *paddings = LDR_NEW(&reader->scratch, int64_t, (size_t)expected);
        if (!paddings)
            return ldr_out_of_memory(error);
        bool valid =
            ldr_pickled_integers(ldr_pickled_at(stated, group), paddings, expected, &found);
        for (int i = 0; i < expected; i++)
            valid = valid && paddings[i] >= 0 && found == expected;
        if (!valid)
            return disagreement(file->source->path, "expected one padding per parameter", error);
        reader->paddings[group] = paddings;
    }
    return reader->paddings ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status read_partitions(zero_reader *reader, ldr_torch_file *file, int rank,
                                  ldr_error *error) {
    bool by_rank = reader->set->stage == 3;
    const char *key = by_rank ? "fp32_flat_groups" : "single_partition_of_fp32_groups";
    const ldr_pickled *parts = optimizer_value(file, key);
    ldr_zero_set stated;
    LDR_TRY(describe(file, &stated, error));
    if (stated.stage != reader->set->stage || stated.ranks != reader->set->ranks)
        return disagreement(file->source->path, "its zero_stage or partition_count differs", error);
    if (!by_rank && ldr_pickled_length(parts) != reader->trained_count)
        return disagreement(file->source->path, "it has another number of groups", error);
    for (size_t i = 0; i < ldr_pickled_length(parts); i++)
        LDR_TRY(extend_vector(&reader->vectors[by_rank ? (size_t)rank : i], file, parts->items[i],
                              key, error));
    if (by_rank && (reader->vectors[rank].left != reader->vectors[0].left ||
                    reader->vectors[rank].dtype != reader->vectors[0].dtype))
        return disagreement(file->source->path, "its partition differs in size from rank 0's",
                            error);
    return rank == 0 && !by_rank ? read_paddings(reader, file, error) : LDR_OK;
}

static ldr_status read_fragments(zero_reader *reader, ldr_torch_file *file, int rank,
                                 ldr_error *error) {
    const ldr_pickled *fragments = ldr_pickled_get(file->root, "frozen_param_fragments");
    for (size_t i = 0; i < entry_count(reader->frozen); i++) {
        const char *name = ldr_pickled_text(reader->frozen->items[2 * i]);
        flat_vector *vector = &reader->vectors[reader->trained_count + i];
        if (!name)
            return disagreement(file->source->path, "a parameter has no name", error);
        LDR_TRY(extend_vector(vector, file, entry_named(fragments, i, name), name, error));
        if (vector->runs.items[rank].elements != vector->runs.items[0].elements)
            return disagreement(file->source->path, "a frozen fragment differs in size", error);
    }
    return LDR_OK;
}

typedef ldr_status rank_reader(zero_reader *, ldr_torch_file *, int rank, ldr_error *);

/* One at a time, so that memory does not grow with the number of ranks. */
static ldr_status read_ranks(zero_reader *reader, const char *const *paths, int first,
                             rank_reader *read, ldr_error *error) {
    ldr_status status = LDR_OK;
    for (int rank = first; status == LDR_OK && rank < reader->set->ranks; rank++) {
        ldr_torch_file file;
        status = open_file(reader->checkpoint, paths[rank], &file, error);
        if (status == LDR_OK)
            status = read(reader, &file, rank, error);
        ldr_torch_close(&file);
    }
    return status;
}

/* ---- Parameters ---- */

/* Cuts the parameter that `entry` names and shapes from `count` vectors, in equal padded parts. */
static ldr_status cut_parameter(zero_reader *reader, ldr_pickled *const *entry,
                                flat_vector *vectors, int count, bool frozen, ldr_error *error) {
    int64_t shape[LDR_MAX_AXES];
    uint64_t elements;
    ldr_stored tensor = {.name = ldr_pickled_text(entry[0]),
                         .file = reader->model.source->path,
                         .dtype = vectors[0].dtype ? vectors[0].dtype : LDR_F32,
                         .shape = shape,
                         .frozen = frozen};
    if (!tensor.name || !ldr_pickled_integers(entry[1], shape, LDR_MAX_AXES, &tensor.ndim) ||
        !ldr_shape_bytes(LDR_U8, shape, tensor.ndim, &elements))
        return disagreement(tensor.file, "a parameter has no name or no valid shape", error);
    int64_t part = (int64_t)ldr_divide_up(elements, (uint64_t)count), left = (int64_t)elements;
    reader->taken.count = 0;
    for (int i = 0; i < count; i++) {
        LDR_TRY(take(reader, &vectors[i], part, LDR_MIN(part, left), error));
        left -= LDR_MIN(part, left);
    }
    return ldr_stored_add_runs(reader->checkpoint, &tensor, reader->taken.items,
                               reader->taken.count, error);
}

static ldr_status check_used_up(const zero_reader *reader, const flat_vector *vector,
                                int64_t padding, ldr_error *error) {
    if (vector->left <= padding)
        return LDR_OK;
    return disagreement(reader->model.source->path,
                        "it lists fewer elements than the partitions hold", error);
}

static ldr_status add_trained(zero_reader *reader, ldr_error *error) {
    int ranks = reader->set->ranks;
    bool by_rank = reader->set->stage == 3;
    for (size_t group = 0; group < reader->groups->count; group++) {
        const ldr_pickled *shapes = reader->groups->items[group];
        flat_vector *vector = &reader->vectors[by_rank ? 0 : group];
        for (size_t i = 0; i < entry_count(shapes); i++) {
            LDR_TRY(cut_parameter(reader, &shapes->items[2 * i], vector, by_rank ? ranks : 1, false,
                                  error));
            if (reader->paddings)
                LDR_TRY(take(reader, vector, reader->paddings[group][i], 0, error));
        }
        /* Stages 1 and 2 pad a group to a multiple of twice the ranks. */
        if (!by_rank)
            LDR_TRY(check_used_up(reader, vector, 2 * ranks - 1, error));
    }
    return by_rank ? check_used_up(reader, &reader->vectors[0], 0, error) : LDR_OK;
}

static ldr_status add_frozen(zero_reader *reader, ldr_error *error) {
    const ldr_pickled *whole = ldr_pickled_get(reader->model.root, "frozen_param_fragments");
    if (entry_count(whole) == 0)
        whole = ldr_pickled_get(reader->model.root, "module");
    for (size_t i = 0; i < entry_count(reader->frozen); i++) {
        ldr_stored identity = {.name = ldr_pickled_text(reader->frozen->items[2 * i]),
                               .frozen = true};
        if (!identity.name)
            return disagreement(reader->model.source->path, "a parameter has no name", error);
        if (reader->set->stage < 3) {
            LDR_TRY(ldr_torch_tensor_add(&reader->model, entry_named(whole, i, identity.name),
                                         identity, error));
            continue;
        }
        flat_vector *vector = &reader->vectors[reader->trained_count + i];
        LDR_TRY(cut_parameter(reader, &reader->frozen->items[2 * i], vector, 1, true, error));
        LDR_TRY(check_used_up(reader, vector, reader->set->ranks - 1, error));
    }
    return LDR_OK;
}

/* An alias shares its owner's pieces. */
static ldr_status add_shared(zero_reader *reader, ldr_error *error) {
    const ldr_pickled *shared = ldr_pickled_get(reader->model.root, "shared_params");
    for (size_t i = 0; i < entry_count(shared); i++) {
        const char *alias = ldr_pickled_text(shared->items[2 * i]);
        const char *owner = ldr_pickled_text(shared->items[2 * i + 1]);
        if (!alias || !owner)
            return disagreement(reader->model.source->path, "a parameter has no name", error);
        const ldr_stored *as_alias = ldr_checkpoint_find(reader->checkpoint, alias, 0);
        const ldr_stored *as_owner = ldr_checkpoint_find(reader->checkpoint, owner, 0);
        if (!as_alias == !as_owner)
            continue;
        ldr_stored tensor = as_owner ? *as_owner : *as_alias;
        tensor.name = as_owner ? alias : owner;
        LDR_TRY(ldr_stored_add(reader->checkpoint, &tensor, error));
    }
    return LDR_OK;
}

/* What else the module holds is not trained: buffers, and early releases' frozen parameters. */
static ldr_status add_untrained(zero_reader *reader, ldr_error *error) {
    const ldr_pickled *module = ldr_pickled_get(reader->model.root, "module");
    for (size_t i = 0; i < entry_count(module); i++) {
        ldr_stored identity = {.name = ldr_pickled_text(module->items[2 * i]), .frozen = true};
        if (identity.name && ldr_torch_is_tensor(module->items[2 * i + 1]) &&
            !ldr_checkpoint_find(reader->checkpoint, identity.name, 0))
            LDR_TRY(
                ldr_torch_tensor_add(&reader->model, module->items[2 * i + 1], identity, error));
    }
    return LDR_OK;
}

static ldr_status read_model(zero_reader *reader, ldr_error *error) {
    const ldr_zero_set *set = reader->set;
    LDR_TRY(open_file(reader->checkpoint, set->model_paths[0], &reader->model, error));
    const ldr_pickled *root = reader->model.root;
    reader->groups = ldr_pickled_get(root, "param_shapes");
    reader->frozen = ldr_pickled_get(root, "frozen_param_shapes");
    if (ldr_pickled_length(reader->groups) == 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: param_shapes is missing. If an early DeepSpeed wrote it, convert it "
                        "with the zero_to_fp32.py beside it",
                        set->model_paths[0]);
    if (ldr_pickled_length(ldr_pickled_get(root, "ds_autoep_layers")) > 0 ||
        ldr_pickled_length(ldr_pickled_get(root, "autoep_layers")) > 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s was saved with expert parallelism, which is not supported. Convert it "
                        "with ds_to_universal.py",
                        set->model_paths[0]);
    reader->trained_count = set->stage == 3 ? (size_t)set->ranks : reader->groups->count;
    size_t count = reader->trained_count + entry_count(reader->frozen);
    if (count > LDR_MAX_TENSORS)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: too many tensors; the limit is %d",
                        set->model_paths[0], LDR_MAX_TENSORS);
    reader->vectors = LDR_NEW(&reader->scratch, flat_vector, count);
    if (!reader->vectors)
        return ldr_out_of_memory(error);
    reader->vector_count = count;
    return LDR_OK;
}

static ldr_status rebuild(zero_reader *reader, ldr_error *error) {
    const ldr_zero_set *set = reader->set;
    LDR_TRY(read_model(reader, error));
    LDR_TRY(read_ranks(reader, set->optimizer_paths, 0, read_partitions, error));
    if (set->stage == 3 && entry_count(reader->frozen) > 0) {
        LDR_TRY(read_fragments(reader, &reader->model, 0, error));
        LDR_TRY(read_ranks(reader, set->model_paths, 1, read_fragments, error));
    }
    LDR_TRY(add_trained(reader, error));
    LDR_TRY(add_frozen(reader, error));
    LDR_TRY(add_shared(reader, error));
    return add_untrained(reader, error);
}

ldr_status ldr_zero_rebuild(ldr_checkpoint *checkpoint, const ldr_zero_set *set, ldr_error *error) {
    zero_reader reader = {.checkpoint = checkpoint, .set = set};
    ldr_status status = rebuild(&reader, error);
    for (size_t i = 0; i < reader.vector_count; i++)
        free(reader.vectors[i].runs.items);
    free(reader.taken.items);
    ldr_arena_free(&reader.scratch);
    ldr_torch_close(&reader.model);
    return status;
}
