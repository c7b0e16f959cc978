/* Our own exports as checkpoints: finding their files, and making sure that they are one set. */
#ifndef LDR_CHECKPOINT_EXPORT_SET_H
#define LDR_CHECKPOINT_EXPORT_SET_H

#include "host/formats/folder.h"

/* Adds any safetensors file, and notes what it says of an export. */
ldr_status ldr_export_add_file(ldr_checkpoint *checkpoint, const ldr_source *source, int shard,
                               const ldr_warnings *warnings, ldr_error *error);
/* If an export into checkpoint->folder was killed while it published, turns to that export. `name`
 * is that of its pending folder. */
ldr_status ldr_export_follow_pending(ldr_checkpoint *checkpoint, const char *name,
                                     const ldr_warnings *warnings, ldr_error *error);
/* Adds to the reason that checkpoint->folder did not open, if it keeps an earlier export. */
void ldr_export_mention_kept(const ldr_checkpoint *checkpoint, ldr_error *error);
/* Adds the rank files of checkpoint->folder. Leaves the format NULL if it has none of ours, or has
 * a whole model. */
ldr_status ldr_export_find_ranks(ldr_checkpoint *checkpoint, const ldr_warnings *warnings,
                                 ldr_error *error);
/* Once the weights are added: refuses a set that is incomplete or mixed, extends one rank's file to
 * its set, and settles the configuration. */
ldr_status ldr_export_finish(ldr_checkpoint *checkpoint, const ldr_warnings *warnings,
                             ldr_error *error);

/* For ranks that were each added, in rising order, as the shard of their number and with their
 * record: checks them, and keeps one replica of each. */
ldr_status ldr_export_join_ranks(ldr_checkpoint *checkpoint, ldr_error *error);
/* The latest record must be intact and of that rank. */
ldr_status ldr_export_check_rank(const ldr_checkpoint *checkpoint, int rank, ldr_error *error);
/* Fails, naming them all, if any of `count` things is not present. They are numbered from `base`.
 */
ldr_status ldr_require_all(const char *path, const char *thing, const bool *present, int count,
                           int base, ldr_error *error);

#endif
