/* What an export records of its layout, so that no other plugin can misread it:
 *
 *     {"interface": 2, "layout": RULES, "hf": RULES}
 *
 * `layout` says which roles each tensor holds, and `hf` what the plugin meant by those roles. Both
 * are in the form of a layout file, with an entry for every tensor. */
#ifndef LDR_LAYOUT_RECORD_H
#define LDR_LAYOUT_RECORD_H

#include "host/layout/layout.h"

/* Both give a new value, or NULL when memory runs out. */
json_t *ldr_layout_json(const ldr_layout_tensors *layout);
json_t *ldr_layout_record(unsigned interface, const ldr_layout_tensors *layout,
                          const ldr_layout_tensors *hf);

/* Fails, naming a tensor, unless the record's roles mean what they do in `hf`. */
ldr_status ldr_check_recorded_roles(const json_t *record, const ldr_layout_tensors *hf,
                                    ldr_error *error);

#endif
