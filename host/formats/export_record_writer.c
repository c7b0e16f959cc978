/* Writes what host/formats/export_record.c reads. */
#include "host/formats/export_record.h"
#include "host/formats/writer.h"
#include "host/json/hjson.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool put(json_t *record, const char *key, json_t *value) {
    return json_object_set_new(record, key, value) == 0;
}

static bool put_number(json_t *record, const char *key, int number) {
    return put(record, key, json_sprintf("%d", number));
}

static bool put_digest(json_t *record, const char *key, uint64_t digest) {
    return put(record, key, json_sprintf("%016" PRIx64, digest));
}

static bool put_json(json_t *record, const char *key, const json_t *value) {
    if (!value)
        return true;
    char *text = ldr_json_write(value, 0);
    bool done = text && put(record, key, json_string(text));
    free(text);
    return done;
}

static bool put_position(json_t *record, const ldr_group *group) {
    if (group->rank >= 0)
        return put_number(record, LDR_KEY_RANK, group->rank);
    return put_number(record, LDR_KEY_SHARD, group->shard) &&
           put_number(record, LDR_KEY_SHARDS, group->shards);
}

static bool put_tensors(json_t *record, const ldr_group *group) {
    ldr_arena keys = {0};
    uint64_t shapes = 0;
    bool done = true;
    for (size_t i = 0; done && i < group->count; i++) {
        const ldr_output *output = group->slots[i].output;
        const char *key = ldr_arena_format(&keys, LDR_KEY_CHECKSUM "%s", output->name);
        done = key && put_digest(record, key, group->slots[i].checksum);
        shapes += ldr_shape_digest(output->name, output->shape, output->ndim);
    }
    ldr_arena_free(&keys);
    return done && put_digest(record, LDR_KEY_SHAPES, shapes);
}

static int by_name(const void *left, const void *right) {
    const ldr_file_entry *a = left, *b = right;
    return strcmp(a->output->name, b->output->name);
}

static bool put_blocks(json_t *record, const ldr_group *group) {
    uint64_t blocks = 0;
    for (size_t i = 0; i < group->count; i++)
        blocks += ldr_checked_blocks(group->slots[i].output->bytes);
    ldr_arena scratch = {0};
    ldr_file_entry *sorted = ldr_arena_copy(&scratch, group->slots, group->count, sizeof *sorted);
    char *text = LDR_NEW(&scratch, char, blocks *LDR_CRC_DIGITS + 1), *next = text;
    bool done = sorted && text;
    if (done)
        qsort(sorted, group->count, sizeof *sorted, by_name);
    for (size_t i = 0; done && i < group->count; i++)
        for (uint64_t k = 0; k < ldr_checked_blocks(sorted[i].output->bytes); k++)
            next += snprintf(next, LDR_CRC_DIGITS + 1, "%08" PRIx32, sorted[i].block_crcs[k]);
    done = done && put(record, LDR_KEY_BLOCKS, json_string(text));
    ldr_arena_free(&scratch);
    return done;
}

/* These come last: the header's checksum covers the keys that are there by then. */
static bool put_seals(json_t *record, const ldr_writer *writer, const ldr_group *group) {
    if (!put_blocks(record, group) ||
        (writer->groups.count > 1 && !put_digest(record, LDR_KEY_SET, writer->set_digest)))
        return false;
    uint64_t header = ldr_keys_digest(record);
    for (size_t i = 0; i < group->count; i++)
        header += ldr_dtype_digest(group->slots[i].output->name, group->slots[i].output->dtype);
    return put_digest(record, LDR_KEY_HEADER, header);
}

json_t *ldr_group_record(const ldr_writer *writer, const ldr_group *group, json_t *record) {
    const ldr_outputs *outputs = writer->outputs;
    int version = outputs->layout > LDR_LAYOUT_PARTS || outputs->ep > 1 ? 2 : 1;
    if (put_number(record, LDR_KEY_VERSION, version) &&
        put(record, LDR_KEY_FINGERPRINT, json_string(writer->fingerprint)) &&
        put(record, LDR_KEY_LAYOUT, json_string(ldr_layout_name(outputs->layout))) &&
        put_number(record, LDR_KEY_TP, outputs->tp) &&
        put_number(record, LDR_KEY_PP, outputs->pp) &&
        (outputs->ep <= 1 || put_number(record, LDR_KEY_EP, outputs->ep)) &&
        put_position(record, group) &&
        (!outputs->plugin || put(record, LDR_KEY_PLUGIN, json_string(outputs->plugin))) &&
        put_json(record, LDR_KEY_CONFIG, outputs->config) &&
        put_json(record, LDR_KEY_PROBES, outputs->probes) &&
        put_json(record, LDR_KEY_RULES, outputs->rules) &&
        put_json(record, LDR_KEY_FILES, writer->side_file_names) && put_tensors(record, group) &&
        put_seals(record, writer, group))
        return record;
    json_decref(record);
    return NULL;
}

ldr_status ldr_write_json_file(ldr_writer *writer, size_t file, json_t *value, ldr_error *error) {
    char *text = value ? ldr_json_write(value, 2) : NULL;
    json_decref(value);
    if (!text)
        return ldr_out_of_memory(error);
    size_t length = strlen(text);
    text[length] = '\n';
    ldr_status status = ldr_staging_write(&writer->staging, file, 0, text, length + 1, error);
    free(text);
    return status;
}
