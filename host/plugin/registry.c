#include "host/plugin/registry.h"

#include "host/base/text.h"
#include "host/plugin/copy.h"
#include "host/plugin/elf_check.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>

/* dlopen knows a file by its name while any thread has it open, so a plugin that has just been
 * replaced would give its old tables under its new identity. */
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;

static ldr_status copy_in(ldr_registry *registry, const char *path, ldr_known_plugin *plugin,
                          ldr_error *error) {
    /* An absolute path keeps dlopen from searching the system's folders. */
    char resolved[PATH_MAX];
    if (!realpath(path, resolved))
        return ldr_fail(error, LDR_ERROR_USAGE, "%s", ldr_errno_text(errno));
    LDR_TRY(ldr_check_plugin_file(resolved, &plugin->identity, error));
    errno = 0;
    void *library = dlopen(resolved, RTLD_NOW | RTLD_LOCAL);
    /* To skip a sound plugin would have the model load raw. */
    if (!library && errno == ENOMEM)
        return ldr_out_of_memory(error);
    if (!library)
        return ldr_fail(error, LDR_ERROR_USAGE, "it cannot be loaded: %s", dlerror());
    const ldr_lineage *v2 = dlsym(library, LDR_SYMBOL_V2);
    const ldr_plugin *v1 = v2 ? NULL : dlsym(library, LDR_SYMBOL_V1);
    ldr_status status = v2   ? ldr_copy_v2(v2, &registry->arena, plugin, error)
                        : v1 ? ldr_copy_v1(v1, &registry->arena, plugin, error)
                             : ldr_fail(error, LDR_ERROR_USAGE, LDR_NOT_A_PLUGIN);
    dlclose(library);
    return status;
}

static ldr_status read_plugin(ldr_registry *registry, const char *path,
                              const ldr_known_plugin **plugin, ldr_error *error) {
    ldr_known_plugin *known = LDR_NEW(&registry->arena, ldr_known_plugin, 1);
    if (known)
        known->path = ldr_arena_string(&registry->arena, path);
    if (!known || !known->path)
        return ldr_out_of_memory(error);
    pthread_mutex_lock(&opening);
    ldr_status status = copy_in(registry, path, known, error);
    pthread_mutex_unlock(&opening);
    LDR_TRY(status);
    *plugin = known;
    return LDR_OK;
}

ldr_status ldr_registry_read(ldr_registry *registry, const char *path,
                             const ldr_known_plugin **plugin, ldr_error *error) {
    ldr_status status = read_plugin(registry, path, plugin, error);
    if (status != LDR_OK)
        ldr_error_prepend(error, "plugin %s: ", path);
    return status;
}

static const ldr_known_plugin *find(const ldr_registry *registry, const char *name) {
    for (size_t i = 0; i < registry->plugins.count; i++)
        if (ldr_equal(registry->plugins.items[i]->name, name))
            return registry->plugins.items[i];
    return NULL;
}

static ldr_status add_file(ldr_registry *registry, const char *folder, const char *name,
                           ldr_error *error) {
    const char *path = ldr_arena_format(&registry->arena, "%s/%s", folder, name);
    const ldr_known_plugin *plugin = NULL;
    ldr_error why;
    ldr_status status = path ? read_plugin(registry, path, &plugin, &why) : LDR_ERROR_MEMORY;
    if (status == LDR_ERROR_MEMORY)
        return ldr_out_of_memory(error);
    if (status == LDR_OK) {
        const ldr_known_plugin *earlier = find(registry, plugin->name);
        /* A 1.0 plugin may have a name that a newer built-in one took later. Both then count. */
        if (!earlier || (registry->scanned_all && earlier->major == LDR_PLUGIN_MAJOR))
            return LDR_PUSH(&registry->plugins, plugin) ? LDR_OK : ldr_out_of_memory(error);
        ldr_error_set(&why, LDR_ERROR_USAGE, "%s has the same name and comes first", earlier->path);
    }
    ldr_skipped_plugin skipped = {path, ldr_arena_string(&registry->arena, why.message)};
    return skipped.reason && LDR_PUSH(&registry->skipped, skipped) ? LDR_OK
                                                                   : ldr_out_of_memory(error);
}

