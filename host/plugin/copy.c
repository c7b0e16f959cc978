#include "host/plugin/copy.h"

#include "host/base/checked.h"
#include "host/plugin/spelling.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ROWS = 65536, MAX_ROW_BYTES = 4096, MAX_TEXT_BYTES = 4096, MAX_DEPTH = 24 };

typedef enum field_kind {
    END,
    TEXT,
    OPTIONAL_TEXT,
    RENAME, /* optional text of pairs */
    TABLE,
    OPTIONAL_TABLE,
    POINTER /* to one row, or NULL */
} field_kind;

typedef struct field {
    field_kind kind;
    const char *name;
    size_t offset;
    const struct row_type *rows; /* of a table or a pointer */
} field;

typedef struct row_type {
    size_t size;
    bool (*known)(const void *row); /* whether this host knows its flags; NULL if it has none */
    field fields[19];
} row_type;

static bool part_is_known(const void *row) {
    const ldr_part *part = row;
    return part->split <= LDR_SPLIT_PADDED && part->flags < 2 * LDR_PART_NEVER_CAST;
}

static bool alias_is_known(const void *row) {
    return ((const ldr_alias *)row)->flags <= LDR_ALIAS_PAIRED_ROWS;
}

static bool variant_is_known(const void *row) {
    return ((const ldr_variant *)row)->flags < 2 * LDR_VARIANT_FOREIGN_CONFIG;
}

static bool weight_is_known(const void *row) {
    const ldr_block_weight *weight = row;
    return weight->split <= LDR_SPLIT_PADDED && weight->flags < 2 * LDR_WEIGHT_NEVER_CAST;
}

static bool use_is_known(const void *row) {
    return ((const ldr_use *)row)->flags < 2 * LDR_WEIGHT_NEVER_CAST;
}

static bool family_is_known(const void *row) {
    return ((const ldr_family *)row)->flags < 2 * LDR_FAMILY_REPLACES_1_0;
}

