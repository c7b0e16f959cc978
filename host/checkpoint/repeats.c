#include "host/checkpoint/repeats.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/json/hjson.h"

enum { STEP_BYTES = 16 << 10 };

/* A norm of the hidden size cannot be a slice, as one over the heads might. */
static bool is_repeated(const ldr_checkpoint *checkpoint, const ldr_stored *tensor) {
    int64_t hidden = 0;
    if (tensor->ndim != 1 || tensor->piece_count != 1 || !strstr(tensor->name, "norm"))
        return false;
    return (ldr_json_whole(json_object_get(checkpoint->config, "dim"), &hidden) ||
            ldr_json_whole(json_object_get(checkpoint->config, "hidden_size"), &hidden)) &&
           tensor->shape[0] == hidden;
}

static uint64_t element_bytes(const ldr_stored *tensor) {
    return (uint64_t)ldr_element_bytes(ldr_dtype_of(tensor->dtype)->element);
}

/* The CRC of a zip's member that is exactly this tensor; else 0. */
static uint64_t crc_of(const ldr_stored *tensor) {
    const ldr_piece *piece = tensor->pieces;
    for (size_t i = 0; piece->strides.row == 1 && i < piece->source->digest_count; i++) {
        const ldr_digest *digest = &piece->source->digests[i];
        if (digest->kind == LDR_DIGEST_ZIP_CRC && digest->offset == piece->offset &&
            digest->length == (uint64_t)piece->rows * element_bytes(tensor))
            return digest->expected;
    }
    return 0;
}

static ldr_status read_elements(const ldr_stored *tensor, int64_t first, int64_t count, char *bytes,
                                ldr_error *error) {
    const ldr_piece *piece = tensor->pieces;
    uint64_t size = element_bytes(tensor);
    int64_t run = piece->strides.row == 1 ? count : 1;
    for (int64_t i = 0; i < count; i += run)
        LDR_TRY(ldr_source_read(piece->source,
                                piece->offset + (uint64_t)((first + i) * piece->strides.row) * size,
                                bytes + (uint64_t)i * size, (uint64_t)run * size, error));
    return LDR_OK;
}

/* Equal CRCs spare the reads, each of which is a request for a remote model. */
static ldr_status compare(const ldr_stored *a, const ldr_stored *b, bool *same, ldr_error *error) {
    *same = true;
    uint64_t crc = crc_of(a);
    if (crc != 0 && crc == crc_of(b))
        return LDR_OK;
    int64_t step = STEP_BYTES / (int64_t)element_bytes(a);
    for (int64_t done = 0; *same && done < a->pieces->rows; done += step) {
        char first[STEP_BYTES], second[STEP_BYTES];
        int64_t count = LDR_MIN(step, a->pieces->rows - done);
        LDR_TRY(read_elements(a, done, count, first, error));
        LDR_TRY(read_elements(b, done, count, second, error));
        *same = memcmp(first, second, (uint64_t)count * element_bytes(a)) == 0;
    }
    return LDR_OK;
}

ldr_status ldr_check_repeats(const ldr_checkpoint *checkpoint, const ldr_stored **culprit,
                             ldr_error *error) {
    for (size_t i = 0; checkpoint->sharding == LDR_EVEN_SLICES && i < checkpoint->tensors.count;
         i++) {
        const ldr_stored *tensor = &checkpoint->tensors.items[i];
        const ldr_stored *first = ldr_checkpoint_find(checkpoint, tensor->name, 0);
        if (!first || first == tensor || first->dtype != tensor->dtype ||
            !is_repeated(checkpoint, first) || !is_repeated(checkpoint, tensor))
            continue;
        bool same;
        LDR_TRY(compare(first, tensor, &same, error));
        if (same)
            continue;
        if (culprit)
            *culprit = tensor;
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s differs between %s and %s, which should both repeat it. The shards "
                        "disagree: they come from different models, or one is damaged. Download or "
                        "copy them again, into an empty folder",
                        tensor->name, first->file, tensor->file);
    }
    return LDR_OK;
}
