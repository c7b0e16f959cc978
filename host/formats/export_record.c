#include "host/formats/export_record.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/folder.h"
#include "host/formats/json_text.h"
#include "host/formats/limits.h"

#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

static uint64_t digest_pair(const char *name, const void *value, size_t length) {
    return XXH3_64bits_withSeed(value, length, XXH3_64bits(name, strlen(name)));
}

uint64_t ldr_shape_digest(const char *name, const int64_t *shape, int ndim) {
    return digest_pair(name, shape, (size_t)ndim * sizeof *shape);
}

uint64_t ldr_keys_digest(const json_t *metadata) {
    uint64_t sum = 0;
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)metadata, key, value) {
        if (ldr_starts_with(key, "loader.") && !ldr_equal(key, LDR_KEY_HEADER))
            sum += digest_pair(key, json_string_value(value), json_string_length(value));
    }
    return sum;
}

uint64_t ldr_dtype_digest(const char *name, ldr_dtype dtype) {
    return digest_pair(name, ldr_dtype_of(dtype)->name, strlen(ldr_dtype_of(dtype)->name));
}

uint64_t ldr_content_digest(const char *name, int rank, uint64_t checksum) {
    return digest_pair(name, (const uint64_t[]){(uint64_t)rank, checksum}, 2 * sizeof checksum);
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
    *layout = text ? ldr_layout_named(text) : LDR_LAYOUT_UNSET;
    if (*layout == LDR_LAYOUT_UNSET)
        return malformed(self, LDR_KEY_LAYOUT, "a layout's name");
    bool needs_rules =
        *layout > LDR_LAYOUT_PARTS && !json_object_get(self->metadata, LDR_KEY_RULES);
    return needs_rules ? malformed(self, LDR_KEY_RULES, "a JSON object") : LDR_OK;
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
    record->ep = 1;
    if (json_object_get(self->metadata, LDR_KEY_EP))
        LDR_TRY(read_number(self, LDR_KEY_EP, 1, record->tp, &record->ep));
    if (record->tp % record->ep != 0)
        return malformed(self, LDR_KEY_EP, "a divisor of tp");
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

static int by_name(const void *left, const void *right) {
    return strcmp((*(const ldr_stored *const *)left)->name,
                  (*(const ldr_stored *const *)right)->name);
}

static uint64_t bytes_of(const ldr_stored *tensor) {
    uint64_t bytes = 0;
    ldr_shape_bytes(tensor->dtype, tensor->shape, tensor->ndim, &bytes);
    return bytes;
}

/* `crcs` has 8 digits for each block, or is NULL. A tensor that another program has saved again
 * with strides gets no digest. */
static bool add_digests(ldr_checkpoint *checkpoint, const ldr_stored *tensor, const char *crcs) {
    const ldr_piece *piece = tensor->pieces;
    if (tensor->piece_count != 1 || (piece->columns > 1 && piece->strides.column != 1) ||
        (piece->rows > 1 && piece->strides.row != piece->columns))
        return true;
    uint64_t bytes = bytes_of(tensor);
    if (!crcs)
        return LDR_PUSH(&checkpoint->digests,
                        (ldr_digest){piece->source, tensor->name, piece->offset, bytes,
                                     LDR_DIGEST_TENSOR_XXH3, tensor->checksum});
    for (uint64_t done = 0; done < bytes; done += LDR_CHECKED_BLOCK_BYTES, crcs += LDR_CRC_DIGITS) {
        char digits[LDR_CRC_DIGITS + 1] = "";
        memcpy(digits, crcs, LDR_CRC_DIGITS);
        ldr_digest block = {piece->source,        tensor->name,
                            piece->offset + done, LDR_MIN(bytes - done, LDR_CHECKED_BLOCK_BYTES),
                            LDR_DIGEST_BLOCK_CRC, strtoull(digits, NULL, 16)};
        if (!LDR_PUSH(&checkpoint->digests, block))
            return false;
    }
    return true;
}

/* The blocks are listed by their tensors' names, since a program that saves the file again may
 * reorder the tensors. If it also changed their sizes, their own checksums are left to say so. */
static ldr_status read_digests(const reader *self, ldr_checkpoint *checkpoint, size_t first) {
    size_t count = checkpoint->tensors.count - first;
    const ldr_stored **sorted = calloc(count + 1, sizeof(ldr_stored *));
    if (!sorted)
        return ldr_out_of_memory(self->error);
    uint64_t blocks = 0;
    for (size_t i = 0; i < count; i++) {
        sorted[i] = &checkpoint->tensors.items[first + i];
        blocks += ldr_checked_blocks(bytes_of(sorted[i]));
    }
    qsort(sorted, count, sizeof(ldr_stored *), by_name);
    const char *crcs = text_at(self, LDR_KEY_BLOCKS);
    if (!is_hexadecimal(crcs, blocks * LDR_CRC_DIGITS))
        crcs = NULL;
    bool added = true;
    for (size_t i = 0; added && i < count; i++) {
        added = add_digests(checkpoint, sorted[i], crcs);
        if (crcs)
            crcs += ldr_checked_blocks(bytes_of(sorted[i])) * LDR_CRC_DIGITS;
    }
    free(sorted);
    return added ? LDR_OK : ldr_out_of_memory(self->error);
}

static ldr_status check_header(const reader *self, ldr_checkpoint *checkpoint, size_t first) {
    if (!json_object_get(self->metadata, LDR_KEY_HEADER))
        return LDR_OK;
    uint64_t stated = 0, found = ldr_keys_digest(self->metadata);
    LDR_TRY(read_digest(self, LDR_KEY_HEADER, &stated));
    for (size_t i = first; i < checkpoint->tensors.count; i++)
        found +=
            ldr_dtype_digest(checkpoint->tensors.items[i].name, checkpoint->tensors.items[i].dtype);
    if (found != stated && !checkpoint->exported.damaged_header)
        checkpoint->exported.damaged_header = self->file;
    return LDR_OK;
}

static ldr_status adopt(const reader *self, const ldr_record *record, ldr_checkpoint *checkpoint) {
    ldr_export_header *exported = &checkpoint->exported;
    exported->layout = record->layout;
    exported->tp = record->tp;
    exported->pp = record->pp;
    exported->ep = record->ep;
    const char *plugin = text_at(self, LDR_KEY_PLUGIN);
    /* A name, never a path: a model must not choose code to load. */
    if (plugin ? strchr(plugin, '/') != NULL : record->layout != LDR_LAYOUT_RAW)
        return malformed(self, LDR_KEY_PLUGIN, "a plugin's name");
    if (plugin && !(exported->plugin = ldr_arena_string(&checkpoint->arena, plugin)))
        return ldr_out_of_memory(self->error);
    LDR_TRY(read_object(self, LDR_KEY_PROBES, &exported->probes));
    LDR_TRY(read_object(self, LDR_KEY_RULES, &exported->rules));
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
    if (!json_object_get(metadata, LDR_KEY_VERSION) && !json_object_get(metadata, LDR_KEY_HEADER))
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
    LDR_TRY(read_digests(&self, checkpoint, first));
    LDR_TRY(check_header(&self, checkpoint, first));
    record->knows_set = json_object_get(metadata, LDR_KEY_SET) != NULL;
    if (record->knows_set)
        LDR_TRY(read_digest(&self, LDR_KEY_SET, &record->set_digest));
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
                      record->shards != later->shards || record->ep != later->ep))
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

