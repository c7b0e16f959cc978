/* Tells apart exports of different weights or settings without reading the weights whole. */
#include "host/export/export.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/plan/content.h"

#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

enum { SAMPLE_BYTES = 1024, SAMPLES = 5, WHOLE_BYTES = 8192, SAMPLED_PIECES = 16 };

static void add_number(XXH3_state_t *hash, uint64_t number) {
    XXH3_128bits_update(hash, &number, sizeof number);
}

static void add_text(XXH3_state_t *hash, const char *text) {
    XXH3_128bits_update(hash, text ? text : "", text ? strlen(text) + 1 : 1);
}

static int add_json_text(const char *text, size_t size, void *hash) {
    XXH3_128bits_update(hash, text, size);
    return 0;
}

static ldr_status add_json(XXH3_state_t *hash, const json_t *value, ldr_error *error) {
    size_t flags = JSON_SORT_KEYS | JSON_COMPACT | JSON_ENCODE_ANY;
    if (value && json_dump_callback(value, add_json_text, hash, flags) != 0)
        return ldr_out_of_memory(error);
    add_text(hash, NULL);
    return LDR_OK;
}

static ldr_status add_bytes(XXH3_state_t *hash, const ldr_source *source, uint64_t offset,
                            size_t length, ldr_error *error) {
    char bytes[WHOLE_BYTES];
    LDR_TRY(ldr_source_read(source, offset, bytes, length, error));
    XXH3_128bits_update(hash, bytes, length);
    return LDR_OK;
}

/* A small piece whole; of a larger one, `samples` (at least 2) from its first byte to its last. */
static ldr_status add_piece(XXH3_state_t *hash, const ldr_piece *piece, ldr_dtype dtype,
                            uint64_t samples, ldr_error *error) {
    if (piece->rows == 0 || piece->columns == 0)
        return LDR_OK;
    int64_t last =
        (piece->rows - 1) * piece->strides.row + (piece->columns - 1) * piece->strides.column;
    uint64_t span = (uint64_t)((last + 1) * ldr_element_bytes(ldr_dtype_of(dtype)->element));
    add_number(hash, (uint64_t)piece->strides.row);
    add_number(hash, (uint64_t)piece->strides.column);
    if (piece->source->version) { /* each sample would be a request */
        add_number(hash, piece->source->version);
        add_number(hash, piece->offset);
        return LDR_OK;
    }
    if (span <= WHOLE_BYTES)
        return add_bytes(hash, piece->source, piece->offset, span, error);
    for (uint64_t i = 0; i < samples; i++) {
        uint64_t start = (span - SAMPLE_BYTES) * i / (samples - 1);
        LDR_TRY(add_bytes(hash, piece->source, piece->offset + start, SAMPLE_BYTES, error));
    }
    return LDR_OK;
}

static ldr_status add_tensor(XXH3_state_t *hash, const ldr_stored *tensor, ldr_error *error) {
    add_text(hash, tensor->name);
    add_text(hash, ldr_dtype_of(tensor->dtype)->name);
    add_number(hash, (uint64_t)tensor->ndim);
    for (int i = 0; i < tensor->ndim; i++)
        add_number(hash, (uint64_t)tensor->shape[i]);
    add_number(hash, tensor->has_checksum ? tensor->checksum : 0);
    size_t step = ldr_divide_up(tensor->piece_count, SAMPLED_PIECES);
    uint64_t samples = tensor->piece_count > 1 ? 2 : SAMPLES;
    for (size_t i = 0; i < tensor->piece_count; i += step)
        LDR_TRY(add_piece(hash, &tensor->pieces[i], tensor->dtype, samples, error));
    return LDR_OK;
}

static ldr_status add_checkpoint(XXH3_state_t *hash, const ldr_checkpoint *checkpoint,
                                 ldr_error *error) {
    LDR_TRY(add_json(hash, checkpoint->config, error));
    add_number(hash, checkpoint->tensors.count);
    for (size_t i = 0; i < checkpoint->tensors.count; i++)
        LDR_TRY(add_tensor(hash, &checkpoint->tensors.items[i], error));
    /* An export's own digests are left out: its tensors' checksums say the same. */
    const ldr_digest *digests = checkpoint->digests.items;
    uint64_t members = 0;
    for (size_t i = 0; i < checkpoint->digests.count; i++)
        members += digests[i].kind == LDR_DIGEST_ZIP_CRC;
    add_number(hash, members);
    for (size_t i = 0; i < checkpoint->digests.count; i++)
        if (digests[i].kind == LDR_DIGEST_ZIP_CRC)
            add_number(hash, digests[i].expected);
    return LDR_OK;
}

/* The content options of release 1.0 keep their form, so that its ranks and today's make one set.
 * Of those, the adapter enters by its bytes, and the format by the layout that it chooses. */
static ldr_status add_content(XXH3_state_t *hash, const ldr_outputs *outputs,
                              const ldr_settings *settings, ldr_error *error) {
    static const char *const released[] = {"layout", "plugin", "dtype", "tp",
                                           "pp",     "lora",   "format"};
    json_t *content = ldr_content_of(outputs, settings);
    if (!content)
        return ldr_out_of_memory(error);
    add_text(hash, json_string_value(json_object_get(content, "layout")));
    add_text(hash, outputs->plugin);
    add_text(hash, ldr_dtype_of(settings->dtype)->name);
    add_number(hash, (uint64_t)outputs->tp);
    add_number(hash, (uint64_t)outputs->pp);
    for (size_t i = 0; i < LDR_COUNT(released); i++) {
        const json_t *value = json_object_get(content, released[i]);
        if (!json_is_object(value) && !json_is_array(value)) /* as a layout file's rules are */
            json_object_del(content, released[i]);
    }
    ldr_status status = json_object_size(content) > 0 ? add_json(hash, content, error) : LDR_OK;
    json_decref(content);
    return status;
}

ldr_status ldr_fingerprint_of(const ldr_checkpoint *checkpoint, const ldr_adapter *adapter,
                              const ldr_outputs *outputs, const ldr_settings *settings,
                              ldr_fingerprint *fingerprint, ldr_error *error) {
    XXH3_state_t *hash = XXH3_createState();
    if (!hash)
        return ldr_out_of_memory(error);
    XXH3_128bits_reset(hash);
    ldr_status status = add_content(hash, outputs, settings, error);
    if (status == LDR_OK)
        status = add_checkpoint(hash, checkpoint, error);
    if (status == LDR_OK && adapter)
        status = add_checkpoint(hash, &adapter->checkpoint, error);
    XXH128_hash_t digest = XXH3_128bits_digest(hash);
    snprintf(fingerprint->text, sizeof fingerprint->text, "%016" PRIx64 "%016" PRIx64,
             digest.high64, digest.low64);
    XXH3_freeState(hash);
    return status;
}
