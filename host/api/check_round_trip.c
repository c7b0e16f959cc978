/* Writes an example to a temporary folder, exports it fused and split, and loads that back. */
#include "host/check/plugin.h"

#include "host/api/model.h"
#include "host/options/option.h"

#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ELEMENTS = 1 << 27 };

/* Element n of the file has these bits plus n: all differ, and all are finite floats. */
static const uint32_t FIRST_BITS = 0x3f800000;

typedef struct trip {
    const ldr_example *example;
    ldr_known_family family; /* the example's, claiming every model */
    ldr_known_plugin plugin;
    const char *folder, *weights_file, *exported;
} trip;

static bool is_stored(const ldr_example *example, const ldr_layout_tensor *tensor) {
    return !example->schema.tied || ldr_first_weight(tensor) != example->schema.head;
}

static uint64_t elements_of(const ldr_layout_tensor *tensor) {
    ldr_geometry geometry = ldr_geometry_of(tensor, LDR_UNSPLIT);
    return ldr_geometry_elements(&geometry);
}

/* NULL when memory runs out. */
static json_t *shape_json(const ldr_layout_tensor *tensor) {
    ldr_geometry geometry = ldr_geometry_of(tensor, LDR_UNSPLIT);
    int64_t shape[LDR_MAX_WEIGHT_AXES + 1];
    json_t *axes = json_array();
    for (int axis = 0, ndim = ldr_geometry_shape(&geometry, shape); axis < ndim; axis++) {
        if (json_array_append_new(axes, json_integer(shape[axis])) != 0) {
            json_decref(axes);
            return NULL;
        }
    }
    return axes;
}

