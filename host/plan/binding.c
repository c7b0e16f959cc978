#include "host/plan/binding.h"

#include "host/base/text.h"
#include "host/model/description.h"
#include "host/model/gguf.h"

#include <stdlib.h>

static const char *config_path(const ldr_checkpoint *checkpoint) {
    return checkpoint->config_path ? checkpoint->config_path : checkpoint->path;
}

ldr_status ldr_bind_family(ldr_binding *binding, const ldr_known_family *family,
                           const json_t *overrides, ldr_error *error) {
    ldr_scope scope = ldr_binding_scope(binding);
    ldr_schema_free(&binding->schema);
    ldr_status status = ldr_tables_of(family, &binding->arena, &binding->tables, error);
    if (status == LDR_OK && binding->checkpoint->metadata && !binding->translated_config) {
        status = ldr_config_from_gguf(family->family, binding->checkpoint->metadata, &scope,
                                      &binding->translated_config, error);
        scope = ldr_binding_scope(binding);
    }
    if (status == LDR_OK)
        status = ldr_schema_build(&binding->tables, &scope, overrides, &binding->schema, error);
    if (status == LDR_OK)
        status = ldr_layout_build(&binding->schema, &(ldr_layout_choice){.name = "hf"},
                                  &binding->arena, &binding->hf, error);
    if (status == LDR_ERROR_MODEL)
        ldr_error_prepend(error, "%s, read by plugin %s: ", config_path(binding->checkpoint),
                          binding->plugin->name);
    LDR_TRY(status);
    binding->origins = LDR_NEW(&binding->arena, ldr_origin, binding->schema.sheets);
    if (!binding->origins)
        return ldr_out_of_memory(error);
    return binding->adapter ? ldr_find_deltas(binding, error) : LDR_OK;
}

/* An embedding that the adapter replaces sets the vocabulary. */
static ldr_status follow_vocabulary(ldr_binding *binding, ldr_error *error) {
    const ldr_schema *schema = &binding->schema;
    const ldr_bound_delta *delta =
        schema->embedding ? ldr_origin_of(binding, schema->embedding, 0)->delta : NULL;
    const ldr_stored *embedding = delta ? delta->lora->replacement : NULL;
    if (!embedding || embedding->ndim != 2 || embedding->shape[0] == schema->vocab)
        return LDR_OK;
    json_t *overrides = json_pack("{s:I}", "vocab", (json_int_t)embedding->shape[0]);
    ldr_status status = overrides
                            ? ldr_bind_family(binding, binding->tables.family, overrides, error)
                            : ldr_out_of_memory(error);
    json_decref(overrides);
    return status;
}

static ldr_dtype configured_dtype(const ldr_scope *scope) {
    const json_t *places[] = {scope->file, scope->config};
    for (size_t i = 0; i < LDR_COUNT(places); i++) {
        const char *name = json_string_value(json_object_get(places[i], "dtype"));
        if (!name)
            name = json_string_value(json_object_get(places[i], "torch_dtype"));
        if (name && ldr_dtype_castable(ldr_dtype_from_torch(name)))
            return ldr_dtype_from_torch(name);
    }
    return LDR_F32;
}

/* With no weights to look at, the configuration says what they would be. */
static void assume_weights(ldr_binding *binding) {
    const ldr_schema *schema = &binding->schema;
    ldr_dtype dtype = configured_dtype(&schema->scope);
    for (size_t i = 0; i < schema->weights.count; i++) {
        const ldr_weight *weight = &schema->weights.items[i];
        /* Publishers store a router's matrix like any other, and only its bias in fp32. */
        uint32_t wide = LDR_WEIGHT_KEEPS_FP32 | LDR_WEIGHT_BUFFER;
        for (int64_t sheet = 0; sheet < weight->sheets; sheet++)
            ldr_origin_of(binding, weight, sheet)->dtype =
                (weight->row->flags & wide) == wide ? LDR_F32 : dtype;
    }
    binding->tied = schema->tied && !binding->tables.stores_tied_head;
}

static ldr_status find_weights(ldr_binding *binding, const ldr_settings *settings,
                               const ldr_warnings *warnings, ldr_error *error) {
    if (!binding->checkpoint->format) {
        if (binding->quantised && !ldr_decodes(settings))
            ldr_warn(
                warnings,
                "only the weights show which of them are quantised, so all are counted as decoded");
        assume_weights(binding);
        return LDR_OK;
    }
    /* The raw layout leaves nothing out, so it has nothing of that kind to warn of. */
    bool raw = binding->layout == LDR_LAYOUT_RAW;
    ldr_mismatch mismatch = {0};
    ldr_status status = ldr_bind_stored(binding, raw ? NULL : warnings, &mismatch, error);
    if (status == LDR_OK)
        status = ldr_account(binding, &mismatch, settings->allow_unused && !raw, warnings, error);
    free(mismatch.missing.items);
    free(mismatch.unused.items);
    return status;
}

static void type_zeros(ldr_binding *binding) {
    ldr_dtype before = LDR_F32;
    for (size_t i = 0; i < binding->schema.weights.count; i++) {
        const ldr_weight *weight = &binding->schema.weights.items[i];
        for (int64_t sheet = 0; !weight->name && sheet < weight->sheets; sheet++)
            *ldr_origin_of(binding, weight, sheet) = (ldr_origin){.dtype = before};
        before = ldr_origin_of(binding, weight, 0)->dtype;
    }
}