#define FIELD(kind, type, name) \
    { kind, #name, offsetof(type, name), NULL }
#define ROWS(kind, type, name, rows) \
    { kind, #name, offsetof(type, name), &(rows) }

static const row_type value_type = {
    sizeof(ldr_value), NULL, {FIELD(TEXT, ldr_value, name), FIELD(TEXT, ldr_value, expression)}};
static const row_type module_type = {
    sizeof(ldr_module),
    NULL,
    {FIELD(TEXT, ldr_module, name), FIELD(TEXT, ldr_module, type),
     FIELD(OPTIONAL_TEXT, ldr_module, width_in), FIELD(OPTIONAL_TEXT, ldr_module, width_out),
     FIELD(OPTIONAL_TEXT, ldr_module, when), FIELD(OPTIONAL_TEXT, ldr_module, stored)},
};

static const row_type buffer_type = {sizeof(ldr_buffer), NULL, {FIELD(TEXT, ldr_buffer, suffix)}};
static const row_type alias_type = {
    sizeof(ldr_alias),
    alias_is_known,
    {FIELD(TEXT, ldr_alias, source), FIELD(TEXT, ldr_alias, stored)},
};
static const row_type part_type = {
    sizeof(ldr_part),
    part_is_known,
    {FIELD(TEXT, ldr_part, target), FIELD(OPTIONAL_TEXT, ldr_part, source),
     FIELD(TEXT, ldr_part, rows), FIELD(OPTIONAL_TEXT, ldr_part, columns),
     FIELD(OPTIONAL_TEXT, ldr_part, groups), FIELD(OPTIONAL_TEXT, ldr_part, when)},
};
static const row_type variant_type = {
    sizeof(ldr_variant),
    variant_is_known,
    {FIELD(TEXT, ldr_variant, name), FIELD(TEXT, ldr_variant, claims),
     FIELD(OPTIONAL_TEXT, ldr_variant, base_prefix), ROWS(TABLE, ldr_variant, values, value_type),
     ROWS(TABLE, ldr_variant, parts, part_type),
     ROWS(OPTIONAL_TABLE, ldr_variant, modules, module_type),
     ROWS(OPTIONAL_TABLE, ldr_variant, buffers, buffer_type),
     ROWS(OPTIONAL_TABLE, ldr_variant, aliases, alias_type),
     ROWS(OPTIONAL_TABLE, ldr_variant, indices, value_type),
     ROWS(OPTIONAL_TABLE, ldr_variant, hf_config, value_type)},
};
static const row_type plugin_type = {
    sizeof(ldr_plugin),
    NULL,
    {FIELD(TEXT, ldr_plugin, name), FIELD(OPTIONAL_TEXT, ldr_plugin, description),
     ROWS(TABLE, ldr_plugin, variants, variant_type)},
};

static const row_type weight_type = {
    sizeof(ldr_block_weight),
    weight_is_known,
    {FIELD(TEXT, ldr_block_weight, role), FIELD(OPTIONAL_TEXT, ldr_block_weight, stored),
     FIELD(TEXT, ldr_block_weight, shape), FIELD(OPTIONAL_TEXT, ldr_block_weight, groups),
     FIELD(OPTIONAL_TEXT, ldr_block_weight, bias), FIELD(OPTIONAL_TEXT, ldr_block_weight, when),
     FIELD(OPTIONAL_TEXT, ldr_block_weight, stack)},
};
static const row_type block_type = {
    sizeof(ldr_family_block),
    NULL,
    {FIELD(TEXT, ldr_family_block, role), FIELD(TEXT, ldr_family_block, type),
     ROWS(TABLE, ldr_family_block, weights, weight_type),
     ROWS(OPTIONAL_TABLE, ldr_family_block, values, value_type),
     ROWS(OPTIONAL_TABLE, ldr_family_block, layer_values, value_type),
     ROWS(OPTIONAL_TABLE, ldr_family_block, indices, value_type),
     ROWS(OPTIONAL_TABLE, ldr_family_block, layouts, value_type)},
};
static const row_type use_type = {
    sizeof(ldr_use),
    use_is_known,
    {ROWS(POINTER, ldr_use, block, block_type), FIELD(OPTIONAL_TEXT, ldr_use, path),
     FIELD(OPTIONAL_TEXT, ldr_use, as), FIELD(OPTIONAL_TEXT, ldr_use, when),
     FIELD(RENAME, ldr_use, rename), FIELD(RENAME, ldr_use, with)},
};
static const row_type skip_type = {
    sizeof(ldr_skip),
    NULL,
    {FIELD(TEXT, ldr_skip, pattern), FIELD(OPTIONAL_TEXT, ldr_skip, when),
     FIELD(OPTIONAL_TEXT, ldr_skip, what)},
};
static const row_type family_type = {
    sizeof(ldr_family),
    family_is_known,
    {FIELD(TEXT, ldr_family, name), FIELD(OPTIONAL_TEXT, ldr_family, claims),
     ROWS(POINTER, ldr_family, base, family_type), FIELD(RENAME, ldr_family, rename),
     FIELD(OPTIONAL_TEXT, ldr_family, base_prefix), FIELD(OPTIONAL_TEXT, ldr_family, text_config),
     FIELD(OPTIONAL_TEXT, ldr_family, defaults), FIELD(OPTIONAL_TEXT, ldr_family, example),
     ROWS(OPTIONAL_TABLE, ldr_family, uses, use_type),
     ROWS(OPTIONAL_TABLE, ldr_family, values, value_type),
     ROWS(OPTIONAL_TABLE, ldr_family, layer_values, value_type),
     ROWS(OPTIONAL_TABLE, ldr_family, indices, value_type),
     ROWS(OPTIONAL_TABLE, ldr_family, skipped, skip_type),
     ROWS(OPTIONAL_TABLE, ldr_family, layouts, value_type),
     ROWS(OPTIONAL_TABLE, ldr_family, modules, module_type),
     ROWS(OPTIONAL_TABLE, ldr_family, hf_config, value_type),
     ROWS(OPTIONAL_TABLE, ldr_family, to_gguf, value_type),
     ROWS(OPTIONAL_TABLE, ldr_family, from_gguf, value_type)},
};
static const row_type lineage_type = {
    sizeof(ldr_lineage),
    NULL,
    {FIELD(TEXT, ldr_lineage, name), FIELD(OPTIONAL_TEXT, ldr_lineage, description),
     ROWS(TABLE, ldr_lineage, families, family_type)},
};

typedef struct copied_row {
    const void *original, *copy;
} copied_row;

typedef struct copier {
    ldr_arena *arena;
    unsigned major, minor;           /* of the interface, in this host */
    size_t family_size, block_size;  /* in the plugin */
    LDR_LIST(copied_row) pointed_to; /* each block and base is copied once */
    int depth;
} copier;

static ldr_status copy_row(copier *self, const row_type *type, const char *row, size_t size,
                           void *copy, ldr_error *error);

static ldr_status copy_text(const copier *self, const field *place, const char **text,
                            ldr_error *error) {
    if (!*text)
        return place->kind != TEXT ? LDR_OK
                                   : ldr_fail(error, LDR_ERROR_USAGE, "%s is missing", place->name);
    if (strnlen(*text, MAX_TEXT_BYTES) == MAX_TEXT_BYTES)
        return ldr_fail(error, LDR_ERROR_USAGE, "%s is longer than %d bytes", place->name,
                        MAX_TEXT_BYTES - 1);
    if (place->kind == RENAME && !ldr_is_rename(*text))
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "%s should be pairs old=new, with spaces only between them; found \"%s\"",
                        place->name, *text);
    *text = ldr_arena_string(self->arena, *text);
    return *text ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status copy_table(copier *self, const field *place, ldr_table *table, ldr_error *error) {
    if (table->count == 0 && place->kind == TABLE)
        return ldr_fail(error, LDR_ERROR_USAGE, "%s is empty", place->name);
    if (table->count > 0 && (!table->rows || table->count > MAX_ROWS))
        return ldr_fail(error, LDR_ERROR_USAGE, "%s is not a table. Make it with LDR_TABLE",
                        place->name);
    size_t size = place->rows->size;
    char *rows = ldr_arena_alloc(self->arena, table->count, size);
    if (!rows)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < table->count; i++) {
        const char *row = (const char *)table->rows + i * table->stride;
        ldr_status status = copy_row(self, place->rows, row, table->stride, rows + i * size, error);
        if (status != LDR_OK) {
            ldr_error_prepend(error, "%s[%zu]: ", place->name, i);
            return status;
        }
    }
    *table = (ldr_table){rows, table->count, (uint32_t)size};
    return LDR_OK;
}

static ldr_status copy_pointed_to(copier *self, const field *place, const void **pointer,
                                  ldr_error *error) {
    if (!*pointer)
        return LDR_OK;
    for (size_t i = 0; i < self->pointed_to.count; i++) {
        if (self->pointed_to.items[i].original == *pointer) {
            *pointer = self->pointed_to.items[i].copy;
            return LDR_OK;
        }
    }
    if (++self->depth > MAX_DEPTH)
        return ldr_fail(error, LDR_ERROR_USAGE, "it is its own base");
    void *copy = ldr_arena_alloc(self->arena, 1, place->rows->size);
    if (!copy)
        return ldr_out_of_memory(error);
    size_t size = place->rows == &block_type ? self->block_size : self->family_size;
    LDR_TRY(copy_row(self, place->rows, *pointer, size, copy, error));
    self->depth--;
    bool noted = LDR_PUSH(&self->pointed_to, (copied_row){*pointer, copy});
    *pointer = copy;
    return noted ? LDR_OK : ldr_out_of_memory(error);
}

/* `copy` is zeroed, which is what the fields that an older row lacks must be. */
static ldr_status copy_row(copier *self, const row_type *type, const char *row, size_t size,
                           void *copy, ldr_error *error) {
    if (size == 0 || size % sizeof(void *) != 0 || size > MAX_ROW_BYTES)
        return ldr_fail(error, LDR_ERROR_USAGE, "its size is %zu bytes, where %zu are expected",
                        size, type->size);
    memcpy(copy, row, LDR_MIN(size, type->size));
    bool known = !type->known || type->known(copy);
    for (size_t i = type->size; i < size; i++)
        known &= row[i] == 0;
    if (!known)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "it uses a flag, a split or a field that is unknown to version %u.%u of "
                        "the plugin interface. It needs a newer loader",
                        self->major, self->minor);
    for (const field *place = type->fields; place->kind != END; place++) {
        void *value = (char *)copy + place->offset;
        LDR_TRY(place->kind == POINTER ? copy_pointed_to(self, place, value, error)
                : place->rows          ? copy_table(self, place, value, error)
                                       : copy_text(self, place, value, error));
    }
    return LDR_OK;
}

