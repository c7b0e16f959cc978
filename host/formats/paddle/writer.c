/* An export as Paddle's files for auto-parallel inference, with our name map beside each rank's. */
#include "host/formats/paddle/paddle.h"

#include "host/base/text.h"
#include "host/formats/export_record.h"
#include "host/formats/limits.h"
#include "host/formats/paddle/pickler.h"
#include "host/formats/paddle/writer.h"

#include <stdlib.h>

/* In the order of publishing: parameters without their map would load, as raw. */
enum { MAP_FILE, ATTRIBUTES_FILE, PARAMETERS_FILE, FILES_PER_RANK };

static ldr_status split_prefix(ldr_writer *writer, ldr_error *error) {
    ldr_staging *staging = &writer->staging;
    const char *out = writer->out, *name = ldr_path_name(out);
    bool is_folder = !name[0] || ldr_equal(name, ".") || ldr_equal(name, "..");
    if (!is_folder && name[0] == '.')
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "the prefix %s would hide Paddle's files; give one without a leading dot",
                        name);
    const char *folder = is_folder ? out : ldr_path_parent(&staging->arena, out);
    writer->prefix = is_folder ? LDR_PADDLE_DEFAULT_PREFIX : name;
    writer->pending = ldr_arena_format(&staging->arena, LDR_PENDING_FOLDER "-%s", writer->prefix);
    writer->kept = ldr_arena_format(&staging->arena, LDR_KEPT_FOLDER "-%s", writer->prefix);
    staging->folder = folder;
    return folder && writer->pending && writer->kept ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status check_job(const ldr_writer *writer, ldr_error *error) {
    const ldr_outputs *outputs = writer->outputs;
    int ranks = outputs->tp * outputs->pp, dp = writer->settings->dp;
    if ((int64_t)ranks * dp > LDR_MAX_RANKS)
        return ldr_fail(error, LDR_ERROR_USAGE, "tp * pp * dp passes the limit of %d ranks",
                        LDR_MAX_RANKS);
    if (outputs->rank >= ranks * dp)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "rank %d is not among the %d ranks of tp %d, pp %d and dp %d. Paddle's "
                        "files list every rank, so give --dp the number of replicas",
                        outputs->rank, ranks * dp, outputs->tp, outputs->pp, dp);
    if (outputs->layout != LDR_LAYOUT_PARTS && ranks > 1)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "ranks in the %s layout cannot be written as Paddle's files, whose merge "
                        "would mix up fused projections. Export from the model's files instead",
                        ldr_layout_name(outputs->layout));
    for (size_t i = 0; i < writer->slot_count; i++) {
        const ldr_output *output = writer->slots[i].output;
        if (!ldr_paddle_dtype_code(output->dtype))
            return ldr_fail(error, LDR_ERROR_MODEL, "%s is %s, which Paddle's files cannot hold",
                            output->name, ldr_dtype_of(output->dtype)->name);
    }
    return LDR_OK;
}

/* Writes what the pickler holds to that file of every replica, and empties it. */
static ldr_status drain(const ldr_writer *writer, ldr_pickler *pickler, size_t file,
                        uint64_t offset, ldr_error *error) {
    if (pickler->failed)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < writer->replicas; i++)
        LDR_TRY(ldr_staging_write(&writer->staging, file + i * writer->replica_stride, offset,
                                  pickler->bytes.items, pickler->bytes.count, error));
    pickler->bytes.count = 0;
    return LDR_OK;
}

static void put_name_table(ldr_pickler *pickler, const ldr_group *group) {
    ldr_pickler_text(pickler, LDR_PADDLE_NAME_TABLE);
    ldr_pickler_dictionary(pickler);
    for (size_t i = 0; i < group->count; i++) {
        ldr_pickler_text(pickler, group->slots[i].stored_name);
        ldr_pickler_text(pickler, group->slots[i].stored_name);
        ldr_pickler_end_entry(pickler);
    }
    ldr_pickler_end_entry(pickler);
}

