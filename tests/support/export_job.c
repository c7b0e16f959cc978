#include "tests/support/export_job.h"

#include "host/base/text.h"
#include "tests/support/support.h"

#include <dirent.h>
#include <stdlib.h>
#include <sys/stat.h>

static uint64_t first_byte(int seed, const char *name, int rank) {
    return (uint64_t)seed * 101 + strlen(name) * 31 + (uint64_t)rank * 7;
}

/* Below 64, so that no float is NaN or infinite. */
static uint8_t byte_at(uint64_t start, uint64_t offset) {
    return (uint8_t)((start + offset + offset / 61 + offset / 100003) % 64);
}

typedef struct fill_state {
    const ldr_outputs *outputs;
    int seed;
} fill_state;

static ldr_status fill(void *context, const ldr_band *bands, size_t count, ldr_progress *progress,
                       ldr_error *error) {
    const fill_state *self = context;
    uint64_t total = 0;
    for (const ldr_band *band = bands; band < bands + count; band++) {
        const ldr_output *output = &self->outputs->items[band->output];
        int rank = output->rank % (self->outputs->tp * self->outputs->pp);
        uint8_t *bytes = band->data;
        uint64_t start = first_byte(self->seed, output->name, rank);
        for (uint64_t i = 0; i < band->bytes; i++)
            bytes[i] = byte_at(start, band->offset + i);
        total += band->bytes;
    }
    if (total > LDR_MAX_BAND_BYTES)
        ck_abort_msg("the bands of one call are too large");
    return ldr_progress_add(progress, total, error);
}

static void add_output(ldr_arena *arena, ldr_outputs *outputs, int rank, const char *name,
                       ldr_dtype dtype, int64_t rows, int64_t columns) {
    int64_t shape[] = {rows, columns};
    ldr_output *output = &outputs->items[outputs->count++];
    *output = (ldr_output){.name = name,
                           .dtype = dtype,
                           .ndim = columns ? 2 : 1,
                           .shape = ldr_arena_copy(arena, shape, 2, sizeof *shape),
                           .rank = rank,
                           .split_axis = strstr(name, "norm")   ? -1
                                         : strstr(name, "up.w") ? 1
                                                                : 0,
                           .linear = strstr(name, "up.weight") != NULL,
                           .alias_of = LDR_NO_ALIAS};
    ck_assert(ldr_shape_bytes(dtype, shape, output->ndim, &output->bytes));
}

/* One layer per stage, and a tied head. */
static ldr_outputs make_outputs(ldr_arena *arena, const test_export *what, int only) {
    int tp = what->tp ? what->tp : 1, pp = what->pp ? what->pp : 1;
    ldr_outputs outputs = {.items = LDR_NEW(arena, ldr_output, 5 * (size_t)(tp * pp)),
                           .layout = what->paddle   ? LDR_LAYOUT_PARTS
                                     : what->layout ? what->layout
                                                    : LDR_LAYOUT_FUSED,
                           .tp = tp,
                           .pp = pp,
                           .rank = only,
                           .plugin = "made-up"};
    for (int i = 0; i < (only < 0 ? tp * pp : 1); i++) {
        int rank = only < 0 ? i : only, stage = rank / tp % pp;
        int64_t rows = what->long_rows ? what->long_rows : 7;
        size_t first = outputs.count;
        if (stage == 0)
            add_output(arena, &outputs, rank, "embedding", LDR_BF16, rows, 3);
        add_output(arena, &outputs, rank, text_of("layers.%d.norm.weight", stage), LDR_F32, 3, 0);
        add_output(arena, &outputs, rank, text_of("layers.%d.up.weight", stage), LDR_F64, 3, 5);
        add_output(arena, &outputs, rank, text_of("layers.%d.up.bias", stage), LDR_F16, 5, 0);
        if (stage < pp - 1)
            continue;
        add_output(arena, &outputs, rank, "lm_head", LDR_BF16, rows, 3);
        outputs.items[outputs.count - 1].tied_copy = pp > 1;
        outputs.items[outputs.count - 1].alias_of = pp > 1 ? LDR_NO_ALIAS : first;
    }
    return outputs;
}

