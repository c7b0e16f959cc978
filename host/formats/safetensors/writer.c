/* An export as safetensors files: one for a model, shards and an index, or one per rank. */
#include "host/formats/safetensors/writer.h"
#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/safetensors/reader.h"
#include "host/json/hjson.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Data starts on a page, which suits direct reads. */
enum { LENGTH_BYTES = 8, DATA_ALIGNMENT = 4096, MAX_HEADER_BYTES = 100000000, MAX_SHARDS = 99999 };

static bool append(ldr_characters *text, const char *more) {
    return ldr_characters_add(text, more, strlen(more));
}

static bool append_number(ldr_characters *text, const char *before, uint64_t number) {
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRIu64, number);
    return append(text, before) && append(text, digits);
}

/* Takes over `value`, which may be NULL. */
static bool append_json(ldr_characters *text, json_t *value) {
    char *written = value ? ldr_json_write(value, 0) : NULL;
    bool done = written && append(text, written);
    free(written);
    json_decref(value);
    return done;
}

static bool append_entry(ldr_characters *text, const ldr_output *output, uint64_t offset) {
    const ldr_dtype_info *type = ldr_dtype_of(output->dtype);
    bool done = append(text, ",") && append_json(text, json_string(output->name)) &&
                append(text, ":{\"dtype\":\"") && append(text, type->codec ? "U8" : type->name) &&
                append(text, "\",\"shape\":[");
    for (int i = 0; done && i < output->ndim; i++) {
        uint64_t size = (uint64_t)output->shape[i];
        if (type->codec && i == output->ndim - 1)
            size = size / type->block_elements * type->block_bytes;
        done = append_number(text, i ? "," : "", size);
    }
    return done && append_number(text, "],\"data_offsets\":[", offset) &&
           append_number(text, ",", offset + output->bytes) && append(text, "]}");
}

/* transformers refuses a file with metadata that lacks "format". NULL when memory runs out. */
static json_t *own_metadata(const ldr_group *group) {
    json_t *metadata = json_pack("{ss}", "format", "pt");
    ldr_arena keys = {0};
    for (size_t i = 0; metadata && i < group->count; i++) {
        const ldr_output *output = group->slots[i].output;
        const ldr_dtype_info *type = ldr_dtype_of(output->dtype);
        if (type->codec &&
            json_object_set_new(metadata, ldr_arena_format(&keys, LDR_KEY_DTYPE "%s", output->name),
                                json_string(type->name)) != 0) {
            json_decref(metadata);
            metadata = NULL;
        }
    }
    ldr_arena_free(&keys);
    return metadata;
}

/* All that precedes the data. Entries are written as text, which takes a tenth of a tree's memory.
 */
static bool make_header(const ldr_writer *writer, const ldr_group *group, ldr_characters *text) {
    bool done = append(text, "--------{\"__metadata__\":") &&
                append_json(text, ldr_group_record(writer, group, own_metadata(group)));
    uint64_t offset = 0;
    for (size_t i = 0; done && i < group->count; i++) {
        done = append_entry(text, group->slots[i].output, offset);
        offset += group->slots[i].output->bytes;
    }
    done = done && append(text, "}");
    while (done && text->count % DATA_ALIGNMENT != 0)
        done = append(text, " ");
    for (int i = 0; done && i < LENGTH_BYTES; i++)
        text->items[i] = (char)((uint64_t)(text->count - LENGTH_BYTES) >> 8 * i);
    return done;
}

static int size_alignment(const ldr_file_entry *slot) {
    return __builtin_ctzll(slot->output->bytes | 8);
}

/* The format allows no padding, so tensors whose size would misalign the next one go last. */
static int compare_slots(const void *left, const void *right) {
    const ldr_file_entry *a = left, *b = right;
    int difference = size_alignment(b) - size_alignment(a);
    return difference ? difference : (a->output > b->output) - (a->output < b->output);
}

static const char *file_name(ldr_arena *arena, const ldr_group *group) {
    if (group->rank >= 0)
        return ldr_arena_format(arena, "rank-%05d.safetensors", group->rank);
    if (group->shards == 1)
        return LDR_WHOLE_NAME;
    return ldr_arena_format(arena, "model-%05d-of-%05d.safetensors", group->shard, group->shards);
}

