#include "host/api/share.h"

#include "host/attach/client.h"
#include "host/attach/outputs.h"
#include "host/attach/table.h"
#include "host/base/text.h"

#include <stdlib.h>
#include <unistd.h>

/* ---- Sending ---- */

/* Appends, or else frees the list and leaves NULL. */
static void append(json_t **list, json_t *item) {
    if (json_array_append_new(*list, item) != 0) {
        json_decref(*list);
        *list = NULL;
    }
}

static const ldr_block *block_on(const ldr_weights *weights, json_int_t device) {
    for (size_t i = 0; i < weights->block_count; i++)
        if (weights->blocks[i].device == device && weights->blocks[i].data)
            return &weights->blocks[i];
    return NULL;
}

/* [device, offset in its block] for each tensor. */
static json_t *encode_places(const ldr_weights *weights) {
    json_t *places = json_array();
    for (size_t i = 0; i < weights->tensors.count; i++) {
        const ldr_tensor *tensor = &weights->tensors.items[i];
        const ldr_block *block = block_on(weights, tensor->device);
        uintptr_t offset = block ? (uintptr_t)tensor->data - (uintptr_t)block->data : 0;
        append(&places,
               json_pack("[iI]", tensor->device, (json_int_t)(tensor->bytes ? offset : 0)));
    }
    return places;
}

/* [device, bytes] for each block. All but the empty ones have a descriptor, in this order. */
static json_t *encode_blocks(const ldr_weights *weights) {
    json_t *blocks = json_array();
    for (size_t i = 0; i < weights->block_count; i++)
        append(&blocks,
               json_pack("[iI]", weights->blocks[i].device, (json_int_t)weights->blocks[i].bytes));
    return blocks;
}

static json_t *encode_sources(const ldr_weights *weights) {
    json_t *sources = json_array();
    for (size_t i = 0; i < weights->source_count; i++) {
        const ldr_file_identity *file = &weights->sources[i];
        append(&sources, json_pack("[IIII]", (json_int_t)file->device, (json_int_t)file->inode,
                                   (json_int_t)file->size, (json_int_t)file->modified_ns));
    }
    return sources;
}

/* [ordinal, UUID] for each GPU of the placement. */
static json_t *encode_gpus(const ldr_weights *weights) {
    json_t *gpus = json_array(), *device;
    size_t i;
    json_array_foreach(json_object_get(weights->info->root, "devices"), i, device) {
        int ordinal;
        ldr_gpu_uuid uuid;
        if (json_unpack(device, "{si}", "id", &ordinal) == 0 &&
            ldr_gpu_uuid_of(ordinal, &uuid, NULL) == LDR_OK)
            append(&gpus, json_pack("[is]", ordinal, uuid.text));
    }
    return gpus;
}

/* Takes over `tensors`, an object with the members that list them. */
static json_t *encode_weights(const ldr_weights *weights, json_t *tensors) {
    json_t *members = json_pack(
        "{so so so ss s[ss] so sO}", "blocks", encode_blocks(weights), "gpus", encode_gpus(weights),
        "sources", encode_sources(weights), "fingerprint", weights->fingerprint.text, "twin",
        ldr_dtype_of(weights->twin_dtype)->name, weights->twin.text, "folder",
        ldr_json_text(weights->source_folder), "report", weights->info->root);
    if (json_object_update_new(members, tensors) == 0)
        return json_pack("{so}", "weights", members);
    json_decref(members);
    return NULL;
}

static ldr_listing listing_of(const ldr_weights *weights) {
    return (ldr_listing){weights->tensors.items, weights->tensors.count, weights->blocks,
                         weights->block_count};
}

ldr_status ldr_weights_make_table(ldr_weights *weights, ldr_error *error) {
    json_t *message = encode_weights(weights, json_pack("{so so}", "manifest",
                                                        ldr_wire_encode_outputs(&weights->outputs),
                                                        "places", encode_places(weights)));
    ldr_listing listing = listing_of(weights);
    ldr_status status = ldr_table_write(&listing, message, &weights->table, error);
    json_decref(message);
    return status;
}

static ldr_status send_weights(const ldr_weights *weights, int connection, int protocol,
                               int *descriptors, size_t *count, ldr_error *error) {
    for (size_t i = 0; i < weights->block_count; i++)
        if (weights->blocks[i].bytes) {
            LDR_TRY(ldr_block_share(&weights->blocks[i], &descriptors[*count], error));
            ++*count;
        }
    if (protocol == 1) {
        size_t length;
        const char *line = ldr_table_message(&weights->table, &length);
        return ldr_wire_write(connection, line, length, descriptors, *count, error);
    }
    LDR_TRY(ldr_block_share(&weights->table, &descriptors[*count], error));
    json_t *table = json_pack("{sI}", "table", (json_int_t)weights->table.bytes);
    return ldr_wire_send(connection, encode_weights(weights, table), descriptors, ++*count, error);
}

