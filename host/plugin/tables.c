#include "host/plugin/tables.h"

#include "host/base/checked.h"

#include <string.h>

enum { MAX_ROWS = 65536, MAX_ROW_BYTES = 4096, MAX_TEXT_BYTES = 4096 };

typedef enum field_kind { END, TEXT, OPTIONAL_TEXT, TABLE, OPTIONAL_TABLE } field_kind;

typedef struct field {
    field_kind kind;
    const char *name;
    size_t offset;
    const struct row_type *rows; /* of a table */
} field;

typedef struct row_type {
    size_t size;
    bool (*known)(const void *row); /* whether this host knows its flags; NULL if it has none */
    field fields[12];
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

#define FIELD(kind, type, name) \
    { kind, #name, offsetof(type, name), NULL }
#define VARIANT_TABLE(kind, name, rows) \
    { kind, #name, offsetof(ldr_variant, name), &(rows) }

static const row_type value_type = {
    sizeof(ldr_value), NULL, {FIELD(TEXT, ldr_value, name), FIELD(TEXT, ldr_value, expression)}};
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
static const row_type module_type = {
    sizeof(ldr_module),
    NULL,
    {FIELD(TEXT, ldr_module, name), FIELD(TEXT, ldr_module, type),
     FIELD(OPTIONAL_TEXT, ldr_module, width_in), FIELD(OPTIONAL_TEXT, ldr_module, width_out),
     FIELD(OPTIONAL_TEXT, ldr_module, when), FIELD(OPTIONAL_TEXT, ldr_module, stored)},
};
static const row_type variant_type = {
    sizeof(ldr_variant),
    variant_is_known,
    {FIELD(TEXT, ldr_variant, name), FIELD(TEXT, ldr_variant, claims),
     FIELD(OPTIONAL_TEXT, ldr_variant, base_prefix), VARIANT_TABLE(TABLE, values, value_type),
     VARIANT_TABLE(TABLE, parts, part_type), VARIANT_TABLE(OPTIONAL_TABLE, modules, module_type),
     VARIANT_TABLE(OPTIONAL_TABLE, buffers, buffer_type),
     VARIANT_TABLE(OPTIONAL_TABLE, aliases, alias_type),
     VARIANT_TABLE(OPTIONAL_TABLE, indices, value_type),
     VARIANT_TABLE(OPTIONAL_TABLE, hf_config, value_type)},
};
static const row_type plugin_type = {
    sizeof(ldr_plugin),
    NULL,
    {FIELD(TEXT, ldr_plugin, name),
     FIELD(OPTIONAL_TEXT, ldr_plugin, description),
     {TABLE, "variants", offsetof(ldr_plugin, variants), &variant_type}},
};

static ldr_status copy_row(const row_type *type, const char *row, size_t size, ldr_arena *arena,
                           void *copy, ldr_error *error);

static ldr_status copy_text(const field *place, const char **text, ldr_arena *arena,
                            ldr_error *error) {
    if (!*text)
        return place->kind == OPTIONAL_TEXT
                   ? LDR_OK
                   : ldr_fail(error, LDR_ERROR_USAGE, "%s is missing", place->name);
    if (strnlen(*text, MAX_TEXT_BYTES) == MAX_TEXT_BYTES)
        return ldr_fail(error, LDR_ERROR_USAGE, "%s is longer than %d bytes", place->name,
                        MAX_TEXT_BYTES - 1);
    *text = ldr_arena_string(arena, *text);
    return *text ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status copy_table(const field *place, ldr_table *table, ldr_arena *arena,
                             ldr_error *error) {
    if (table->count == 0 && place->kind == TABLE)
        return ldr_fail(error, LDR_ERROR_USAGE, "%s is empty", place->name);
    if (table->count > 0 && (!table->rows || table->count > MAX_ROWS))
        return ldr_fail(error, LDR_ERROR_USAGE, "%s is not a table. Make it with LDR_TABLE",
                        place->name);
    size_t size = place->rows->size;
    char *rows = ldr_arena_alloc(arena, table->count, size);
    if (!rows)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < table->count; i++) {
        ldr_status status = copy_row(place->rows, (const char *)table->rows + i * table->stride,
                                     table->stride, arena, rows + i * size, error);
        if (status != LDR_OK) {
            ldr_error_prepend(error, "%s[%zu]: ", place->name, i);
            return status;
        }
    }
    *table = (ldr_table){rows, table->count, (uint32_t)size};
    return LDR_OK;
}

/* `copy` is zeroed, which is what the fields that an older row lacks must be. */
static ldr_status copy_row(const row_type *type, const char *row, size_t size, ldr_arena *arena,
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
                        "it uses a flag, a split or a field that is unknown to version %d.%d of "
                        "the plugin interface. It needs a newer loader",
                        LDR_PLUGIN_MAJOR, LDR_PLUGIN_MINOR);
    for (const field *place = type->fields; place->kind != END; place++) {
        void *value = (char *)copy + place->offset;
        LDR_TRY(place->rows ? copy_table(place, value, arena, error)
                            : copy_text(place, value, arena, error));
    }
    return LDR_OK;
}

ldr_status ldr_copy_plugin(const ldr_plugin *plugin, ldr_arena *arena, ldr_plugin *copy,
                           ldr_error *error) {
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";
    *copy = (ldr_plugin){0};
    LDR_TRY(copy_row(&plugin_type, (const char *)plugin, plugin->size, arena, copy, error));
    if (!copy->name || !copy->name[0] || copy->name[strspn(copy->name, allowed)])
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "its name must be letters, digits, dashes, underscores and dots");
    return LDR_OK;
}
