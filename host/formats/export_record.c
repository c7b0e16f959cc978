#include "host/formats/export_record.h"

#include "host/base/text.h"
#include "host/formats/folder.h"
#include "host/formats/json_text.h"
#include "host/formats/limits.h"

#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

uint64_t ldr_shape_digest(const char *name, const int64_t *shape, int ndim) {
    uint64_t seed = XXH3_64bits(name, strlen(name));
    return XXH3_64bits_withSeed(shape, (size_t)ndim * sizeof *shape, seed);
}

typedef struct reader {
    const char *file;
    const json_t *metadata;
    ldr_error *error;
} reader;

static const char *text_at(const reader *self, const char *key) {
    return ldr_json_plain_string(json_object_get(self->metadata, key));
}

static ldr_status malformed(const reader *self, const char *key, const char *expected) {
    const char *found = text_at(self, key);
    return ldr_fail(self->error, LDR_ERROR_MODEL,
                    "%s is damaged: %s in its metadata should be %s; found %.100s. Export it again",
                    self->file, key, expected, found ? found : "nothing");
}

static ldr_status read_number(const reader *self, const char *key, int low, int high, int *number) {
    const char *text = text_at(self, key);
    *number = text ? ldr_numbered_name(text, "", "") : -1;
    if (*number >= low && *number <= high)
        return LDR_OK;
    ldr_text range;
    snprintf(range.text, sizeof range.text, "a number from %d to %d", low, high);
    return malformed(self, key, range.text);
}