static ldr_status lay_out_group(ldr_writer *writer, ldr_group *group, ldr_error *error) {
    qsort(group->slots, group->count, sizeof *group->slots, compare_slots);
    ldr_characters header = {0};
    bool made = make_header(writer, group, &header);
    free(header.items);
    if (!made)
        return ldr_out_of_memory(error);
    if (header.count - LENGTH_BYTES > MAX_HEADER_BYTES)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "the header for %zu tensors takes %zu bytes, and safetensors allows %d. "
                        "Give a smaller --max-shard-size",
                        group->count, header.count, MAX_HEADER_BYTES);
    group->file = writer->staging.files.count;
    uint64_t offset = header.count;
    for (size_t i = 0; i < group->count; i++) {
        ldr_file_entry *slot = &group->slots[i];
        if (ldr_equal(slot->stored_name, "__metadata__"))
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "safetensors cannot hold a tensor named __metadata__");
        slot->file = group->file;
        slot->offset = offset;
        offset += slot->output->bytes;
    }
    return ldr_staging_add(&writer->staging, file_name(&writer->staging.arena, group), offset,
                           error);
}

/* The limit counts tensor data, as transformers' does. A larger tensor gets a shard to itself. */
static ldr_status cut_into_shards(ldr_writer *writer, ldr_error *error) {
    uint64_t limit = writer->settings->max_shard_size, bytes = 0;
    writer->groups.items[0] = (ldr_group){.slots = writer->slots, .rank = -1, .shard = 1};
    for (size_t i = 0; i < writer->slot_count; i++) {
        uint64_t size = writer->slots[i].output->bytes;
        if (limit > 0 && bytes > 0 && size > 0 && bytes + size > limit) {
            ldr_group next = {
                .slots = writer->slots + i, .rank = -1, .shard = (int)writer->groups.count + 1};
            if (next.shard > MAX_SHARDS)
                return ldr_fail(error, LDR_ERROR_USAGE,
                                "--max-shard-size %s gives more than %d shards; give a larger one",
                                ldr_size_text(limit).text, MAX_SHARDS);
            if (!LDR_PUSH(&writer->groups, next))
                return ldr_out_of_memory(error);
            bytes = 0;
        }
        writer->groups.items[writer->groups.count - 1].count++;
        bytes += size;
    }
    for (size_t i = 0; i < writer->groups.count; i++)
        writer->groups.items[i].shards = (int)writer->groups.count;
    return LDR_OK;
}

static bool has_index(const ldr_writer *writer) {
    return writer->groups.items[0].shards > 1;
}

static ldr_status lay_out(ldr_writer *writer, ldr_error *error) {
    const ldr_outputs *outputs = writer->outputs;
    if (outputs->rank < 0 && outputs->tp * outputs->pp == 1) {
        LDR_TRY(cut_into_shards(writer, error));
        if (outputs->layout == LDR_LAYOUT_HF && outputs->config)
            LDR_TRY(ldr_side_files_lay_out(writer, error));
    }
    for (size_t i = 0; i < writer->groups.count; i++)
        LDR_TRY(lay_out_group(writer, &writer->groups.items[i], error));
    return has_index(writer) ? ldr_staging_add(&writer->staging, LDR_INDEX_NAME, 0, error) : LDR_OK;
}

static json_t *make_index(const ldr_writer *writer) {
    json_t *map = json_object(), *index = NULL;
    json_int_t total = 0;
    bool done = map != NULL;
    for (size_t i = 0; done && i < writer->slot_count; i++) {
        const ldr_file_entry *slot = &writer->slots[i];
        json_t *file = json_string(writer->staging.files.items[slot->file].name);
        done = json_object_set_new(map, slot->stored_name, file) == 0;
        total += (json_int_t)slot->output->bytes;
    }
    if (done)
        index = json_pack("{s{sI}sO}", "metadata", "total_size", total, "weight_map", map);
    json_decref(map);
    return index;
}

static ldr_status finish(ldr_writer *writer, ldr_error *error) {
    for (size_t i = 0; i < writer->groups.count; i++) {
        const ldr_group *group = &writer->groups.items[i];
        ldr_characters header = {0};
        ldr_status status = make_header(writer, group, &header)
                                ? ldr_staging_write(&writer->staging, group->file, 0, header.items,
                                                    header.count, error)
                                : ldr_out_of_memory(error);
        free(header.items);
        LDR_TRY(status);
    }
    if (has_index(writer))
        LDR_TRY(ldr_write_json_file(writer, writer->staging.files.count - 1, make_index(writer),
                                    error));
    return writer->side_file_names ? ldr_side_files_finish(writer, error) : LDR_OK;
}

const ldr_format_writer ldr_safetensors_writer = {
    .option = LDR_FORMAT_SAFETENSORS,
    .lay_out = lay_out,
    .classify = ldr_safetensors_classify,
    .finish = finish,
};
