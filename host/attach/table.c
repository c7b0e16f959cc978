#include "host/attach/table.h"

#include "host/attach/outputs.h"

#include <string.h>

/* A later release may add fields to the end of a row. */
typedef struct header {
    uint64_t rows, row_bytes, sizes, text_bytes, message_bytes;
} header;

typedef struct row {
    uint64_t offset, bytes; /* in its block */
    uint32_t block;         /* for a tensor with no bytes, any or NONE */
    uint32_t name, dtype;   /* offsets in the text */
    uint32_t shape, ndim;   /* a run of the sizes */
    uint32_t alias_of;      /* a row, or NONE */
    int32_t rank, unused;
} row;

#define NONE UINT32_MAX

typedef struct parts {
    header head;
    char *rows, *text, *message;
    int64_t *sizes;
} parts;

static parts parts_of(const ldr_block *table) {
    parts found = {.head = *(const header *)table->data,
                   .rows = (char *)table->data + sizeof(header)};
    found.sizes = (int64_t *)(found.rows + found.head.rows * found.head.row_bytes);
    found.text = (char *)(found.sizes + found.head.sizes);
    found.message = found.text + found.head.text_bytes;
    return found;
}

/* ---- Writing ---- */

static uint32_t block_of(const ldr_listing *listing, const ldr_tensor *tensor) {
    for (size_t i = 0; i < listing->block_count; i++)
        if (listing->blocks[i].device == tensor->device)
            return (uint32_t)i;
    return NONE;
}

static uint32_t add_text(const parts *table, uint32_t *used, const char *text) {
    uint32_t start = *used;
    *used = (uint32_t)(stpcpy(table->text + start, text) + 1 - table->text);
    return start;
}

static void write_rows(const ldr_listing *listing, const parts *table) {
    uint32_t sizes = 0, text_bytes = 0;
    for (size_t i = 0; i < listing->count; i++) {
        const ldr_tensor *tensor = &listing->tensors[i];
        row *to = (row *)table->rows + i;
        *to = (row){.bytes = tensor->bytes,
                    .block = block_of(listing, tensor),
                    .shape = sizes,
                    .ndim = (uint32_t)tensor->ndim,
                    .alias_of =
                        tensor->alias_of ? (uint32_t)(tensor->alias_of - listing->tensors) : NONE,
                    .rank = tensor->rank};
        to->name = add_text(table, &text_bytes, tensor->name);
        to->dtype = add_text(table, &text_bytes, tensor->dtype);
        if (tensor->bytes > 0)
            to->offset = (uintptr_t)tensor->data - (uintptr_t)listing->blocks[to->block].data;
        for (int axis = 0; axis < tensor->ndim; axis++)
            table->sizes[sizes++] = tensor->shape[axis];
    }
}

ldr_status ldr_table_write(const ldr_listing *listing, const json_t *message, ldr_block *table,
                           ldr_error *error) {
    size_t length = message ? json_dumpb(message, NULL, 0, JSON_COMPACT) : 0;
    header head = {listing->count, sizeof(row), 0, 1, length + 1};
    for (size_t i = 0; i < listing->count; i++) {
        const ldr_tensor *tensor = &listing->tensors[i];
        head.sizes += (uint64_t)tensor->ndim;
        head.text_bytes += strlen(tensor->name) + 1 + strlen(tensor->dtype) + 1;
    }
    if (length == 0 || head.text_bytes >= NONE || head.sizes >= NONE)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_block_allocate(LDR_HOST,
                               sizeof head + head.rows * head.row_bytes +
                                   head.sizes * sizeof(int64_t) + head.text_bytes +
                                   head.message_bytes,
                               true, table, error));
    *(header *)table->data = head;
    parts written = parts_of(table);
    write_rows(listing, &written);
    if (json_dumpb(message, written.message, length, JSON_COMPACT) != length)
        return ldr_out_of_memory(error);
    written.message[length] = '\n';
    return ldr_block_seal(table, error);
}

/* ---- Reading ---- */

static bool take(uint64_t *left, uint64_t count, uint64_t size) {
    if (count > *left / size)
        return false;
    *left -= count * size;
    return true;
}

ldr_status ldr_table_check(const ldr_block *table, size_t *count, ldr_error *error) {
    const header *head = table->data;
    uint64_t left = table->bytes;
    if (!take(&left, 1, sizeof *head) || head->row_bytes < sizeof(row) ||
        head->row_bytes % sizeof(int64_t) != 0 || !take(&left, head->rows, head->row_bytes) ||
        !take(&left, head->sizes, sizeof(int64_t)) || !take(&left, head->text_bytes, 1) ||
        !take(&left, head->message_bytes, 1) || head->text_bytes == 0 ||
        parts_of(table).text[head->text_bytes - 1] != '\0')
        return ldr_wire_malformed(error, "table of tensors");
    *count = head->rows;
    return LDR_OK;
}

static bool is_sound(const row *from, const header *head, const ldr_block *block) {
    return from->name < head->text_bytes && from->dtype < head->text_bytes &&
           (uint64_t)from->shape + from->ndim <= head->sizes && from->ndim <= INT32_MAX &&
           (from->alias_of == NONE || from->alias_of < head->rows) && from->rank >= 0 &&
           from->offset % LDR_TENSOR_ALIGNMENT == 0 && from->offset <= block->bytes &&
           from->bytes <= block->bytes - from->offset;
}

ldr_status ldr_table_read(const ldr_block *table, const ldr_listing *listing, ldr_error *error) {
    static const ldr_block no_block = {.device = LDR_HOST};
    const parts found = parts_of(table);
    for (size_t i = 0; i < listing->count; i++) {
        const row *from = (const row *)(found.rows + i * found.head.row_bytes);
        const ldr_block *block =
            from->block < listing->block_count ? &listing->blocks[from->block] : &no_block;
        if (!is_sound(from, &found.head, block))
            return ldr_wire_malformed(error, "table of tensors");
        listing->tensors[i] = (ldr_tensor){
            .name = found.text + from->name,
            .dtype = found.text + from->dtype,
            .shape = found.sizes + from->shape,
            .ndim = (int32_t)from->ndim,
            .rank = from->rank,
            .bytes = from->bytes,
            .alias_of = from->alias_of == NONE ? NULL : &listing->tensors[from->alias_of],
            .data = block->data ? (char *)block->data + from->offset : NULL,
            .device = block->device,
        };
    }
    return LDR_OK;
}

const char *ldr_table_message(const ldr_block *table, size_t *length) {
    parts found = parts_of(table);
    *length = found.head.message_bytes;
    return found.message;
}