/* Where transformers holds a model as it is published, the two layouts are one, and share loads. */
static void merge_equal_layouts(ldr_binding *binding) {
    ldr_table layouts = binding->tables.layouts;
    bool differs = false;
    for (uint32_t i = 0; i < layouts.count; i++)
        differs |= ldr_equal(LDR_ROWS(ldr_value, layouts)[i].name, "transformers");
    if (binding->layout == LDR_LAYOUT_TRANSFORMERS && !differs)
        binding->layout = LDR_LAYOUT_HF;
}

static ldr_status bind_weights(ldr_binding *binding, const ldr_settings *settings,
                               const ldr_warnings *warnings, ldr_error *error) {
    merge_equal_layouts(binding);
    LDR_TRY(follow_vocabulary(binding, error));
    LDR_TRY(find_weights(binding, settings, warnings, error));
    if (binding->adapter)
        LDR_TRY(ldr_bind_adapter(binding, warnings, error));
    type_zeros(binding);
    binding->complete = true;
    return LDR_OK;
}

/* The raw layout takes any encoding as stored, so a fault is held back in `fault` until the layout
 * is known. */
static ldr_status unpack(ldr_binding *binding, const ldr_settings *settings, ldr_error *fault,
                         ldr_error *error) {
    fault->status =
        ldr_is_quantised(binding->stored, &binding->unpacked, &binding->quantised, fault);
    bool wanted =
        ldr_decodes(settings) || (binding->quantised && settings->layout != LDR_LAYOUT_RAW);
    if (fault->status == LDR_OK && wanted)
        fault->status = ldr_unpack(binding->stored, &binding->unpacked, fault);
    if (fault->status == LDR_OK && wanted)
        binding->checkpoint = &binding->unpacked.view;
    binding->quantised |= fault->status != LDR_OK;
    if (fault->status == LDR_OK || (fault->status == LDR_ERROR_MODEL && !ldr_decodes(settings)))
        return LDR_OK;
    return ldr_fail(error, fault->status, "%s", fault->message);
}

static ldr_status bind_wherever_stored(ldr_binding *binding, const ldr_settings *settings,
                                       const ldr_warnings *warnings, ldr_error *error) {
    ldr_status status = bind_weights(binding, settings, warnings, error);
    if (status != LDR_ERROR_MODEL)
        return status;
    LDR_TRY(ldr_find_attribute(binding, error));
    if (!binding->stored_names.attribute)
        return status;
    /* What the family asked about the stored tensors has other answers now. */
    json_object_clear(json_object_get(binding->probes, "rows"));
    json_object_del(binding->probes, "columns");
    status = ldr_bind_family(binding, binding->tables.family, NULL, error);
    if (status != LDR_OK)
        binding->plugin = NULL;
    return status == LDR_OK ? bind_weights(binding, settings, warnings, error) : status;
}

/* `why` has the fault, if any, that unpacking held back. */
static ldr_status bind_claimed(ldr_binding *binding, const ldr_known_family *family,
                               const ldr_settings *settings, const ldr_warnings *warnings,
                               ldr_error *why, ldr_error *error) {
    ldr_status status = why->status ? why->status : ldr_bind_family(binding, family, NULL, why);
    if (status == LDR_OK)
        status = bind_wherever_stored(binding, settings, warnings, why);
    else
        binding->plugin = NULL;
    if (status == LDR_ERROR_MODEL && binding->layout == LDR_LAYOUT_RAW) {
        ldr_warn(warnings,
                 "it loads in the raw layout, as stored, but is not as its family has it: %s",
                 why->message);
        binding->tied = binding->schema.tied;
    } else if (status != LDR_OK) {
        return ldr_fail(error, status, "%s", why->message);
    }
    if (binding->plugin)
        ldr_warn_of_description(&binding->schema, config_path(binding->checkpoint), warnings);
    if (json_object_set_new(binding->probes, "tied", json_boolean(binding->tied)) != 0)
        return ldr_out_of_memory(error);
    return LDR_OK;
}

ldr_status ldr_bind(const ldr_checkpoint *checkpoint, const ldr_adapter *adapter,
                    ldr_registry *registry, const ldr_known_plugin *named,
                    const ldr_settings *settings, const ldr_warnings *warnings,
                    ldr_binding *binding, ldr_error *error) {
    *binding = (ldr_binding){.stored = checkpoint, .checkpoint = checkpoint, .adapter = adapter};
    ldr_error why;
    LDR_TRY(unpack(binding, settings, &why, error));
    const ldr_known_family *family;
    LDR_TRY(ldr_claim(binding, registry, named, settings, warnings, &family, error));
    if (family)
        LDR_TRY(bind_claimed(binding, family, settings, warnings, &why, error));
    return adapter && binding->layout == LDR_LAYOUT_RAW
               ? ldr_bind_raw_adapter(binding, warnings, error)
               : LDR_OK;
}

void ldr_binding_free(ldr_binding *binding) {
    ldr_schema_free(&binding->schema);
    ldr_names_free(&binding->stored_names);
    json_decref(binding->probes);
    json_decref(binding->translated_config);
    ldr_unpacked_free(&binding->unpacked);
    ldr_arena_free(&binding->arena);
}
