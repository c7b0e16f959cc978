/* The values of options, and the statements that ldr_options collects. Private to options/. */
#ifndef LDR_OPTIONS_OPTION_H
#define LDR_OPTIONS_OPTION_H

#include "host/base/list.h"
#include "host/options/table.h"

/* Parses `text` into the option's field. The error says only what was expected. */
ldr_status ldr_option_parse(const ldr_option *option, const char *text, ldr_arena *arena,
                            ldr_settings *settings, ldr_error *error);
/* The field's value in one spelling that parses again; null if unset. NULL without memory. */
json_t *ldr_option_show(const ldr_option *option, const ldr_settings *settings);

typedef struct ldr_statement {
    const ldr_option *option;
    const char *value;  /* normalised, so that statements which agree are equal */
    const char *origin; /* "--tp", "loader.tp in site.hjson" */
} ldr_statement;

struct ldr_options {
    ldr_arena arena;
    LDR_LIST(ldr_statement) statements; /* one per option, or per path of a repeatable one */
    LDR_LIST(const char *) notes;       /* warnings, held until the settings are resolved */
    const char *serve, *serve_origin;   /* the server's section, as JSON */
    ldr_warnings warnings;
};

/* Adds a statement unless it repeats one or means "unset". `origin` must outlive the options. */
ldr_status ldr_options_state(ldr_options *options, const ldr_option *option, const char *text,
                             const char *origin, ldr_error *error);
/* Adds the statements of a configuration: a file, text or base64. */
ldr_status ldr_options_configure(ldr_options *options, const char *configuration, ldr_error *error);
/* Where an option was first stated, or NULL. `options` may be NULL. */
const char *ldr_options_origin(const ldr_options *options, const char *key);

/* This process's place among those that a launcher started. */
typedef struct ldr_launch {
    int rank, local_rank, size; /* size is 1 without a launcher; local_rank may be -1 */
    const char *rank_variable, *size_variable;
} ldr_launch;

ldr_status ldr_launch_read(ldr_launch *launch, ldr_error *error);
/* For `device=local`. It is -1 only for a process that runs alone. */
ldr_status ldr_launch_require_local_rank(int *local_rank, ldr_error *error);

#endif
