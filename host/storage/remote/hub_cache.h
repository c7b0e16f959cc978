/* The Hugging Face cache, as huggingface_hub keeps it:
 *
 *     .locks/models--org--name/DIGEST.lock
 *     models--org--name/blobs/DIGEST, and DIGEST.incomplete while it arrives
 *                      /snapshots/COMMIT/path -> ../../blobs/DIGEST
 *                      /refs/main, which holds COMMIT
 */
#ifndef LDR_STORAGE_REMOTE_HUB_CACHE_H
#define LDR_STORAGE_REMOTE_HUB_CACHE_H

#include "host/storage/remote/remote.h"

/* Gives NULL if the cache lacks the site's revision. */
ldr_status ldr_cache_find_commit(const ldr_site *site, const char **found, ldr_error *error);
/* Adds the files of that commit's snapshot to the site, as all that it has. */
ldr_status ldr_cache_list(ldr_site *site, ldr_error *error);

/* Gives -1 if the cache lacks the file. */
ldr_status ldr_cache_open(ldr_node *file, int *descriptor, ldr_error *error);
/* Puts a blob that is there into its snapshot, and points the revision at that. */
ldr_status ldr_cache_link(const ldr_node *file, ldr_error *error);

/* Waits for whoever else is fetching the file. Closing *lock lets the next one in. */
ldr_status ldr_cache_lock(const ldr_node *file, ldr_progress *progress, int *lock,
                          ldr_error *error);
/* Under the lock: the incomplete blob, with what an earlier download left in it. */
ldr_status ldr_cache_open_part(const ldr_node *file, int *descriptor, ldr_error *error);
ldr_status ldr_cache_publish_part(const ldr_node *file, ldr_error *error);
void ldr_cache_drop_part(const ldr_node *file);

#endif
