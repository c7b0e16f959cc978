/* Copies a plugin's tables out of its library, at this host's row sizes. */
#ifndef LDR_PLUGIN_COPY_H
#define LDR_PLUGIN_COPY_H

#include "host/plugin/plugin.h"

/* Each takes the exported symbol of that version, and fills all of `plugin` but its path and its
 * identity. Tables that this host cannot follow exactly are LDR_ERROR_USAGE. */
ldr_status ldr_copy_v1(const ldr_plugin *symbol, ldr_arena *arena, ldr_known_plugin *plugin,
                       ldr_error *error);
ldr_status ldr_copy_v2(const ldr_lineage *symbol, ldr_arena *arena, ldr_known_plugin *plugin,
                       ldr_error *error);

#endif
