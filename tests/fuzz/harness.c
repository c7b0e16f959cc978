#include "tests/fuzz/harness.h"

#include "host/base/checked.h"
#include "host/formats/json_text.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void report_finding(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: does not hold: %s\n", file, line, condition);
    abort();
}

char *file_from_input(const uint8_t *data, size_t size) {
    char *bytes = calloc(size + 1, 1);
    REQUIRE(bytes);
    memcpy(bytes, data, size);
    if (strncmp(bytes, "AUTOSIZE", 8) == 0) {
        size_t values;
        const char *end = ldr_json_value_end(bytes + 8, bytes + size, &values);
        uint64_t length = (uint64_t)(end - bytes - 8) + strspn(end, " ");
        memcpy(bytes, &length, sizeof length);
    }
    return bytes;
}

static char folder[PATH_MAX];
static DIR *listing;

static void empty_folder(void) {
    rewinddir(listing);
    for (const struct dirent *entry; (entry = readdir(listing));)
        unlinkat(dirfd(listing), entry->d_name, 0);
}

static void remove_folder(void) {
    empty_folder();
    rmdir(folder);
}

static void make_folder(void) {
    const char *temporary = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/loader-fuzz-XXXXXX", temporary ? temporary : "/tmp");
    REQUIRE(mkdtemp(folder));
    listing = opendir(folder);
    REQUIRE(listing && atexit(remove_folder) == 0);
}

static void write_entry(const uint8_t *entry, size_t size) {
    static const char name_end[] = " <==\n";
    char name[80] = "";
    const uint8_t *mark = memmem(entry, LDR_MIN(size, sizeof name), name_end, strlen(name_end));
    if (!mark)
        return;
    memcpy(name, entry, (size_t)(mark - entry));
    /* Without a slash, a name cannot leave the folder. */
    int file = strchr(name, '/') ? -1 : openat(dirfd(listing), name, O_WRONLY | O_CREAT, 0600);
    if (file < 0)
        return;
    size_t start = (size_t)(mark - entry) + strlen(name_end);
    char *bytes = file_from_input(entry + start, size - start);
    REQUIRE(write(file, bytes, size - start) == (ssize_t)(size - start));
    free(bytes);
    close(file);
}

const char *folder_from_input(const uint8_t *data, size_t size) {
    static const char separator[] = "\n==> ";
    if (!listing)
        make_folder();
    empty_folder();
    const uint8_t *end = data + size, *entry = memmem(data, size, separator, strlen(separator));
    while (entry) {
        entry += strlen(separator);
        const uint8_t *next = memmem(entry, (size_t)(end - entry), separator, strlen(separator));
        write_entry(entry, (size_t)((next ? next : end) - entry));
        entry = next;
    }
    return folder;
}

static void check_tensor(const ldr_stored *tensor) {
    uint64_t bytes;
    REQUIRE(tensor->dtype != LDR_DTYPE_NONE);
    REQUIRE(ldr_shape_bytes(tensor->dtype, tensor->shape, tensor->ndim, &bytes));
    ldr_extent extent = ldr_matrix_extent(tensor->dtype, tensor->shape, tensor->ndim);
    int64_t element = ldr_element_bytes(ldr_dtype_of(tensor->dtype)->element), covered = 0;
    for (size_t i = 0; i < tensor->piece_count; i++) {
        const ldr_piece *piece = &tensor->pieces[i];
        REQUIRE(piece->rows > 0 && piece->row >= 0 && piece->row + piece->rows <= extent.rows);
        REQUIRE(piece->columns > 0 && piece->column >= 0 &&
                piece->column + piece->columns <= extent.columns);
        REQUIRE(piece->strides.row >= 0 && piece->strides.column >= 0);
        int64_t last =
            (piece->rows - 1) * piece->strides.row + (piece->columns - 1) * piece->strides.column;
        REQUIRE(piece->offset + (uint64_t)((last + 1) * element) <= piece->source->size);
        covered += piece->rows * piece->columns;
    }
    REQUIRE(covered == extent.rows * extent.columns);
}

void check_outcome(ldr_status status, const ldr_checkpoint *checkpoint, const ldr_error *error) {
    if (status != LDR_OK) {
        REQUIRE(error->status == status && error->message[0]);
        return;
    }
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const ldr_stored *tensor = &checkpoint->tensors.items[i];
        REQUIRE(tensor->shard >= 0 && tensor->shard < checkpoint->shard_count);
        check_tensor(tensor);
    }
    for (size_t i = 0; i < checkpoint->digests.count; i++) {
        const ldr_digest *range = &checkpoint->digests.items[i];
        REQUIRE(range->offset + range->length <= range->source->size);
    }
}
