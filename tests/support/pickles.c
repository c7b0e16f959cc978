#include "tests/support/pickles.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

void put_bytes(byte_buffer *out, const void *bytes, size_t size) {
    if (!ldr_list_reserve(&out->items, &out->capacity, out->count + size + 1, 1))
        abort();
    if (size > 0)
        memcpy(out->items + out->count, bytes, size);
    out->count += size;
}

void put_number(byte_buffer *out, uint64_t number, size_t width) {
    put_bytes(out, &number, width);
}

void pickle_text(byte_buffer *out, const char *text) {
    PUT(out, "X");
    put_number(out, strlen(text), 4);
    put_bytes(out, text, strlen(text));
}

void pickle_integer(byte_buffer *out, int64_t integer) {
    bool small = integer >= 0 && integer < 256;
    put_bytes(out, small ? "K" : "\x8A\x08", small ? 1 : 2);
    put_number(out, (uint64_t)integer, small ? 1 : 8);
}

void pickle_integers(byte_buffer *out, const int64_t *integers, int count) {
    PUT(out, "(");
    for (int i = 0; i < count; i++)
        pickle_integer(out, integers[i]);
    PUT(out, "t");
}

static void pickle_storage_key(byte_buffer *out, size_t storage) {
    char key[24];
    snprintf(key, sizeof key, "%zu", storage);
    pickle_text(out, key);
}

int add_storage(torch_writer *writer, int64_t elements, const float *values) {
    if (!LDR_PUSH(&writer->storages, (test_storage){elements, values}))
        abort();
    return (int)writer->storages.count - 1;
}

void pickle_view(torch_writer *writer, test_view view) {
    byte_buffer *out = &writer->object;
    PUT(out, "ctorch._utils\n_rebuild_tensor_v2\n((U\7storagectorch\nFloatStorage\n");
    pickle_storage_key(out, (size_t)view.storage);
    pickle_text(out, "cpu");
    pickle_integer(out, writer->storages.items[view.storage].elements);
    PUT(out, "tQ");
    pickle_integer(out, view.offset);
    pickle_integers(out, view.shape, view.ndim);
    pickle_integers(out, view.strides, view.ndim);
    PUT(out, "\x89}tR");
}

void pickle_matrix(torch_writer *writer, int64_t rows, int64_t columns, const float *values) {
    int64_t width = columns > 0 ? columns : 1;
    int storage = add_storage(writer, rows * width, values);
    pickle_view(writer, (test_view){storage, 0, columns > 0 ? 2 : 1, {rows, columns}, {width, 1}});
}

static void put_storage(byte_buffer *out, const torch_writer *writer, size_t number) {
    const test_storage *storage = &writer->storages.items[number];
    for (int64_t i = 0; i < storage->elements; i++) {
        float value = storage->values ? storage->values[i] : (float)(1000 * number + (size_t)i);
        put_bytes(out, &value, sizeof value);
    }
}

static void put_pickle(byte_buffer *out, const byte_buffer *object) {
    PUT(out, "\x80\2");
    put_bytes(out, object->items, object->count);
    PUT(out, ".");
}

static void put_legacy(byte_buffer *out, const torch_writer *writer) {
    PUT(out, "\x80\2\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19.\x80\2M\xE9\3.\x80\2}.");
    put_pickle(out, &writer->object);
    PUT(out, "\x80\2](");
    for (size_t i = 0; i < writer->storages.count; i++)
        pickle_storage_key(out, i);
    PUT(out, "e.");
    for (size_t i = 0; i < writer->storages.count; i++) {
        put_number(out, (uint64_t)writer->storages.items[i].elements, 8);
        put_storage(out, writer, i);
    }
}

/* ---- Zip ---- */

typedef struct zip_writer {
    byte_buffer *out;
    byte_buffer directory, member;
    size_t count;
    int flags;
} zip_writer;

