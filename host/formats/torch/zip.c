#include "host/formats/torch/zip.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/cursor.h"
#include "host/formats/limits.h"
#include "host/storage/network.h"

#include <inttypes.h>
#include <stdlib.h>
#include <zlib.h>

/* The fixed part of each record, in bytes. */
enum { LOCAL_HEADER = 30, DIRECTORY_ENTRY = 46, END = 22, END64 = 56, END64_LOCATOR = 20 };
enum { LONGEST_COMMENT = 65535, ZIP64_FIELD = 1, ENCRYPTED_FLAG = 1, STORED = 0, DEFLATED = 8 };

typedef struct directory {
    uint64_t count, length, offset;
} directory;

static ldr_status damaged(const ldr_source *source, const char *cause, ldr_error *error) {
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s is a damaged zip archive: %s. Download or copy it again", source->path,
                    cause);
}

static ldr_status read_record(ldr_cursor *cursor, const char *signature, unsigned char *record,
                              size_t length, ldr_error *error) {
    LDR_TRY(ldr_cursor_read(cursor, record, length, error));
    if (memcmp(record, signature, 4) != 0)
        return damaged(cursor->source, "a header is not where its directory says", error);
    return LDR_OK;
}

static ldr_status read_record_at(const ldr_source *source, uint64_t offset, const char *signature,
                                 unsigned char *record, size_t length, ldr_error *error) {
    ldr_cursor cursor;
    ldr_cursor_start(&cursor, source, offset, length);
    return read_record(&cursor, signature, record, length, error);
}

/* An archive's offsets count from its own start. If they put its end record before the place where
 * it was found, other bytes precede the archive, and its offsets would read those instead. */
static ldr_status check_alone(const ldr_source *source, uint64_t stated, uint64_t found,
                              ldr_error *error) {
    if (stated >= found)
        return LDR_OK;
    return ldr_fail(
        error, LDR_ERROR_MODEL,
        "%s is damaged, or is several zip archives end to end. A .distcp file is: it is "
        "a part of " LDR_TORCH_DCP,
        source->path);
}

static ldr_status find_directory(ldr_zip *zip, directory *found, ldr_error *error) {
    const ldr_source *source = zip->source;
    size_t length = LDR_MIN(source->size, END64_LOCATOR + END + LONGEST_COMMENT);
    unsigned char *tail = LDR_NEW(&zip->arena, unsigned char, length), record[END64];
    if (!tail)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_source_read(source, source->size - length, tail, length, error));
    for (size_t after = length; after >= END; after--) {
        const unsigned char *end = tail + after - END;
        if (memcmp(end, "PK\5\6", 4) != 0 || ldr_little_endian(end + 20, 2) > length - after)
            continue;
        *found = (directory){ldr_little_endian(end + 10, 2), ldr_little_endian(end + 12, 4),
                             ldr_little_endian(end + 16, 4)};
        uint64_t position = source->size - length + after - END;
        if (end - tail < END64_LOCATOR || memcmp(end - END64_LOCATOR, "PK\6\7", 4) != 0)
            return check_alone(source, found->offset + found->length, position, error);
        uint64_t stated = ldr_little_endian(end - END64_LOCATOR + 8, 8);
        LDR_TRY(check_alone(source, stated + END64 + END64_LOCATOR, position, error));
        LDR_TRY(read_record_at(source, stated, "PK\6\6", record, END64, error));
        *found = (directory){ldr_little_endian(record + 32, 8), ldr_little_endian(record + 40, 8),
                             ldr_little_endian(record + 48, 8)};
        return LDR_OK;
    }
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s is truncated: it starts as a zip archive, but its %" PRIu64
                    " bytes end without the directory. Download or copy it again",
                    source->path, source->size);
}

/* A number that did not fit its 32 bits is in the zip64 field, in this order. */
static ldr_status read_extra_fields(ldr_cursor *cursor, uint64_t length, ldr_zip_member *member,
                                    ldr_error *error) {
    uint64_t *numbers[] = {&member->length, &member->compressed_length, &member->offset};
    uint64_t end = cursor->position + length;
    while (end - cursor->position >= 4) {
        uint64_t kind, left;
        LDR_TRY(ldr_cursor_number(cursor, 2, &kind, error));
        LDR_TRY(ldr_cursor_number(cursor, 2, &left, error));
        left = LDR_MIN(left, end - cursor->position);
        for (size_t i = 0; kind == ZIP64_FIELD && i < LDR_COUNT(numbers) && left >= 8; i++) {
            if (*numbers[i] != UINT32_MAX)
                continue;
            LDR_TRY(ldr_cursor_number(cursor, 8, numbers[i], error));
            left -= 8;
        }
        LDR_TRY(ldr_cursor_skip(cursor, left, error));
    }
    return ldr_cursor_skip(cursor, end - cursor->position, error);
}

