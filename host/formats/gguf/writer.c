#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/export_record.h"
#include "host/formats/gguf/gguf.h"
#include "host/formats/gguf/tokenizer.h"

#include <stdlib.h>

enum { VERSION = 3, QUANTISATION_VERSION = 2, KEY_COUNT_AT = 16 };

static const char zeros[LDR_GGUF_ALIGNMENT];

static void pad(ldr_gguf_builder *out) {
    ldr_gguf_put_bytes(out, zeros, -out->bytes.count % LDR_GGUF_ALIGNMENT);
}

static ldr_status check_job(const ldr_writer *writer, ldr_error *error) {
    if (!writer->outputs->metadata)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "the format decides how weights are held, so load them with --format gguf");
    for (size_t i = 0; i < writer->slot_count; i++) {
        const ldr_output *output = writer->slots[i].output;
        const ldr_ggml_type *type = ldr_ggml_type_of(output->dtype);
        if (!type || type->file_type < 0 || output->ndim > LDR_GGUF_MAX_AXES)
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s is %s %s, which llama.cpp cannot run. Give --dtype or --quantize",
                            output->name, ldr_dtype_of(output->dtype)->name,
                            ldr_shape_text(output->shape, output->ndim).text);
    }
    return LDR_OK;
}

/* The type of most matrices. */
static int file_type_of(const ldr_writer *writer) {
    size_t counts[LDR_DTYPE_COUNT] = {0};
    ldr_dtype commonest = LDR_F32;
    for (size_t i = 0; i < writer->slot_count; i++) {
        const ldr_output *output = writer->slots[i].output;
        if (output->ndim > 1 && ++counts[output->dtype] > counts[commonest])
            commonest = output->dtype;
    }
    return ldr_ggml_type_of(commonest)->file_type;
}

static void put_record(ldr_gguf_builder *out, const ldr_output *tensor, uint64_t *offset) {
    ldr_gguf_put_string(out, tensor->name, strlen(tensor->name));
    ldr_gguf_put_number(out, (uint64_t)tensor->ndim, 4);
    for (int axis = tensor->ndim - 1; axis >= 0; axis--)
        ldr_gguf_put_number(out, (uint64_t)tensor->shape[axis], 8);
    ldr_gguf_put_number(out, ldr_ggml_type_of(tensor->dtype)->number, 4);
    ldr_gguf_put_number(out, *offset, 8);
    *offset += ldr_round_up(tensor->bytes, LDR_GGUF_ALIGNMENT);
}

/* The vectors among the keys come first in the data, and are written with the header. Gives the
 * size of the file. */
static uint64_t put_tensors(ldr_writer *writer, json_t *keys, ldr_gguf_builder *out) {
    uint64_t offset = 0;
    const char *name;
    json_t *value;
    json_object_foreach(keys, name, value) {
        int64_t count = (int64_t)json_array_size(value);
        ldr_output vector = {name, LDR_F32, 1, &count, .bytes = (uint64_t)count * sizeof(float)};
        if (json_is_array(value))
            put_record(out, &vector, &offset);
    }
    for (size_t i = 0; i < writer->slot_count; i++) {
        writer->slots[i].offset = offset;
        put_record(out, writer->slots[i].output, &offset);
    }
    pad(out);
    uint64_t start = out->bytes.count;
    for (size_t i = 0; i < writer->slot_count; i++)
        writer->slots[i].offset += start;
    json_object_foreach(keys, name, value) {
        for (size_t i = 0; i < json_array_size(value); i++)
            ldr_gguf_put_real(out, (float)json_number_value(json_array_get(value, i)));
        pad(out);
    }
    return start + offset;
}

static ldr_status put_header(ldr_writer *writer, ldr_gguf_builder *out, uint64_t *size,
                             ldr_error *error) {
    const json_t *metadata = writer->outputs->metadata;
    json_t *keys = json_object_get(metadata, "keys"), *value;
    const char *name;
    uint64_t tensors = writer->slot_count;
    json_object_foreach(keys, name, value) {
        tensors += json_is_array(value);
    }
    ldr_gguf_put_bytes(out, LDR_GGUF_MAGIC, strlen(LDR_GGUF_MAGIC));
    ldr_gguf_put_number(out, VERSION, 4);
    ldr_gguf_put_number(out, tensors, 8);
    ldr_gguf_put_number(out, 0, 8);
    json_object_foreach(keys, name, value) {
        if (!json_is_array(value))
            ldr_gguf_put_value(out, name, value);
    }
    ldr_gguf_put_key(out, "general.file_type", LDR_GGUF_U32);
    ldr_gguf_put_number(out, (uint64_t)file_type_of(writer), 4);
    ldr_gguf_put_key(out, "general.quantization_version", LDR_GGUF_U32);
    ldr_gguf_put_number(out, QUANTISATION_VERSION, 4);
    ldr_tokenizer_job tokenizer = {
        .files = &writer->side_file_sources,
        .adapter_folder = json_string_value(json_object_get(metadata, "adapter_folder")),
        .gguf_file = json_string_value(json_object_get(metadata, "source")),
        .folder = writer->source_folder,
        .config = writer->outputs->config,
        .vocab = (size_t)json_integer_value(json_object_get(metadata, "vocab")),
        .warnings = &writer->settings->warnings};
    LDR_TRY(ldr_gguf_put_tokenizer(&tokenizer, out, error));
    *size = put_tensors(writer, keys, out);
    if (out->failed)
        return ldr_out_of_memory(error);
    memcpy(out->bytes.items + KEY_COUNT_AT, &out->key_count, sizeof out->key_count);
    return LDR_OK;
}

static ldr_status lay_out(ldr_writer *writer, ldr_error *error) {
    ldr_staging *staging = &writer->staging;
    const char *name = "model" LDR_GGUF_ENDING;
    LDR_TRY(check_job(writer, error));
    if (ldr_ends_with(writer->out, LDR_GGUF_ENDING)) {
        name = ldr_path_name(writer->out);
        staging->folder = ldr_path_parent(&staging->arena, writer->out);
    }
    /* One file is replaced in one step, so the folders of other exports here are not its own. */
    writer->pending = LDR_PENDING_FOLDER LDR_GGUF_ENDING;
    writer->kept = LDR_KEPT_FOLDER LDR_GGUF_ENDING;
    ldr_gguf_builder out = {0};
    uint64_t size = 0;
    ldr_status status =
        staging->folder ? put_header(writer, &out, &size, error) : ldr_out_of_memory(error);
    writer->header = out.bytes;
    LDR_TRY(status);
    return ldr_staging_add(staging, name, size, error);
}

/* Only the file of the same name is replaced. */
static ldr_status classify(ldr_writer *writer, ldr_survey *survey, ldr_error *error) {
    (void)writer, (void)survey, (void)error;
    return LDR_OK;
}

static ldr_status finish(ldr_writer *writer, ldr_error *error) {
    for (size_t i = 0; i < writer->slot_count; i++) {
        uint64_t end = writer->slots[i].offset + writer->slots[i].output->bytes;
        LDR_TRY(
            ldr_staging_write(&writer->staging, 0, end, zeros, -end % LDR_GGUF_ALIGNMENT, error));
    }
    return ldr_staging_write(&writer->staging, 0, 0, writer->header.items, writer->header.count,
                             error);
}

const ldr_format_writer ldr_gguf_writer = {
    .option = LDR_FORMAT_GGUF, .lay_out = lay_out, .classify = classify, .finish = finish};