static void put_deflated(byte_buffer *out, const byte_buffer *plain) {
    enum { HEADER = 2, TRAILER = 4 }; /* zlib's, which a zip lacks */
    uLongf length = compressBound(plain->count);
    unsigned char *packed = malloc(length);
    if (!packed || compress2(packed, &length, plain->items, plain->count, 1) != Z_OK)
        abort();
    put_bytes(out, packed + HEADER, length - HEADER - TRAILER);
    free(packed);
}

/* Adds zip->member under `name`, and empties it. Local sizes are 0 and padded, as PyTorch's are. */
static void add_member(zip_writer *zip, const char *name) {
    byte_buffer *out = zip->out, *entry = &zip->directory, *member = &zip->member;
    bool wide = zip->flags & TORCH_ZIP64, deflated = zip->flags & TORCH_DEFLATED;
    size_t header = out->count;
    PUT(out, "PK\3\4\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0");
    put_number(out, strlen(name), 2);
    put_number(out, 7, 2);
    put_bytes(out, name, strlen(name));
    PUT(out, "FB\3\0ZZZ");
    size_t start = out->count;
    if (deflated)
        put_deflated(out, member);
    else
        put_bytes(out, member->items, member->count);
    PUT(entry, "PK\1\2\0\0\0\0\0\0");
    put_number(entry, deflated ? Z_DEFLATED : 0, 6);
    put_number(entry, zip->flags & TORCH_NO_CRC ? 0 : crc32_z(0, member->items, member->count), 4);
    put_number(entry, wide ? UINT32_MAX : out->count - start, 4);
    put_number(entry, wide ? UINT32_MAX : member->count, 4);
    put_number(entry, strlen(name), 2);
    put_number(entry, wide ? 28 : 0, 4);
    put_number(entry, 0, 8);
    put_number(entry, wide ? UINT32_MAX : header, 4);
    put_bytes(entry, name, strlen(name));
    if (wide) {
        PUT(entry, "\1\0\x18\0");
        put_number(entry, member->count, 8);
        put_number(entry, out->count - start, 8);
        put_number(entry, header, 8);
    }
    zip->count++;
    member->count = 0;
}

static void finish_zip(zip_writer *zip) {
    byte_buffer *out = zip->out;
    bool wide = zip->flags & TORCH_ZIP64;
    size_t start = out->count, length = zip->directory.count;
    put_bytes(out, zip->directory.items, length);
    if (wide) {
        const uint64_t numbers[] = {zip->count, zip->count, length, start};
        PUT(out, "PK\6\6\x2C\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0");
        put_bytes(out, numbers, sizeof numbers);
        PUT(out, "PK\6\7\0\0\0\0");
        put_number(out, start + length, 8);
        put_number(out, 1, 4);
    }
    PUT(out, "PK\5\6\0\0\0\0");
    put_number(out, wide ? UINT32_MAX : zip->count << 16 | zip->count, 4);
    put_number(out, wide ? UINT32_MAX : length, 4);
    put_number(out, wide ? UINT32_MAX : start, 6);
    free(zip->directory.items);
    free(zip->member.items);
}

static void put_zip(byte_buffer *out, const torch_writer *writer, int flags) {
    zip_writer zip = {.out = out, .flags = flags};
    const char *order = flags & TORCH_BIG_ENDIAN ? "big" : "little";
    put_pickle(&zip.member, &writer->object);
    add_member(&zip, "root/data.pkl");
    put_bytes(&zip.member, order, strlen(order));
    add_member(&zip, "root/byteorder");
    if (flags & TORCH_SCRIPT)
        add_member(&zip, "root/constants.pkl");
    for (size_t i = 0; i < writer->storages.count; i++) {
        char name[40];
        snprintf(name, sizeof name, "root/data/%zu", i);
        put_storage(&zip.member, writer, i);
        add_member(&zip, name);
    }
    finish_zip(&zip);
}

void save_torch(torch_writer *writer, const char *path, int flags) {
    byte_buffer out = {0};
    if (flags & TORCH_LEGACY)
        put_legacy(&out, writer);
    else
        put_zip(&out, writer, flags);
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(out.items, out.count, 1, file) != 1 || fclose(file) != 0)
        abort();
    free(out.items);
    free(writer->object.items);
    free(writer->storages.items);
    *writer = (torch_writer){0};
}