/* The pickle around a rank's tensors: it gives the slots their places and *size, and is written if
 * `write` is set. */
static ldr_status frame_parameters(const ldr_writer *writer, const ldr_group *group,
                                   ldr_pickler *pickler, bool write, uint64_t *size,
                                   ldr_error *error) {
    size_t file = group->file + PARAMETERS_FILE;
    uint64_t offset = 0;
    pickler->bytes.count = 0;
    ldr_pickler_begin(pickler);
    ldr_pickler_dictionary(pickler);
    for (size_t i = 0; i < group->count; i++) {
        ldr_file_entry *slot = &group->slots[i];
        const ldr_output *output = slot->output;
        ldr_pickler_text(pickler, slot->stored_name);
        ldr_pickler_array(pickler, ldr_paddle_dtype_code(output->dtype), output->shape,
                          output->ndim, output->bytes, offset);
        slot->file = file;
        slot->offset = offset + pickler->bytes.count;
        if (write)
            LDR_TRY(drain(writer, pickler, file, offset, error));
        pickler->bytes.count = 0;
        offset = slot->offset + output->bytes;
        ldr_pickler_end_array(pickler);
        ldr_pickler_end_entry(pickler);
    }
    put_name_table(pickler, group);
    ldr_pickler_stop(pickler);
    *size = offset + pickler->bytes.count;
    if (pickler->failed)
        return ldr_out_of_memory(error);
    return write ? drain(writer, pickler, file, offset, error) : LDR_OK;
}

static int replica_rank(const ldr_writer *writer, const ldr_group *group, size_t replica) {
    return group->rank + (int)(replica * writer->groups.count);
}

static ldr_status declare_files(ldr_writer *writer, ldr_pickler *pickler, ldr_error *error) {
    static const char *const suffixes[FILES_PER_RANK] = {LDR_PADDLE_MAP, LDR_PADDLE_ATTRIBUTES,
                                                         LDR_PADDLE_PARAMETERS};
    for (size_t i = 0; i < writer->replicas * writer->groups.count; i++) {
        ldr_group *group = &writer->groups.items[i % writer->groups.count];
        int rank = replica_rank(writer, group, i / writer->groups.count);
        uint64_t size;
        group->file = i % writer->groups.count * FILES_PER_RANK;
        LDR_TRY(frame_parameters(writer, group, pickler, false, &size, error));
        for (int kind = 0; kind < FILES_PER_RANK; kind++) {
            const char *name = ldr_arena_format(&writer->staging.arena, "%s_dist%d%s",
                                                writer->prefix, rank, suffixes[kind]);
            LDR_TRY(
                ldr_staging_add(&writer->staging, name, kind == PARAMETERS_FILE ? size : 0, error));
        }
    }
    return LDR_OK;
}

static ldr_status lay_out(ldr_writer *writer, ldr_error *error) {
    LDR_TRY(split_prefix(writer, error));
    LDR_TRY(check_job(writer, error));
    if (writer->outputs->layout == LDR_LAYOUT_PARTS)
        LDR_TRY(ldr_paddle_name_slots(writer, error));
    writer->replicas = writer->outputs->rank < 0 ? (size_t)writer->settings->dp : 1;
    writer->replica_stride = writer->groups.count * FILES_PER_RANK;
    ldr_pickler pickler = {0};
    ldr_status status = declare_files(writer, &pickler, error);
    free(pickler.bytes.items);
    return status;
}

static void put_list_entry(ldr_pickler *pickler, const char *key, const int64_t *integers,
                           size_t count) {
    ldr_pickler_text(pickler, key);
    ldr_pickler_list(pickler, integers, count);
    ldr_pickler_end_entry(pickler);
}

