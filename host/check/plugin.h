/* The steps of ldr_plugin_check. A step that finds a fault fails with LDR_ERROR_MODEL. */
#ifndef LDR_CHECK_PLUGIN_H
#define LDR_CHECK_PLUGIN_H

#include "host/formats/checkpoint.h"
#include "host/layout/slice.h"

/* An example is a small model that a family's tables describe, as a JSON object:
 *   "config"   its configuration
 *   "stored"   the patterns that has() and rows() find, each with its rows
 *   "change"   how it differs from the first example, for messages; absent in that one
 * This gives a new list: the family's own. If it has none they are invented: one with every
 * default, then one for each way to change a condition. */
ldr_status ldr_examples_of(const ldr_tables *tables, json_t **examples, ldr_error *error);

/* An example worked out. It may not move. */
typedef struct ldr_example {
    const ldr_known_plugin *plugin;
    const json_t *stored;
    json_t *answers; /* what the tables asked of has() and rows(), as an export records it */
    ldr_schema schema;
    ldr_layout_tensors hf;
    ldr_error doubt; /* from a step that passed: what is more likely wrong than right */
} ldr_example;

/* Free it after a failure too. */
ldr_status ldr_example_build(const ldr_known_plugin *plugin, const ldr_tables *tables,
                             const json_t *description, ldr_example *example, ldr_error *error);
void ldr_example_free(ldr_example *example);

enum { LDR_CHECK_TP = 2, LDR_CHECK_PP = 2, LDR_CHECK_MOST_TP = 16 };

ldr_status ldr_check_shapes(ldr_example *example, ldr_error *error);
ldr_status ldr_check_slips(ldr_example *example, ldr_error *error);
ldr_status ldr_check_splits(ldr_example *example, ldr_error *error);
ldr_status ldr_check_layouts(ldr_example *example, ldr_error *error);
ldr_status ldr_check_modules(ldr_example *example, ldr_error *error);
ldr_status ldr_check_round_trip(ldr_example *example, ldr_error *error);

/* Binds a real checkpoint. Whether or not that succeeds, it appends {name, nearest} to `missing`
 * and `unused` for the names that only the tables, or only the checkpoint, have. */
ldr_status ldr_check_fit(const ldr_known_plugin *plugin, const ldr_checkpoint *checkpoint,
                         json_t *missing, json_t *unused, ldr_error *error);

#endif