uint64_t ldr_set_digest(const ldr_checkpoint *checkpoint) {
    uint64_t sum = 0;
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const ldr_stored *tensor = &checkpoint->tensors.items[i];
        sum += ldr_content_digest(tensor->name, tensor->shard, tensor->checksum);
    }
    return sum;
}

ldr_status ldr_records_match_set(const ldr_checkpoint *checkpoint, ldr_error *error) {
    uint64_t found = ldr_set_digest(checkpoint);
    for (const ldr_record *record = checkpoint->exported.records; record; record = record->next) {
        if (!record->knows_set || record->set_digest == found)
            continue;
        LDR_TRY(ldr_records_check_headers(checkpoint, error));
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s mixes files of different exports: their fingerprints agree, but the "
                        "files that were written with %s held other weights. Export all of them "
                        "again, with --force",
                        checkpoint->path, ldr_path_name(record->file));
    }
    return LDR_OK;
}

ldr_status ldr_records_check_headers(const ldr_checkpoint *checkpoint, ldr_error *error) {
    if (!checkpoint->exported.damaged_header)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s: the checksum of its header, which holds the configuration and the dtypes, "
                    "does not match: the file is damaged, or was changed after the export. To load "
                    "it as it is, give --checksums none",
                    checkpoint->exported.damaged_header);
}

void ldr_records_forget(ldr_checkpoint *checkpoint) {
    if (checkpoint->exported.layout != LDR_LAYOUT_UNSET) {
        json_decref(checkpoint->config);
        checkpoint->config = NULL;
        checkpoint->config_path = NULL;
    }
    json_decref(checkpoint->exported.probes);
    json_decref(checkpoint->exported.rules);
    checkpoint->exported =
        (ldr_export_header){.damaged_header = checkpoint->exported.damaged_header};
}