static ldr_status scan_folder(ldr_registry *registry, const char *folder, bool must_exist,
                              ldr_error *error) {
    if (!folder || !LDR_PUSH(&registry->searched, folder))
        return ldr_out_of_memory(error);
    ldr_files files = {0};
    ldr_folder listing = {0};
    ldr_error why;
    ldr_status status = ldr_files_list(&files, folder, &listing, &why);
    if (status == LDR_ERROR_MEMORY)
        status = ldr_out_of_memory(error);
    else if (status != LDR_OK)
        status = must_exist ? ldr_fail(error, LDR_ERROR_USAGE, "plugin folder: %s", why.message)
                            : LDR_OK;
    for (size_t i = 0; status == LDR_OK && i < listing.names.count; i++)
        if (ldr_ends_with(listing.names.items[i], ".so"))
            status = add_file(registry, folder, listing.names.items[i], error);
    free(listing.names.items);
    ldr_files_close(&files);
    return status;
}

/* Plugins are installed in loader/plugins beside the library. A program in bin/ that has the
 * library's code linked in finds them under ../lib. */
static ldr_status scan_installed(ldr_registry *registry, const char *inside, ldr_error *error) {
    static const char anchor = 0;
    char self[PATH_MAX];
    Dl_info mapped;
    bool shared =
        dladdr(&anchor, &mapped) && mapped.dli_fname && strstr(basename(mapped.dli_fname), ".so");
    if (!realpath(shared ? mapped.dli_fname : "/proc/self/exe", self))
        return errno == ENOMEM ? ldr_out_of_memory(error) : LDR_OK;
    *strrchr(self, '/') = '\0';
    return scan_folder(registry,
                       ldr_arena_format(&registry->arena, "%s%s/loader/plugins%s", self,
                                        shared ? "" : "/../lib", inside),
                       false, error);
}

static ldr_status scan(ldr_registry *registry, const ldr_settings *settings, ldr_error *error) {
    registry->scanned = true;
    for (size_t i = 0; i < settings->plugin_dir_count; i++)
        LDR_TRY(scan_folder(registry, settings->plugin_dirs[i], true, error));
    /* An empty entry is passed over: unlike in PATH, it does not mean the current folder. */
    for (const char *rest = secure_getenv("LOADER_PLUGIN_PATH"); rest && *rest;) {
        size_t length = strcspn(rest, ":");
        if (length > 0)
            LDR_TRY(scan_folder(registry, ldr_arena_text(&registry->arena, rest, length), false,
                                error));
        rest += length + (rest[length] == ':');
    }
    return scan_installed(registry, "", error);
}

/* The families that 1.0 lacked have a folder of their own, so that they come after any plugin that
 * a user installed, and replace no file of the same name. */
ldr_status ldr_registry_scan_all(ldr_registry *registry, const ldr_settings *settings,
                                 ldr_error *error) {
    if (!registry->scanned)
        LDR_TRY(scan(registry, settings, error));
    if (registry->scanned_all)
        return LDR_OK;
    registry->scanned_all = true;
    return scan_installed(registry, "/families", error);
}

ldr_status ldr_registry_choose(ldr_registry *registry, const ldr_settings *settings,
                               const ldr_known_plugin **plugin, ldr_error *error) {
    const char *wanted = settings->plugin;
    *plugin = NULL;
    if (wanted && (strchr(wanted, '/') || ldr_ends_with(wanted, ".so")))
        return ldr_registry_read(registry, wanted, plugin, error);
    if (!wanted && settings->layout == LDR_LAYOUT_RAW && !settings->lora)
        return LDR_OK;
    LDR_TRY(scan(registry, settings, error));
    if (wanted && !find(registry, wanted))
        LDR_TRY(ldr_registry_scan_all(registry, settings, error));
    *plugin = wanted ? find(registry, wanted) : NULL;
    if (*plugin || !wanted)
        return LDR_OK;
    ldr_error_set(error, LDR_ERROR_USAGE, "there is no plugin named %s", wanted);
    ldr_registry_explain(registry, error);
    return LDR_ERROR_USAGE;
}

void ldr_registry_explain(const ldr_registry *registry, ldr_error *error) {
    for (size_t i = 0; i < registry->plugins.count; i++)
        ldr_error_append(error, "%s%s",
                         i ? ", " : ". The plugins are: ", registry->plugins.items[i]->name);
    for (size_t i = 0; registry->plugins.count == 0 && i < registry->searched.count; i++)
        ldr_error_append(error, "%s%s", i ? ", " : ". No plugins were found in ",
                         registry->searched.items[i]);
    for (size_t i = 0; i < registry->skipped.count; i++)
        ldr_error_append(error, "; skipped %s: %s", registry->skipped.items[i].path,
                         registry->skipped.items[i].reason);
}

void ldr_registry_free(ldr_registry *registry) {
    free(registry->plugins.items);
    free(registry->skipped.items);
    free(registry->searched.items);
    ldr_arena_free(&registry->arena);
    *registry = (ldr_registry){0};
}