static bool is_hexadecimal(const char *text, size_t digits) {
    return text && strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

static ldr_status read_digest(const reader *self, const char *key, uint64_t *digest) {
    const char *text = text_at(self, key);
    if (!is_hexadecimal(text, 16))
        return malformed(self, key, "16 hexadecimal digits");
    *digest = strtoull(text, NULL, 16);
    return LDR_OK;
}

/* Leaves *object NULL if the key is absent. */
static ldr_status read_object(const reader *self, const char *key, json_t **object) {
    if (!json_object_get(self->metadata, key))
        return LDR_OK;
    const char *text = text_at(self, key);
    size_t length = text ? strlen(text) : 0, values = 0;
    if (text)
        ldr_json_value_end(text, text + length, &values);
    if (!text || text[0] != '{' || values > LDR_MAX_JSON_VALUES)
        return malformed(self, key, "a JSON object");
    ldr_status status = ldr_hjson_parse(text, length, LDR_SYNTAX_JSON, key, object, self->error);
    if (status == LDR_ERROR_MODEL)
        ldr_error_prepend(self->error, "%s is damaged: ", self->file);
    return status;
}

static ldr_status read_version(const reader *self) {
    int version;
    LDR_TRY(read_number(self, LDR_KEY_VERSION, 1, INT32_MAX, &version));
    if (version > LDR_EXPORT_VERSION)
        return ldr_fail(self->error, LDR_ERROR_MODEL,
                        "%s is an export of format version %d, and this release reads up to "
                        "version %d. Upgrade to a newer loader",
                        self->file, version, LDR_EXPORT_VERSION);
    return LDR_OK;
}

static ldr_status read_layout(const reader *self, ldr_layout *layout) {
    const char *text = text_at(self, LDR_KEY_LAYOUT);
    for (*layout = LDR_LAYOUT_FUSED; text && *layout <= LDR_LAYOUT_PARTS; ++*layout)
        if (ldr_equal(text, ldr_layout_name(*layout)))
            return LDR_OK;
    return malformed(self, LDR_KEY_LAYOUT, "fused, hf, raw or parts");
}

static ldr_status read_position(const reader *self, ldr_record *record) {
    const char *fingerprint = text_at(self, LDR_KEY_FINGERPRINT);
    if (!is_hexadecimal(fingerprint, sizeof record->fingerprint - 1))
        return malformed(self, LDR_KEY_FINGERPRINT, "32 hexadecimal digits");
    memcpy(record->fingerprint, fingerprint, sizeof record->fingerprint);
    LDR_TRY(read_layout(self, &record->layout));
    bool is_rank = json_object_get(self->metadata, LDR_KEY_RANK) != NULL;
    int most = is_rank && record->layout != LDR_LAYOUT_RAW ? LDR_MAX_RANKS : 1;
    LDR_TRY(read_number(self, LDR_KEY_TP, 1, most, &record->tp));
    LDR_TRY(read_number(self, LDR_KEY_PP, 1, most / record->tp, &record->pp));
    if (is_rank)
        return read_number(self, LDR_KEY_RANK, 0, INT32_MAX, &record->rank);
    record->rank = -1;
    LDR_TRY(read_number(self, LDR_KEY_SHARDS, 1, LDR_MAX_SHARDS, &record->shards));
    return read_number(self, LDR_KEY_SHARD, 1, record->shards, &record->shard);
}

static ldr_status read_checksum(const reader *self, ldr_stored *tensor) {
    char key[sizeof LDR_KEY_CHECKSUM + LDR_MAX_STORED_NAME_BYTES];
    snprintf(key, sizeof key, LDR_KEY_CHECKSUM "%s", tensor->name);
    LDR_TRY(read_digest(self, key, &tensor->checksum));
    tensor->has_checksum = true;
    return LDR_OK;
}

static ldr_status adopt(const reader *self, const ldr_record *record, ldr_checkpoint *checkpoint) {
    ldr_export_header *exported = &checkpoint->exported;
    exported->layout = record->layout;
    exported->tp = record->tp;
    exported->pp = record->pp;
    const char *plugin = text_at(self, LDR_KEY_PLUGIN);
    /* A name, never a path: a model must not choose code to load. */
    if (plugin ? strchr(plugin, '/') != NULL : record->layout != LDR_LAYOUT_RAW)
        return malformed(self, LDR_KEY_PLUGIN, "a plugin's name");
    if (plugin && !(exported->plugin = ldr_arena_string(&checkpoint->arena, plugin)))
        return ldr_out_of_memory(self->error);
    LDR_TRY(read_object(self, LDR_KEY_PROBES, &exported->probes));
    if (checkpoint->config)
        return LDR_OK;
    LDR_TRY(read_object(self, LDR_KEY_CONFIG, &checkpoint->config));
    checkpoint->config_path = checkpoint->config ? record->file : NULL;
    return LDR_OK;
}

ldr_status ldr_record_read(ldr_checkpoint *checkpoint, const char *file, const json_t *metadata,
                           size_t first, const ldr_warnings *warnings, ldr_error *error) {
    ldr_record *record = LDR_NEW(&checkpoint->arena, ldr_record, 1);
    if (!record)
        return ldr_out_of_memory(error);
    *record = (ldr_record){.next = checkpoint->exported.records, .file = file};
    checkpoint->exported.records = record;
    if (!json_object_get(metadata, LDR_KEY_VERSION))
        return LDR_OK;

    reader self = {file, metadata, error};
    uint64_t stated = 0, found = 0;
    LDR_TRY(read_version(&self));
    LDR_TRY(read_digest(&self, LDR_KEY_SHAPES, &stated));
    for (size_t i = first; i < checkpoint->tensors.count; i++) {
        const ldr_stored *tensor = &checkpoint->tensors.items[i];
        found += ldr_shape_digest(tensor->name, tensor->shape, tensor->ndim);
    }
    if (found != stated) {
        ldr_warn(
            warnings,
            "%s has an export's metadata, but other names or shapes than it describes: another "
            "program has changed it, or it is damaged. The metadata is ignored",
            file);
        return LDR_OK;
    }
    LDR_TRY(read_position(&self, record));
    for (size_t i = first; i < checkpoint->tensors.count; i++)
        LDR_TRY(read_checksum(&self, &checkpoint->tensors.items[i]));
    record->intact = true;
    return checkpoint->exported.layout == LDR_LAYOUT_UNSET ? adopt(&self, record, checkpoint)
                                                           : LDR_OK;
}

static ldr_text describe(const ldr_record *record) {
    ldr_text result;
    snprintf(result.text, sizeof result.text, "fingerprint %s (%s, tp %d, pp %d)",
             record->fingerprint, ldr_layout_name(record->layout), record->tp, record->pp);
    return result;
}

ldr_status ldr_records_agree(const ldr_checkpoint *checkpoint, ldr_error *error) {
    const ldr_record *later = NULL;
    for (const ldr_record *record = checkpoint->exported.records; record; record = record->next) {
        if (!record->intact)
            continue;
        if (later && (!ldr_equal(describe(record).text, describe(later).text) ||
                      record->shards != later->shards))
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s mixes files of different exports, whose weights, adapter or "
                            "settings differ: %s has %s, and %s has %s. Export all of them again, "
                            "with --force",
                            checkpoint->path, ldr_path_name(record->file), describe(record).text,
                            ldr_path_name(later->file), describe(later).text);
        later = record;
    }
    return LDR_OK;
}

void ldr_records_forget(ldr_checkpoint *checkpoint) {
    if (checkpoint->exported.layout != LDR_LAYOUT_UNSET) {
        json_decref(checkpoint->config);
        checkpoint->config = NULL;
        checkpoint->config_path = NULL;
    }
    json_decref(checkpoint->exported.probes);
    checkpoint->exported = (ldr_export_header){0};
}