/* `ranks` has room for tp * dp. */
static void put_attributes(const ldr_writer *writer, const ldr_group *group, int64_t *ranks,
                           ldr_pickler *pickler) {
    int64_t tp = writer->outputs->tp, pp = writer->outputs->pp;
    int64_t dp = writer->settings->dp, stage = group->rank / tp % pp;
    for (int64_t i = 0; i < dp * tp; i++)
        ranks[i] = i / tp * pp * tp + stage * tp + i % tp;
    ldr_pickler_begin(pickler);
    ldr_pickler_dictionary(pickler);
    for (size_t i = 0; i < group->count; i++) {
        const ldr_output *output = group->slots[i].output;
        int64_t mapping[LDR_MAX_AXES];
        for (int axis = 0; axis < output->ndim; axis++)
            mapping[axis] = tp > 1 && axis == output->split_axis ? 1 : -1;
        ldr_pickler_text(pickler, group->slots[i].stored_name);
        ldr_pickler_dictionary(pickler);
        put_list_entry(pickler, "process_shape", (const int64_t[]){dp, tp},
                       dp * tp * pp > 1 ? 2 : 1);
        put_list_entry(pickler, "process_group", ranks, (size_t)(dp * tp));
        put_list_entry(pickler, "dims_mapping", mapping, (size_t)output->ndim);
        ldr_pickler_end_entry(pickler);
    }
    ldr_pickler_stop(pickler);
}

static json_t *make_map(const ldr_writer *writer, const ldr_group *group) {
    json_t *names = json_object(), *record = ldr_group_record(writer, group, json_object()),
           *map = NULL;
    bool done = names && record;
    for (size_t i = 0; done && i < group->count; i++)
        done = json_object_set_new(names, group->slots[i].stored_name,
                                   json_string(group->slots[i].output->name)) == 0;
    if (done)
        map = json_pack("{sO sO}", "names", names, "metadata", record);
    json_decref(names);
    json_decref(record);
    return map;
}

static ldr_status finish_rank(ldr_writer *writer, const ldr_group *group, int64_t *ranks,
                              ldr_pickler *pickler, ldr_error *error) {
    uint64_t size;
    LDR_TRY(frame_parameters(writer, group, pickler, true, &size, error));
    put_attributes(writer, group, ranks, pickler);
    LDR_TRY(drain(writer, pickler, group->file + ATTRIBUTES_FILE, 0, error));
    for (size_t i = 0; i < writer->replicas; i++) {
        ldr_group replica = *group;
        replica.rank = replica_rank(writer, group, i);
        LDR_TRY(ldr_write_json_file(writer, group->file + i * writer->replica_stride + MAP_FILE,
                                    make_map(writer, &replica), error));
    }
    return LDR_OK;
}

static ldr_status finish(ldr_writer *writer, ldr_error *error) {
    size_t stage_ranks = (size_t)writer->outputs->tp * (size_t)writer->settings->dp;
    int64_t *ranks = LDR_NEW(&writer->staging.arena, int64_t, stage_ranks);
    ldr_pickler pickler = {0};
    ldr_status status = ranks ? LDR_OK : ldr_out_of_memory(error);
    for (size_t i = 0; status == LDR_OK && i < writer->groups.count; i++)
        status = finish_rank(writer, &writer->groups.items[i], ranks, &pickler, error);
    free(pickler.bytes.items);
    return status;
}

static ldr_status classify(ldr_writer *writer, ldr_survey *survey, ldr_error *error) {
    (void)error;
    int64_t ranks = (int64_t)writer->outputs->tp * writer->outputs->pp * writer->settings->dp;
    for (size_t i = 0; i < survey->files.count; i++) {
        ldr_found_file *file = &survey->files.items[i];
        int rank = ldr_paddle_rank(file->name, writer->prefix);
        if (rank >= 0)
            file->kind = rank < ranks ? LDR_FOUND_RANK : LDR_FOUND_EXTRA_RANK;
        file->removal_step = !ldr_ends_with(file->name, LDR_PADDLE_PARAMETERS);
    }
    return LDR_OK;
}

const ldr_format_writer ldr_paddle_writer = {
    .option = LDR_FORMAT_PADDLE,
    .omits_tied_copies = true, /* Paddle saves a shared parameter only where it is first used. */
    .lay_out = lay_out,
    .classify = classify,
    .finish = finish,
};
