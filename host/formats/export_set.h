/* Our own exports as checkpoints: what every format does to find one whole set of files. */
#ifndef LDR_FORMATS_EXPORT_SET_H
#define LDR_FORMATS_EXPORT_SET_H

#include "host/formats/folder.h"

/* If an export into checkpoint->folder was killed while it published, turns to that export. `name`
 * is that of its pending folder. */
ldr_status ldr_export_follow_pending(ldr_checkpoint *checkpoint, const char *name,
                                     const ldr_warnings *warnings, ldr_error *error);
/* Adds to the reason that checkpoint->folder did not open, if it keeps an earlier export. */
void ldr_export_mention_kept(const ldr_checkpoint *checkpoint, ldr_error *error);

/* For ranks that were each added, in rising order, as the shard of their number and with their
 * record: checks them, and keeps one replica of each. */
ldr_status ldr_export_join_ranks(ldr_checkpoint *checkpoint, ldr_error *error);
/* The latest record must be intact and of that rank. */
ldr_status ldr_export_check_rank(const ldr_checkpoint *checkpoint, int rank, ldr_error *error);
/* Fails, naming them all, if any of `count` things is not present. They are numbered from `base`.
 */
ldr_status ldr_require_all(const char *path, const char *thing, const bool *present, int count,
                           int base, ldr_error *error);
/* Fails if separate processes are replacing the ranks of an open export, and only some have. Their
 * fingerprints, which sample the weights, may not show that. */
ldr_status ldr_export_check_replaced(const ldr_checkpoint *checkpoint, ldr_error *error);
/* Empties the list of tensors, so that they can be added anew. */
void ldr_forget_tensors(ldr_checkpoint *checkpoint);

#endif
