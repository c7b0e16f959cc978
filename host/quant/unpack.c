#include "host/quant/unpack.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/limits.h"
#include "host/formats/stored.h"
#include "host/quant/encodings.h"

#include <stdio.h>
#include <stdlib.h>

/* What becomes of one stored tensor. */
typedef struct fate {
    ldr_packed *values_of;
    bool hidden;
} fate;

ldr_status ldr_is_quantised(const ldr_checkpoint *checkpoint, ldr_unpacked *unpacked,
                            bool *quantised, ldr_error *error) {
    *unpacked = (ldr_unpacked){0};
    LDR_TRY(
        ldr_quantisation_find(checkpoint, &unpacked->view.arena, &unpacked->quantisation, error));
    *quantised = unpacked->quantisation.stated;
    for (size_t i = 0; !*quantised && i < checkpoint->tensors.count; i++)
        *quantised = ldr_dtype_of(checkpoint->tensors.items[i].dtype)->codec;
    return LDR_OK;
}

static ldr_dtype decoded_dtype(const json_t *config) {
    const json_t *const places[] = {config, json_object_get(config, "text_config")};
    for (size_t i = 0; i < 2 * LDR_COUNT(places); i++) {
        const char *name =
            json_string_value(json_object_get(places[i / 2], i % 2 ? "torch_dtype" : "dtype"));
        if (name && ldr_dtype_castable(ldr_dtype_from_torch(name)))
            return ldr_dtype_from_torch(name);
    }
    return LDR_F16;
}

/* The scales of an attention module's cache go with the first of its matrices. */
static bool add_module_scales(const ldr_checkpoint *checkpoint, ldr_packed *packed, fate *fates,
                              ldr_arena *arena) {
    static const char *const suffixes[] = {"q_scale",    "k_scale",      "v_scale",     "kv_scale",
                                           "prob_scale", "k_zero_point", "v_zero_point"};
    char name[LDR_MAX_STORED_NAME_BYTES + 64];
    int length = (int)ldr_stem_length(packed->name, 2);
    for (size_t i = 0; i < LDR_COUNT(suffixes); i++) {
        snprintf(name, sizeof name, "%.*s%s", length, packed->name, suffixes[i]);
        const ldr_stored *stored =
            ldr_checkpoint_find(checkpoint, name, packed->components->stored->shard);
        if (!stored || fates[stored - checkpoint->tensors.items].hidden ||
            stored->piece_count != 1 || stored->pieces->rows * stored->pieces->columns != 1)
            continue;
        ldr_component *more = LDR_NEW(arena, ldr_component, packed->count + 1);
        if (!more)
            return false;
        memcpy(more, packed->components, packed->count * sizeof *more);
        more[packed->count++] = (ldr_component){LDR_COMPONENT_CARRIED,
                                                stored,
                                                2,
                                                suffixes[i],
                                                {LDR_WHOLE_AXIS, LDR_WHOLE_AXIS},
                                                -1,
                                                -1};
        packed->components = more;
    }
    return true;
}

/* The pieces of a weight that is packed have their strides in bytes, from cell to cell. */
static ldr_status add_weight(ldr_checkpoint *view, const ldr_packed *packed, ldr_dtype dtype,
                             ldr_error *error) {
    const ldr_component *values = packed->components;
    const ldr_cell cell = ldr_cell_of(packed->codec);
    const int64_t of_sheet = packed->outputs / packed->sheets;
    const int64_t shape[] = {packed->sheets, packed->transposed ? packed->inputs : of_sheet,
                             packed->transposed ? of_sheet : packed->inputs};
    ldr_stored weight = {.name = packed->name,
                         .file = values->stored->file,
                         .dtype = dtype,
                         .ndim = values->stored->ndim > 2 ? 3 : 2,
                         .piece_count = packed->transposed ? (size_t)packed->sheets : 1,
                         .shard = values->stored->shard,
                         .frozen = values->stored->frozen,
                         .packed = packed};
    weight.shape = shape + 3 - weight.ndim;
    if (ldr_codec_has_blocks(packed->codec)) {
        weight.ndim = values->stored->ndim;
        weight.shape = values->stored->shape;
    }
    ldr_piece whole = {values->stored->pieces->source,
                       values->stored->pieces->offset,
                       0,
                       0,
                       packed->outputs,
                       packed->inputs,
                       {(packed->inputs >> cell.input_shift) * cell.bytes, cell.bytes}};
    if (ldr_component_transposed(values))
        whole.strides =
            (ldr_strides){cell.bytes, (packed->outputs >> cell.output_shift) * cell.bytes};
    ldr_piece *pieces = LDR_NEW(&view->arena, ldr_piece, weight.piece_count);
    if (!pieces)
        return ldr_out_of_memory(error);
    pieces[0] = whole;
    /* A vector is one column, and each sheet of a transposed weight is a piece. */
    for (int64_t i = 0; (packed->transposed || weight.ndim == 1) && i < packed->sheets; i++)
        pieces[i] = (ldr_piece){whole.source,
                                whole.offset + (uint64_t)(i * of_sheet * whole.strides.row),
                                i * packed->inputs,
                                0,
                                packed->inputs,
                                of_sheet,
                                {whole.strides.column, whole.strides.row}};
    weight.pieces = pieces;
    return ldr_stored_add(view, &weight, error);
}

