/* Copies a plugin's tables out of its library, at this host's row sizes. */
#ifndef LDR_PLUGIN_TABLES_H
#define LDR_PLUGIN_TABLES_H

#include "host/base/arena.h"

#include <loader/plugin.h>

/* Tables that this host cannot follow exactly are LDR_ERROR_USAGE. */
ldr_status ldr_copy_plugin(const ldr_plugin *plugin, ldr_arena *arena, ldr_plugin *copy,
                           ldr_error *error);

#endif