/* Only the local header knows its own padding. */
static ldr_status skip_local_header(ldr_zip_member *member, ldr_error *error) {
    const ldr_source *source = member->source;
    unsigned char header[LOCAL_HEADER];
    LDR_TRY(read_record_at(source, member->offset, "PK\3\4", header, sizeof header, error));
    member->offset +=
        sizeof header + ldr_little_endian(header + 26, 2) + ldr_little_endian(header + 28, 2);
    if (member->offset > source->size || member->compressed_length > source->size - member->offset)
        return damaged(source, "a member runs past its end, as if truncated", error);
    if (member->method == STORED && member->length != member->compressed_length)
        return damaged(source, "a member has two sizes", error);
    return LDR_OK;
}

static ldr_status read_member(ldr_checkpoint *checkpoint, ldr_cursor *cursor,
                              ldr_zip_member *member, ldr_error *error) {
    unsigned char entry[DIRECTORY_ENTRY];
    LDR_TRY(read_record(cursor, "PK\1\2", entry, sizeof entry, error));
    size_t name_length = ldr_little_endian(entry + 28, 2);
    char *name = LDR_NEW(&checkpoint->arena, char, name_length + 1);
    if (!name)
        return ldr_out_of_memory(error);
    *member = (ldr_zip_member){.name = name,
                               .source = cursor->source,
                               .method = (int)ldr_little_endian(entry + 10, 2),
                               .crc = (uint32_t)ldr_little_endian(entry + 16, 4),
                               .compressed_length = ldr_little_endian(entry + 20, 4),
                               .length = ldr_little_endian(entry + 24, 4),
                               .offset = ldr_little_endian(entry + 42, 4)};
    LDR_TRY(ldr_cursor_read(cursor, name, name_length, error));
    LDR_TRY(read_extra_fields(cursor, ldr_little_endian(entry + 30, 2), member, error));
    LDR_TRY(ldr_cursor_skip(cursor, ldr_little_endian(entry + 32, 2), error));
    if (entry[8] & ENCRYPTED_FLAG)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s is an encrypted zip archive. Unpack it first",
                        cursor->source->path);
    return LDR_OK;
}

static ldr_status list_member(ldr_checkpoint *checkpoint, ldr_zip *zip, ldr_zip_member *member,
                              ldr_error *error) {
    if (ldr_zip_find(zip, member->name))
        return damaged(zip->source, "it holds a duplicate member", error);
    if (!ldr_map_put(&zip->by_name, member->name, 0, member))
        return ldr_out_of_memory(error);
    /* PyTorch writes 0 when it is told to compute no CRC. */
    ldr_digest digest = {zip->source,    member->name,       member->offset,
                         member->length, LDR_DIGEST_ZIP_CRC, member->crc};
    if (member->method == STORED && member->crc != 0 && !LDR_PUSH(&checkpoint->digests, digest))
        return ldr_out_of_memory(error);
    return LDR_OK;
}

ldr_status ldr_zip_open(ldr_checkpoint *checkpoint, const ldr_source *source, ldr_zip *zip,
                        ldr_error *error) {
    directory found;
    ldr_cursor cursor;
    *zip = (ldr_zip){.source = source};
    LDR_TRY(find_directory(zip, &found, error));
    if (found.offset > source->size || found.length > source->size - found.offset ||
        found.count > found.length / DIRECTORY_ENTRY)
        return damaged(source, "its directory does not fit in it, as if truncated", error);
    if (found.length > LDR_MAX_HEADER_BYTES)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: its zip directory is too large: it has %" PRIu64
                        " bytes, and the limit is %d",
                        source->path, found.length, LDR_MAX_HEADER_BYTES);
    zip->members = LDR_NEW(&zip->arena, ldr_zip_member, found.count);
    uint64_t *headers = LDR_NEW(&zip->arena, uint64_t, found.count);
    if (!zip->members || !headers)
        return ldr_out_of_memory(error);
    ldr_cursor_start(&cursor, source, found.offset, found.length);
    for (uint64_t i = 0; i < found.count; i++) {
        LDR_TRY(read_member(checkpoint, &cursor, &zip->members[i], error));
        headers[i] = zip->members[i].offset;
    }
    LDR_TRY(ldr_source_read_ahead(source, headers, found.count, LOCAL_HEADER, error));
    for (uint64_t total = 0; zip->count < found.count; zip->count++) {
        ldr_zip_member *member = &zip->members[zip->count];
        LDR_TRY(skip_local_header(member, error));
        LDR_TRY(list_member(checkpoint, zip, member, error));
        total += member->compressed_length;
        if (total > source->size)
            return damaged(source, "its members overlap", error);
    }
    return LDR_OK;
}

