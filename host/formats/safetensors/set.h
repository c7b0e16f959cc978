/* safetensors files that may be an export's. */
#ifndef LDR_FORMATS_SAFETENSORS_SET_H
#define LDR_FORMATS_SAFETENSORS_SET_H

#include "host/formats/checkpoint.h"

/* Adds any safetensors file, and notes what it says of an export. */
ldr_status ldr_export_add_file(ldr_checkpoint *checkpoint, const ldr_source *source, int shard,
                               const ldr_warnings *warnings, ldr_error *error);
/* Adds the rank files of checkpoint->folder. Leaves the format NULL if it has none of ours, or has
 * a whole model. */
ldr_status ldr_export_find_ranks(ldr_checkpoint *checkpoint, const ldr_warnings *warnings,
                                 ldr_error *error);
/* Once the weights are added: refuses a set that is incomplete or mixed, extends one rank's file to
 * its set, and settles the configuration. */
ldr_status ldr_export_finish(ldr_checkpoint *checkpoint, const ldr_warnings *warnings,
                             ldr_error *error);

#endif
