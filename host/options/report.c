/* The settings in force, and where each came from. */
#include "host/options/option.h"

#include "host/base/text.h"
#include "host/json/hjson.h"
#include "host/json/info.h"

static const char *source_of(const ldr_options *options, const ldr_settings *settings,
                             const char *key) {
    const char *origin = ldr_options_origin(options, key);
    ldr_launch launch;
    if (origin)
        return origin;
    if (ldr_equal(key, "rank") && settings->rank >= 0 && ldr_launch_read(&launch, NULL) == LDR_OK)
        return launch.rank_variable;
    if (ldr_equal(key, "dp") && settings->dp > 1 && ldr_launch_read(&launch, NULL) == LDR_OK)
        return launch.size_variable;
    return "default";
}

/* Takes over `value`. */
static bool add_setting(json_t *root, json_t *sources, const char *key, json_t *value,
                        const char *source) {
    return json_object_set_new(root, key, value) == 0 &&
           json_object_set_new(sources, key, ldr_json_text(source)) == 0;
}

static bool add_serve_section(json_t *root, json_t *sources, const ldr_options *options) {
    json_t *section = NULL;
    if (!options || !options->serve)
        return add_setting(root, sources, "serve", json_null(), "default");
    ldr_hjson_parse(options->serve, strlen(options->serve), LDR_SYNTAX_JSON, "", &section, NULL);
    return add_setting(root, sources, "serve", section, options->serve_origin);
}

static json_t *describe(const ldr_options *options, const ldr_settings *settings) {
    json_t *root = json_object(), *sources = json_object(), *warnings = json_array();
    bool fits = true;
    for (size_t i = 0; fits && i < ldr_option_count; i++) {
        const ldr_option *option = &ldr_option_table[i];
        fits = add_setting(root, sources, option->key, ldr_option_show(option, settings),
                           source_of(options, settings, option->key));
    }
    for (size_t i = 0; fits && options && i < options->notes.count; i++)
        fits = json_array_append_new(warnings, ldr_json_text(options->notes.items[i])) == 0;
    bool launched = settings->local_rank >= 0;
    fits = fits &&
           add_setting(root, sources, "local_rank",
                       launched ? json_integer(settings->local_rank) : json_null(),
                       launched ? "launcher" : "default") &&
           add_serve_section(root, sources, options) &&
           json_object_set(root, "sources", sources) == 0 &&
           json_object_set(root, "warnings", warnings) == 0;
    json_decref(sources);
    json_decref(warnings);
    if (fits)
        return root;
    json_decref(root);
    return NULL;
}

ldr_status ldr_options_report(const ldr_options *options, ldr_info **report, ldr_error *error) {
    if (!report)
        return ldr_fail(error, LDR_ERROR_USAGE, "ldr_options_report needs a place for its result");
    ldr_arena arena = {0};
    ldr_settings settings;
    ldr_warnings warnings = ldr_options_warnings(options);
    *report = NULL;
    ldr_status status = ldr_settings_resolve(options, &warnings, &arena, &settings, error);
    if (status == LDR_OK)
        status = ldr_info_new(describe(options, &settings), report, error);
    ldr_arena_free(&arena);
    return status;
}
