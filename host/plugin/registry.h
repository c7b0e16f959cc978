/* Finds plugins, checks them, and keeps copies of their tables. No plugin stays mapped. */
#ifndef LDR_PLUGIN_REGISTRY_H
#define LDR_PLUGIN_REGISTRY_H

#include "host/options/settings.h"
#include "host/plugin/plugin.h"

typedef struct ldr_skipped_plugin {
    const char *path, *reason;
} ldr_skipped_plugin;

/* A zeroed registry is empty. */
typedef struct ldr_registry {
    ldr_arena arena;
    LDR_LIST(const ldr_known_plugin *) plugins; /* in order of precedence */
    LDR_LIST(ldr_skipped_plugin) skipped;
    LDR_LIST(const char *) searched;
    bool scanned, scanned_all;
} ldr_registry;

/* Adds the plugins of settings->plugin_dirs, LOADER_PLUGIN_PATH, the installed folder and
 * `families` inside that, in that order, unless it has them. A bad file, or a later one of the same
 * name, is skipped with its reason. */
ldr_status ldr_registry_scan_all(ldr_registry *registry, const ldr_settings *settings,
                                 ldr_error *error);
/* Copies in one file without listing it. A bad one is LDR_ERROR_USAGE, with the reason. */
ldr_status ldr_registry_read(ldr_registry *registry, const char *path,
                             const ldr_known_plugin **plugin, ldr_error *error);
/* The plugin that settings->plugin names, or NULL if it names none. It scans as far as it has
 * to, and leaves out `families` until a model needs it. */
ldr_status ldr_registry_choose(ldr_registry *registry, const ldr_settings *settings,
                               const ldr_known_plugin **plugin, ldr_error *error);
/* Ends an error's message with the plugins that there are, and the files that were skipped. */
void ldr_registry_explain(const ldr_registry *registry, ldr_error *error);
void ldr_registry_free(ldr_registry *registry);

#endif