ldr_status ldr_weights_share_by(const ldr_weights *weights, int connection, int protocol,
                                ldr_error *error) {
    if (!weights || weights->lease || !weights->table.data)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "only weights that were loaded with the shareable option can be shared");
    if (protocol < 1 || protocol > LDR_WIRE_NEWEST)
        return ldr_fail(error, LDR_ERROR_USAGE, "there is no attach protocol %d; the newest is %d",
                        protocol, LDR_WIRE_NEWEST);
    int descriptors[LDR_MAX_DEVICES + 2];
    size_t count = 0;
    ldr_status status = send_weights(weights, connection, protocol, descriptors, &count, error);
    while (count > 0)
        close(descriptors[--count]);
    return status;
}

ldr_status ldr_weights_share(const ldr_weights *weights, int connection, ldr_error *error) {
    return ldr_weights_share_by(weights, connection, 1, error);
}

/* ---- Receiving ---- */

/* Turns the sender's device into this process's. False if that GPU is not visible here. */
static bool localise(const json_t *message, int *device) {
    if (*device == LDR_HOST)
        return true;
    json_t *gpu;
    size_t i;
    json_array_foreach(json_object_get(message, "gpus"), i, gpu) {
        int ordinal;
        const char *wanted;
        if (json_unpack(gpu, "[is]", &ordinal, &wanted) != 0 || ordinal != *device)
            continue;
        ldr_gpu_uuid uuid;
        for (int local = 0, count = ldr_gpu_count(NULL); local < count; local++)
            if (ldr_gpu_uuid_of(local, &uuid, NULL) == LDR_OK && ldr_equal(uuid.text, wanted)) {
                *device = local;
                return true;
            }
    }
    return false;
}

static void localise_id(const json_t *message, json_t *id) {
    int device = (int)json_integer_value(id);
    if (json_is_integer(id) && localise(message, &device))
        json_integer_set(id, device);
}

static void localise_report(const json_t *message) {
    json_t *value;
    const char *module;
    size_t i;
    json_array_foreach(ldr_json_at(message, "report.devices"), i, value) {
        localise_id(message, json_object_get(value, "id"));
    }
    json_object_foreach(ldr_json_at(message, "report.device_map"), module, value) {
        localise_id(message, value);
    }
}

/* `origins` gets each block's device as the sender names it. */
static ldr_status map_blocks(const json_t *message, const int *descriptors, size_t descriptor_count,
                             ldr_weights *weights, int *origins, ldr_error *error) {
    json_t *encoded;
    size_t i, used = 0;
    json_array_foreach(json_object_get(message, "blocks"), i, encoded) {
        json_int_t bytes;
        if (json_unpack(encoded, "[iI]", &origins[i], &bytes) != 0 || bytes < 0 ||
            (bytes > 0 && used == descriptor_count))
            return ldr_wire_malformed(error, "list of memory blocks");
        int device = origins[i];
        if (!localise(message, &device))
            return ldr_fail(error, LDR_ERROR_DEVICE,
                            "the weights are on the server's %s, which this process cannot see; "
                            "check CUDA_VISIBLE_DEVICES",
                            ldr_device_text(device).text);
        ldr_block *block = &weights->blocks[i];
        LDR_TRY(bytes ? ldr_block_attach(device, (uint64_t)bytes, descriptors[used++], block, error)
                      : ldr_block_allocate(device, 0, false, block, error));
        weights->block_count++;
    }
    return LDR_OK;
}

static ldr_status place_tensor(const json_t *message, json_t *place, const ldr_weights *weights,
                               const int *origins, ldr_tensor *tensor, ldr_error *error) {
    int device;
    json_int_t offset;
    if (json_unpack(place, "[iI]", &device, &offset) != 0 || offset < 0 ||
        offset % LDR_TENSOR_ALIGNMENT != 0)
        return ldr_wire_malformed(error, "place of a tensor");
    for (size_t i = 0; i < weights->block_count; i++) {
        const ldr_block *block = &weights->blocks[i];
        if (origins[i] == device && (uint64_t)offset + tensor->bytes <= block->bytes) {
            tensor->device = block->device;
            tensor->data = block->data ? (char *)block->data + offset : NULL;
            return LDR_OK;
        }
    }
    if (tensor->bytes || !localise(message, &device))
        return ldr_wire_malformed(error, "place of a tensor");
    tensor->device = device;
    return LDR_OK;
}