/* ---- ZeRO ---- */

enum { MOST_ELEMENTS = 128, PADDING = -1 };

typedef struct flat {
    float values[MOST_ELEMENTS];
    int count;
} flat;

/* Appends part `rank` of `ranks` of a parameter, padded. */
static void append_part(flat *vector, char name, int elements, int rank, int ranks) {
    int part = (elements + ranks - 1) / ranks;
    for (int i = rank * part; i < (rank + 1) * part; i++)
        vector->values[vector->count++] = (float)(i < elements ? 100 * (name - 'a') + i : PADDING);
}

static void pickle_group(torch_writer *writer, flat *group, int stage, int rank, int ranks) {
    while (stage < 3 && group->count % (2 * ranks) != 0)
        group->values[group->count++] = PADDING;
    int part = stage < 3 ? group->count / ranks : group->count;
    pickle_matrix(writer, part, 0, group->values + (stage < 3 ? rank * part : 0));
}

static void save_optimizer_file(const char *folder, int stage, int rank, int ranks, int flags) {
    torch_writer writer = {0};
    byte_buffer *out = &writer.object;
    flat first = {0}, second = {0};
    int own = stage == 3 ? rank : 0, parts = stage == 3 ? ranks : 1;
    char path[PATH_MAX];
    append_part(&first, 'a', 35, own, parts);
    append_part(&first, 'b', 3, own, parts);
    append_part(&second, 'c', 8, own, parts);
    PUT(out, "}U\24optimizer_state_dict}(U\12zero_stagecdeepspeed\nZeroStageEnum\n");
    pickle_integer(out, stage);
    PUT(out, "\x85RU\17partition_count");
    pickle_integers(out, (int64_t[]){ranks, ranks}, 2);
    pickle_text(out, "exp_avg");
    pickle_matrix(&writer, 9, 0, NULL);
    pickle_text(out, stage == 3 ? "fp32_flat_groups" : "single_partition_of_fp32_groups");
    PUT(out, "(");
    pickle_group(&writer, &first, stage, rank, ranks);
    pickle_group(&writer, &second, stage, rank, ranks);
    PUT(out, "lus");
    snprintf(path, sizeof path, "%s/zero_pp_rank_%d_mp_rank_00_optim_states.pt", folder, rank);
    save_torch(&writer, path, flags);
}

static void save_model_file(const char *folder, int stage, int rank, int ranks, int flags) {
    torch_writer writer = {0};
    byte_buffer *out = &writer.object;
    flat frozen = {0}, buffer = {0};
    char path[PATH_MAX];
    append_part(&frozen, 'f', 7, rank, stage == 3 ? ranks : 1);
    append_part(&buffer, 'u', 2, 0, 1);
    PUT(out, "}(U\14param_shapes(}(U\1actorch\nSize\nK\5K\7\x86\x85RU\1bK\3\x85u}U\1cK\2K\4\x86sl"
             "U\15shared_params}U\4tiedU\1asU\23frozen_param_shapes}U\1fK\7\x85s"
             "U\26frozen_param_fragments}U\1f");
    pickle_matrix(&writer, frozen.count, 0, frozen.values);
    PUT(out, "sU\6module}(U\1u");
    pickle_matrix(&writer, buffer.count, 0, buffer.values);
    PUT(out, "U\1b");
    pickle_matrix(&writer, stage == 3 ? 0 : 3, 0, NULL);
    PUT(out, "uu");
    if (stage == 3)
        snprintf(path, sizeof path, "%s/zero_pp_rank_%d_mp_rank_00_model_states.pt", folder, rank);
    else
        snprintf(path, sizeof path, "%s/mp_rank_00_model_states.pt", folder);
    save_torch(&writer, path, flags);
}

void save_zero(const char *folder, int stage, int ranks, int flags) {
    for (int rank = 0; rank < ranks; rank++) {
        save_optimizer_file(folder, stage, rank, ranks, flags);
        if (stage == 3 || rank == 0)
            save_model_file(folder, stage, rank, ranks, flags);
    }
}
