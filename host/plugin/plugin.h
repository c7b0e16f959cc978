/* A plugin once it is copied in, whichever version of the interface it was built for. */
#ifndef LDR_PLUGIN_PLUGIN_H
#define LDR_PLUGIN_PLUGIN_H

#include "host/storage/source.h"

#include <loader/family.h>

/* In a copied plugin every table has this host's row size, so its rows are a plain array. */
#define LDR_ROWS(type, table) ((const type *)(table).rows)

/* Enough to tell whether it claims a model. ldr_tables_of gives the rest. */
typedef struct ldr_known_family {
    const char *name, *claims, *base_prefix;
    bool is_1_0;                /* of a 1.0 plugin, or it replaces one */
    const ldr_variant *variant; /* one of these two is NULL */
    const ldr_family *family;
} ldr_known_family;

typedef struct ldr_known_plugin {
    const char *name, *description, *path;
    unsigned major, minor;
    const ldr_known_family *families;
    size_t family_count;
    ldr_file_identity identity;
} ldr_known_plugin;

#endif