static ldr_status check_name(const char *name, ldr_error *error) {
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";
    if (name && name[0] && !name[strspn(name, allowed)])
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_USAGE,
                    "its name must be letters, digits, dashes, underscores and dots");
}

ldr_status ldr_copy_v1(const ldr_plugin *symbol, ldr_arena *arena, ldr_known_plugin *plugin,
                       ldr_error *error) {
    copier self = {.arena = arena, .major = LDR_PLUGIN_MAJOR, .minor = LDR_PLUGIN_MINOR};
    ldr_plugin copy = {0};
    LDR_TRY(copy_row(&self, &plugin_type, (const char *)symbol, symbol->size, &copy, error));
    ldr_known_family *families = LDR_NEW(arena, ldr_known_family, copy.variants.count);
    if (!families)
        return ldr_out_of_memory(error);
    for (uint32_t i = 0; i < copy.variants.count; i++) {
        const ldr_variant *variant = &LDR_ROWS(ldr_variant, copy.variants)[i];
        families[plugin->family_count++] = (ldr_known_family){
            variant->name, variant->claims, variant->base_prefix, true, variant, NULL};
    }
    plugin->name = copy.name;
    plugin->description = copy.description;
    plugin->major = self.major;
    plugin->minor = copy.minor;
    plugin->families = families;
    return check_name(copy.name, error);
}