static ldr_status list_tensors(const ldr_example *example, json_t *header, uint64_t *elements,
                               ldr_error *error) {
    for (size_t i = 0; i < example->hf.count; i++) {
        const ldr_layout_tensor *tensor = &example->hf.items[i];
        if (!is_stored(example, tensor))
            continue;
        if (elements_of(tensor) > MAX_ELEMENTS - *elements)
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "the generated model is too large at %s. Read its sizes from the "
                            "configuration",
                            tensor->name);
        json_int_t start = (json_int_t)*elements * (json_int_t)sizeof(float);
        *elements += elements_of(tensor);
        json_t *entry =
            json_pack("{sssos[II]}", "dtype", "F32", "shape", shape_json(tensor), "data_offsets",
                      start, (json_int_t)*elements * (json_int_t)sizeof(float));
        if (json_object_set_new_nocheck(header, tensor->name, entry) != 0)
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

static ldr_status write_file(const char *path, const char *header, uint64_t elements,
                             ldr_error *error) {
    FILE *file = fopen(path, "wxe");
    uint64_t length = strlen(header);
    bool written = file && fwrite(&length, sizeof length, 1, file) == 1 && fputs(header, file) >= 0;
    for (uint32_t bits = FIRST_BITS; written && bits - FIRST_BITS < elements; bits++)
        written = fwrite(&bits, sizeof bits, 1, file) == 1;
    if (file && fclose(file) != 0)
        written = false;
    return written
               ? LDR_OK
               : ldr_fail(error, LDR_ERROR_IO, "cannot write %s: %s", path, ldr_errno_text(errno));
}

static ldr_status write_weights(const trip *tour, ldr_error *error) {
    json_t *header = json_object();
    uint64_t elements = 0;
    ldr_status status = list_tensors(tour->example, header, &elements, error);
    char *text = status == LDR_OK ? json_dumps(header, JSON_COMPACT) : NULL;
    if (status == LDR_OK)
        status =
            text ? write_file(tour->weights_file, text, elements, error) : ldr_out_of_memory(error);
    free(text);
    json_decref(header);
    return status;
}

/* As ldr_open, but with no search for a plugin, and with no launcher's rank. */
static ldr_status open_model(const trip *tour, const char *path, ldr_layout layout,
                             ldr_model **opened, ldr_error *error) {
    ldr_model *model = *opened = calloc(1, sizeof *model);
    if (!model)
        return ldr_out_of_memory(error);
    atomic_init(&model->references, 1);
    model->settings = ldr_default_settings;
    model->settings.layout = layout;
    model->settings.device = LDR_DEVICE_CPU;
    ldr_checkpoint *checkpoint = &model->checkpoint;
    LDR_TRY(ldr_checkpoint_open(&model->files, path, NULL, checkpoint, error));
    if (layout == LDR_LAYOUT_FUSED) {
        model->settings.tp = LDR_CHECK_TP;
        model->settings.pp = LDR_CHECK_PP;
        checkpoint->config = json_incref((json_t *)tour->example->schema.scope.file);
        checkpoint->exported.probes = json_incref(tour->example->answers);
    }
    /* An export leaves a foreign configuration behind, so another family must claim it. */
    bool converted = layout == LDR_LAYOUT_HF && tour->example->schema.tables->foreign_config;
    const ldr_known_plugin *plugin = converted ? tour->example->plugin : &tour->plugin;
    LDR_TRY(ldr_bind(checkpoint, NULL, &model->registry, plugin, &model->settings, NULL,
                     &model->binding, error));
    LDR_TRY(ldr_bind_outputs(&model->binding, &model->settings, &model->registry, NULL,
                             &model->bound, error));
    LDR_TRY(ldr_tensors_init(&model->tensors, &model->bound.outputs, error));
    return ldr_info_new(json_pack("{s[]}", "warnings"), &model->info, error);
}

static ldr_status compare(const ldr_example *example, const ldr_tensors *tensors,
                          ldr_error *error) {
    uint32_t bits = FIRST_BITS;
    for (size_t i = 0; i < example->hf.count; i++) {
        const ldr_layout_tensor *tensor = &example->hf.items[i];
        if (!is_stored(example, tensor))
            continue;
        const ldr_tensor *loaded = ldr_tensors_find(tensors, 0, tensor->name);
        uint64_t elements = elements_of(tensor);
        bool same = loaded && loaded->bytes == elements * sizeof bits;
        for (uint64_t n = 0; same && n < elements; n++)
            same = ((const uint32_t *)loaded->data)[n] == bits++;
        if (!same)
            return ldr_fail(error, LDR_ERROR_MODEL, "%s does not come back as it was",
                            tensor->name);
    }
    return LDR_OK;
}

static ldr_status travel(const trip *tour, ldr_error *error) {
    ldr_model *fused = NULL, *back = NULL;
    ldr_plan *plan = NULL;
    ldr_weights *weights = NULL;
    ldr_status status = write_weights(tour, error);
    if (status == LDR_OK)
        status = open_model(tour, tour->folder, LDR_LAYOUT_FUSED, &fused, error);
    if (status == LDR_OK)
        status = ldr_export(fused, tour->exported, NULL, NULL, NULL, error);
    if (status == LDR_OK)
        status = open_model(tour, tour->exported, LDR_LAYOUT_HF, &back, error);
    if (status == LDR_OK)
        status = ldr_plan_new(back, &plan, error);
    if (status == LDR_OK)
        status = ldr_load(plan, NULL, NULL, &weights, error);
    if (status == LDR_OK)
        status = compare(tour->example, ldr_weights_tensors(weights), error);
    ldr_weights_free(weights);
    ldr_plan_free(plan);
    ldr_model_free(back);
    ldr_model_free(fused);
    return status;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

ldr_status ldr_check_round_trip(ldr_example *example, ldr_error *error) {
    ldr_arena *arena = &example->schema.arena;
    const char *temporary = secure_getenv("TMPDIR");
    temporary = temporary && *temporary ? temporary : "/tmp";
    char *folder = ldr_arena_format(arena, "%s/loader-check-XXXXXX", temporary);
    if (!folder)
        return ldr_out_of_memory(error);
    if (!mkdtemp(folder))
        return ldr_fail(error, LDR_ERROR_IO, "cannot make a folder in %s: %s. Set TMPDIR",
                        temporary, ldr_errno_text(errno));

    trip tour = {.example = example,
                 .family = *example->schema.tables->family,
                 .folder = folder,
                 .weights_file = ldr_arena_format(arena, "%s/model.safetensors", folder),
                 .exported = ldr_arena_format(arena, "%s/fused", folder)};
    tour.family.claims = "true";
    tour.plugin = *example->plugin;
    tour.plugin.families = &tour.family;
    tour.plugin.family_count = 1;
    ldr_status status =
        tour.weights_file && tour.exported ? travel(&tour, error) : ldr_out_of_memory(error);
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    return status;
}