static ldr_status decode_origin(json_t *message, ldr_dtype stated, ldr_weights *weights,
                                ldr_error *error) {
    const char *fingerprint, *folder = json_string_value(json_object_get(message, "folder"));
    json_t *list;
    size_t length;
    if (json_unpack(message, "{ss% so}", "fingerprint", &fingerprint, &length, "sources", &list) ||
        length >= sizeof weights->fingerprint.text)
        return ldr_wire_malformed(error, "fingerprint");
    const char *twin_dtype, *twin;
    if (json_unpack(message, "{s[ss]}", "twin", &twin_dtype, &twin) == 0 &&
        ldr_equal(twin_dtype, ldr_dtype_of(stated)->name) && strlen(twin) == length)
        fingerprint = twin;
    memcpy(weights->fingerprint.text, fingerprint, length);
    weights->source_folder = folder ? ldr_arena_string(&weights->arena, folder) : NULL;
    ldr_file_identity *sources =
        LDR_NEW(&weights->arena, ldr_file_identity, json_array_size(list) + 1);
    if (!sources || (folder && !weights->source_folder))
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_int_t device, inode, size, modified;
        if (json_unpack(json_array_get(list, i), "[IIII]", &device, &inode, &size, &modified) != 0)
            return ldr_wire_malformed(error, "list of files");
        sources[i] =
            (ldr_file_identity){(uint64_t)device, (uint64_t)inode, (uint64_t)size, modified, 0};
    }
    weights->sources = sources;
    weights->source_count = json_array_size(list);
    return LDR_OK;
}

static ldr_status read_manifest(const json_t *message, const int *origins, ldr_weights *weights,
                                ldr_error *error) {
    LDR_TRY(ldr_wire_decode_outputs(json_object_get(message, "manifest"), &weights->arena,
                                    &weights->outputs, error));
    LDR_TRY(ldr_tensors_init(&weights->tensors, &weights->outputs, error));
    const json_t *places = json_object_get(message, "places");
    for (size_t i = 0; i < weights->tensors.count; i++)
        LDR_TRY(place_tensor(message, json_array_get(places, i), weights, origins,
                             &weights->tensors.items[i], error));
    return LDR_OK;
}

static ldr_status read_table(json_int_t bytes, int descriptor, ldr_weights *weights,
                             ldr_error *error) {
    size_t count;
    LDR_TRY(ldr_block_attach(LDR_HOST, (uint64_t)bytes, descriptor, &weights->table, error));
    LDR_TRY(ldr_table_check(&weights->table, &count, error));
    if (!(weights->tensors.items = malloc((count + 1) * sizeof(ldr_tensor))))
        return ldr_out_of_memory(error);
    weights->tensors.count = count;
    ldr_listing listing = listing_of(weights);
    return ldr_table_read(&weights->table, &listing, error);
}

ldr_status ldr_weights_receive(json_t *message, const int *descriptors, size_t descriptor_count,
                               ldr_dtype stated, ldr_weights *weights, ldr_error *error) {
    LDR_TRY(decode_origin(message, stated, weights, error));
    size_t block_count = json_array_size(json_object_get(message, "blocks"));
    weights->blocks = LDR_NEW(&weights->arena, ldr_block, block_count + 1);
    int *origins = LDR_NEW(&weights->arena, int, block_count + 1);
    if (!weights->blocks || !origins)
        return ldr_out_of_memory(error);
    LDR_TRY(map_blocks(message, descriptors, descriptor_count, weights, origins, error));
    json_int_t table_bytes = json_integer_value(json_object_get(message, "table"));
    LDR_TRY(table_bytes > 0 && descriptor_count > 0
                ? read_table(table_bytes, descriptors[descriptor_count - 1], weights, error)
                : read_manifest(message, origins, weights, error));
    if (!json_is_object(json_object_get(message, "report")))
        return ldr_wire_malformed(error, "report");
    localise_report(message);
    return LDR_OK;
}

ldr_status ldr_weights_read_outputs(const ldr_weights *weights, ldr_weights *described,
                                    ldr_error *error) {
    size_t length;
    const char *line = ldr_table_message(&weights->table, &length);
    json_t *message;
    ldr_status status = ldr_wire_parse(line, length, &message, error);
    if (status == LDR_OK)
        status = ldr_wire_decode_outputs(ldr_json_at(message, "weights.manifest"),
                                         &described->arena, &described->outputs, error);
    json_decref(message);
    LDR_TRY(status);
    bool agrees = described->outputs.count == weights->tensors.count;
    for (size_t i = 0; agrees && i < weights->tensors.count; i++)
        agrees = described->outputs.items[i].bytes == weights->tensors.items[i].bytes;
    return agrees ? LDR_OK : ldr_wire_malformed(error, "table of tensors");
}
