#include "host/plan/binding.h"

#include "host/base/text.h"

static ldr_status build_schema(ldr_binding *binding, const ldr_variant *variant,
                               const json_t *overrides, ldr_error *error) {
    ldr_scope scope = ldr_binding_scope(binding);
    ldr_schema_free(&binding->schema);
    ldr_status status = ldr_schema_build(variant, &scope, overrides, &binding->schema, error);
    if (status == LDR_ERROR_MODEL) {
        const ldr_checkpoint *checkpoint = binding->checkpoint;
        ldr_error_prepend(error, "%s, read by plugin %s: ",
                          checkpoint->config_path ? checkpoint->config_path : checkpoint->path,
                          binding->plugin->tables.name);
    }
    return status;
}

/* An embedding that the adapter replaces sets the vocabulary. */
static ldr_status index_adapter(ldr_binding *binding, ldr_error *error) {
    const ldr_schema *schema = &binding->schema;
    binding->changed_names.base_prefix = schema->variant->base_prefix;
    for (size_t i = 0; i < binding->adapter->changes.count; i++) {
        const ldr_lora_delta *change = &binding->adapter->changes.items[i];
        LDR_TRY(ldr_names_add(&binding->changed_names, change->name, 0, change, error));
    }
    const ldr_alias *alias;
    const ldr_lora_delta *change =
        schema->embedding
            ? ldr_find_source(schema, &binding->changed_names, schema->embedding, 0, &alias)
            : NULL;
    const ldr_stored *embedding = change ? change->replacement : NULL;
    if (!embedding || embedding->ndim != 2 || embedding->shape[0] == schema->vocab)
        return LDR_OK;
    json_t *overrides = json_pack("{s:I}", "vocab", (json_int_t)embedding->shape[0]);
    ldr_status status = overrides ? build_schema(binding, schema->variant, overrides, error)
                                  : ldr_out_of_memory(error);
    json_decref(overrides);
    return status;
}

/* With no weights to look at, the configuration says what they would be. */
static void assume_weights(ldr_binding *binding) {
    const ldr_schema *schema = &binding->schema;
    const char *name = json_string_value(json_object_get(schema->scope.config, "dtype"));
    if (!name)
        name = json_string_value(json_object_get(schema->scope.config, "torch_dtype"));
    ldr_dtype dtype = name ? ldr_dtype_from_torch(name) : LDR_DTYPE_NONE;
    for (size_t i = 0; i < schema->weights.count; i++)
        binding->origins[i].dtype = ldr_dtype_castable(dtype) ? dtype : LDR_F32;
    binding->tied = schema->tied && !(schema->variant->flags & LDR_VARIANT_STORES_TIED_HEAD);
}

static void type_zeros(ldr_binding *binding) {
    for (size_t i = 0; i < binding->schema.weights.count; i++)
        if (!binding->schema.weights.items[i].source)
            binding->origins[i] =
                (ldr_origin){.dtype = i ? binding->origins[i - 1].dtype : LDR_F32};
}

ldr_status ldr_bind(const ldr_checkpoint *checkpoint, const ldr_adapter *adapter,
                    const ldr_registry *registry, const ldr_known_plugin *named,
                    const ldr_settings *settings, const ldr_warnings *warnings,
                    ldr_binding *binding, ldr_error *error) {
    *binding = (ldr_binding){.checkpoint = checkpoint, .adapter = adapter};
    const ldr_variant *variant;
    LDR_TRY(ldr_claim(binding, registry, named, settings, warnings, &variant, error));
    if (!variant)
        return LDR_OK;
    LDR_TRY(build_schema(binding, variant, NULL, error));
    if (adapter)
        LDR_TRY(index_adapter(binding, error));
    LDR_TRY(ldr_packing_build(&binding->schema, LDR_LAYOUT_HF, false, &binding->arena, &binding->hf,
                              error));
    binding->origins = LDR_NEW(&binding->arena, ldr_origin, binding->schema.weights.count);
    if (!binding->origins)
        return ldr_out_of_memory(error);
    if (checkpoint->format)
        LDR_TRY(ldr_bind_stored(binding, settings->allow_unused, warnings, error));
    else
        assume_weights(binding);
    if (adapter)
        LDR_TRY(ldr_bind_adapter(binding, warnings, error));
    type_zeros(binding);
    if (json_object_set_new(binding->probes, "tied", json_boolean(binding->tied)) != 0)
        return ldr_out_of_memory(error);
    return LDR_OK;
}

void ldr_binding_free(ldr_binding *binding) {
    ldr_schema_free(&binding->schema);
    ldr_names_free(&binding->stored_names);
    ldr_names_free(&binding->changed_names);
    json_decref(binding->probes);
    ldr_arena_free(&binding->arena);
}

const void *ldr_find_source(const ldr_schema *schema, const ldr_names *names,
                            const ldr_weight *weight, int shard, const ldr_alias **alias) {
    const void *entry = ldr_names_find(names, weight->source, shard);
    ldr_table aliases = schema->variant->aliases;
    *alias = NULL;
    for (uint32_t i = 0; !entry && i < aliases.count; i++) {
        const ldr_alias *row = &LDR_ROWS(ldr_alias, aliases)[i];
        if (!ldr_equal(row->source, weight->part->source))
            continue;
        char name[LDR_MAX_NAME_BYTES];
        ldr_scope scope = schema->scope;
        memcpy(scope.indices, weight->indices, sizeof scope.indices);
        if (ldr_expand_pattern(row->stored, strlen(row->stored), &scope, name, NULL) == LDR_OK)
            entry = ldr_names_find(names, name, shard);
        *alias = row;
    }
    return entry;
}