static ldr_known_family known_family(const ldr_family *family) {
    ldr_known_family known = {.name = family->name,
                              .claims = family->claims,
                              .is_1_0 = family->flags & LDR_FAMILY_REPLACES_1_0,
                              .family = family};
    for (; family && !known.base_prefix; family = family->base)
        known.base_prefix = family->base_prefix;
    return known;
}

ldr_status ldr_copy_v2(const ldr_lineage *symbol, ldr_arena *arena, ldr_known_plugin *plugin,
                       ldr_error *error) {
    if (symbol->size < sizeof *symbol)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "its ldr_plugin_v2 is not that of version 2 of the plugin interface. "
                        "Define it with LDR_LINEAGE");
    copier self = {.arena = arena,
                   .major = LDR_FAMILY_MAJOR,
                   .minor = LDR_FAMILY_MINOR,
                   .family_size = symbol->families.stride,
                   .block_size = symbol->block_size};
    ldr_lineage copy = {0};
    ldr_status status =
        copy_row(&self, &lineage_type, (const char *)symbol, symbol->size, &copy, error);
    free(self.pointed_to.items);
    LDR_TRY(status);
    ldr_known_family *families = LDR_NEW(arena, ldr_known_family, copy.families.count);
    if (!families)
        return ldr_out_of_memory(error);
    for (uint32_t i = 0; i < copy.families.count; i++)
        if (LDR_ROWS(ldr_family, copy.families)[i].claims)
            families[plugin->family_count++] =
                known_family(&LDR_ROWS(ldr_family, copy.families)[i]);
    if (plugin->family_count == 0)
        return ldr_fail(error, LDR_ERROR_USAGE, "none of its families has `claims`");
    plugin->name = copy.name;
    plugin->description = copy.description;
    plugin->major = self.major;
    plugin->minor = copy.minor;
    plugin->families = families;
    return check_name(copy.name, error);
}