void ldr_zip_close(ldr_zip *zip) {
    ldr_map_free(&zip->by_name);
    ldr_arena_free(&zip->arena);
    *zip = (ldr_zip){0};
}

ldr_zip_member *ldr_zip_find(const ldr_zip *zip, const char *name) {
    return ldr_map_get(&zip->by_name, name, 0);
}

/* ---- Members' bytes ---- */

enum { CHUNK_BYTES = 16384 };

static ldr_status compare_crc(const ldr_zip_member *member, uLong crc, ldr_error *error) {
    if (member->crc == 0 || member->crc == crc)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s is damaged: the CRC checksum of %s should be %08" PRIx32
                    ", and is %08lx. Download or copy it again",
                    member->source->path, member->name, member->crc, crc);
}

ldr_status ldr_zip_check(const ldr_zip_member *member, ldr_error *error) {
    unsigned char chunk[CHUNK_BYTES];
    uLong crc = 0;
    for (uint64_t done = 0; member->crc != 0 && done < member->length; done += sizeof chunk) {
        size_t length = LDR_MIN(sizeof chunk, member->length - done);
        LDR_TRY(ldr_source_read(member->source, member->offset + done, chunk, length, error));
        crc = crc32_z(crc, chunk, length);
    }
    return compare_crc(member, crc, error);
}

static ldr_status inflate_member(const ldr_zip_member *member, unsigned char *bytes,
                                 ldr_error *error) {
    unsigned char chunk[CHUNK_BYTES];
    z_stream stream = {.next_out = bytes, .avail_out = (uInt)member->length + 1};
    ldr_status status = LDR_OK;
    int result = inflateInit2(&stream, -MAX_WBITS);
    for (uint64_t done = 0; result == Z_OK && done < member->compressed_length;) {
        stream.next_in = chunk;
        stream.avail_in = (uInt)LDR_MIN(sizeof chunk, member->compressed_length - done);
        status =
            ldr_source_read(member->source, member->offset + done, chunk, stream.avail_in, error);
        done += stream.avail_in;
        result = status == LDR_OK ? inflate(&stream, Z_NO_FLUSH) : Z_ERRNO;
    }
    inflateEnd(&stream);
    LDR_TRY(status);
    if (result == Z_MEM_ERROR)
        return ldr_out_of_memory(error);
    if (result != Z_STREAM_END || stream.total_out != member->length)
        return damaged(member->source, "a compressed member does not inflate to its size", error);
    return compare_crc(member, crc32_z(0, bytes, member->length), error);
}

ldr_status ldr_zip_unpack(ldr_checkpoint *checkpoint, ldr_zip_member *member, ldr_error *error) {
    if (member->method == STORED)
        return LDR_OK;
    if (member->method != DEFLATED ||
        member->length > LDR_MAX_INFLATED_BYTES - checkpoint->inflated_bytes)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: %s is compressed, which torch.save never does, and only deflate is "
                        "supported, up to a limit of %s in all. Unpack the archive, and pack it "
                        "again with `zip -0 -r`",
                        member->source->path, member->name,
                        ldr_size_text(LDR_MAX_INFLATED_BYTES).text);
    checkpoint->inflated_bytes += member->length;
    unsigned char *bytes = malloc(member->length + 1);
    if (!bytes)
        return ldr_out_of_memory(error);
    ldr_source *inflated = NULL;
    ldr_status status = inflate_member(member, bytes, error);
    if (status == LDR_OK)
        status = ldr_files_add_memory(checkpoint->files, member->source->path, bytes,
                                      member->length, &inflated, error);
    free(bytes);
    LDR_TRY(status);
    *member = (ldr_zip_member){.name = member->name, .source = inflated, .length = member->length};
    return LDR_OK;
}