static ldr_status find_matrices(const ldr_checkpoint *checkpoint, ldr_unpacked *unpacked,
                                fate *fates, ldr_error *error) {
    ldr_arena *arena = &unpacked->view.arena;
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        ldr_packed *packed;
        LDR_TRY(ldr_find_packed(checkpoint, &unpacked->quantisation, &checkpoint->tensors.items[i],
                                arena, &packed, error));
        if (!packed)
            continue;
        if (!add_module_scales(checkpoint, packed, fates, arena))
            return ldr_out_of_memory(error);
        packed->transposed |=
            checkpoint->tensors.items[i].ndim == 1 && ldr_codec_has_blocks(packed->codec);
        for (size_t j = 0; j < packed->count; j++)
            fates[packed->components[j].stored - checkpoint->tensors.items].hidden = true;
        fates[i].values_of = packed;
        unpacked->matrices++;
    }
    return LDR_OK;
}

/* What is left of a packed matrix that no scheme took would pass for an ordinary tensor. */
static ldr_status refuse_stray(const ldr_stored *tensor, ldr_error *error) {
    static const char *const endings[] = {".qweight", ".weight_packed", ".weight_scale",
                                          ".weight_scale_inv", ".weight.absmax"};
    for (size_t i = 0; i < LDR_COUNT(endings); i++)
        if (ldr_ends_with(tensor->name, endings[i]))
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s: %s (%s) belongs to no weight that the model's quantization_config "
                            "describes. Is a tensor missing, or the configuration?",
                            tensor->file, tensor->name, ldr_dtype_of(tensor->dtype)->name);
    return LDR_OK;
}

static ldr_status fill_view(const ldr_checkpoint *checkpoint, ldr_unpacked *unpacked, fate *fates,
                            ldr_error *error) {
    const ldr_dtype dtype = decoded_dtype(checkpoint->config);
    LDR_TRY(find_matrices(checkpoint, unpacked, fates, error));
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const ldr_stored *tensor = &checkpoint->tensors.items[i];
        if (fates[i].values_of) {
            LDR_TRY(add_weight(&unpacked->view, fates[i].values_of, dtype, error));
        } else if (!fates[i].hidden) {
            LDR_TRY(refuse_stray(tensor, error));
            LDR_TRY(ldr_stored_add(&unpacked->view, tensor, error));
        }
    }
    return LDR_OK;
}

ldr_status ldr_unpack(const ldr_checkpoint *checkpoint, ldr_unpacked *unpacked, ldr_error *error) {
    LDR_TRY(ldr_quantisation_parse(&unpacked->quantisation, error));
    ldr_checkpoint *view = &unpacked->view;
    const ldr_checkpoint empty = *view;
    *view = *checkpoint;
    view->arena = empty.arena;
    view->tensors = empty.tensors;
    view->positions = empty.positions;
    view->name_bytes = 0;
    view->config = checkpoint->config ? ldr_config_quantised_as(checkpoint->config, NULL) : NULL;
    fate *fates = calloc(checkpoint->tensors.count + 1, sizeof *fates);
    ldr_status status = fates && (view->config || !checkpoint->config)
                            ? fill_view(checkpoint, unpacked, fates, error)
                            : ldr_out_of_memory(error);
    free(fates);
    return status;
}

void ldr_unpacked_free(ldr_unpacked *unpacked) {
    json_decref(unpacked->quantisation.stated);
    json_decref(unpacked->view.config);
    free(unpacked->view.tensors.items);
    ldr_map_free(&unpacked->view.positions);
    ldr_arena_free(&unpacked->view.arena);
    *unpacked = (ldr_unpacked){0};
}

bool ldr_is_filler_bias(const ldr_checkpoint *view, const ldr_stored *tensor) {
    static const char zeros[16 << 10];
    char buffer[LDR_MAX(sizeof zeros, LDR_MAX_STORED_NAME_BYTES + 64)];
    if (!ldr_ends_with(tensor->name, ".bias") || tensor->ndim != 1 || tensor->piece_count != 1 ||
        tensor->pieces->strides.row != 1)
        return false;
    snprintf(buffer, sizeof buffer, "%.*sweight", (int)ldr_stem_length(tensor->name, 1),
             tensor->name);
    const ldr_stored *weight = ldr_checkpoint_find(view, buffer, tensor->shard);
    uint64_t bytes = 0;
    if (!weight || !weight->packed || !ldr_component_transposed(weight->packed->components) ||
        !ldr_shape_bytes(tensor->dtype, tensor->shape, 1, &bytes))
        return false;
    for (uint64_t done = 0; done < bytes; done += sizeof zeros) {
        size_t length = LDR_MIN(bytes - done, sizeof zeros);
        if (ldr_source_read(tensor->pieces->source, tensor->pieces->offset + done, buffer, length,
                            NULL) != LDR_OK ||
            memcmp(buffer, zeros, length) != 0)
            return false;
    }
    return true;
}