ldr_status run_test_export(const char *out, test_export what) {
    ldr_arena arena = {0};
    ldr_outputs all = make_outputs(&arena, &what, -1);
    ldr_outputs outputs = what.one_rank ? make_outputs(&arena, &what, what.rank) : all;
    outputs.all_ranks = what.paddle ? &all : NULL;
    outputs.config = json_pack("{ss si}", "model_type", "made-up", "seed", what.seed);
    ldr_settings settings = {.format = what.paddle ? LDR_FORMAT_PADDLE : LDR_FORMAT_SAFETENSORS,
                             .dp = what.dp ? what.dp : 1,
                             .force = what.force,
                             .max_shard_size = what.max_shard_size};
    struct stat status = {0};
    ck_assert(!what.source || stat(what.source, &status) == 0);
    ldr_file_identity source = {.device = status.st_dev, .inode = status.st_ino};
    ldr_progress progress = {.report = what.progress};
    fill_state context = {&outputs, what.seed};
    ldr_export_job job = {.outputs = &outputs,
                          .settings = &settings,
                          .out = out,
                          .source_folder = what.source_folder,
                          .sources = &source,
                          .source_count = what.source != NULL,
                          .fill = fill,
                          .fill_context = &context,
                          .progress = &progress};
    memcpy(job.fingerprint.text, text_of("%032x", what.seed), sizeof job.fingerprint.text);
    json_t *written = NULL;
    if (what.on_call)
        what.on_call(true);
    ldr_status result = ldr_export_write(&job, &written, &test_error);
    if (what.on_call)
        what.on_call(false);
    ck_assert(result != LDR_OK ||
              (json_array_size(written) > 0 && progress.done == progress.total));
    json_decref(written);
    json_decref(outputs.config);
    ldr_arena_free(&arena);
    return result;
}

ldr_status open_test_checkpoint(const char *path, const ldr_checkpoint **checkpoint) {
    static ldr_files files;
    static ldr_checkpoint opened;
    ldr_checkpoint_close(&opened);
    ldr_files_close(&files);
    files = (ldr_files){0};
    *checkpoint = &opened;
    return ldr_checkpoint_open(&files, path, NULL, &opened, &test_error);
}

void *read_stored(const ldr_stored *tensor, size_t *size) {
    ldr_extent extent = ldr_matrix_extent(tensor->dtype, tensor->shape, tensor->ndim);
    int64_t element = ldr_dtype_of(tensor->dtype)->block_bytes;
    *size = (size_t)(extent.rows * extent.columns * element);
    char *bytes = calloc(*size + 1, 1);
    for (size_t k = 0; k < tensor->piece_count; k++) {
        const ldr_piece *piece = &tensor->pieces[k];
        char *file = malloc(piece->source->size);
        assert_ok(ldr_source_read(piece->source, 0, file, piece->source->size, &test_error));
        for (int64_t i = 0; i < piece->rows; i++)
            for (int64_t j = 0; j < piece->columns; j++)
                memcpy(bytes + ((piece->row + i) * extent.columns + piece->column + j) * element,
                       file + piece->offset +
                           (i * piece->strides.row + j * piece->strides.column) * element,
                       (size_t)element);
        free(file);
    }
    return bytes;
}

int assert_one_seed(const ldr_checkpoint *checkpoint) {
    const json_t *stated = json_object_get(checkpoint->config, "seed");
    ck_assert(json_is_integer(stated) && checkpoint->tensors.count >= 4);
    int seed = (int)json_integer_value(stated);
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const ldr_stored *tensor = &checkpoint->tensors.items[i];
        size_t size, same = 0;
        uint8_t *bytes = read_stored(tensor, &size);
        uint64_t start = first_byte(seed, tensor->name, tensor->shard);
        while (same < size && bytes[same] == byte_at(start, same))
            same++;
        free(bytes);
        ck_assert_msg(same == size, "%s differs at byte %zu", tensor->name, same);
        ck_assert(tensor->has_checksum);
    }
    return seed;
}

const char *folder_listing(const char *path) {
    struct dirent **entries = NULL;
    const char *listing = "";
    int count = scandir(path, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        if (!ldr_equal(entries[i]->d_name, ".") && !ldr_equal(entries[i]->d_name, ".."))
            listing = text_of("%s%s%s", listing, listing[0] ? " " : "", entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return count < 0 ? "(no folder)" : listing;
}
