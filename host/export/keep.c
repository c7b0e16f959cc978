/* Ranks that are separate processes replace a set file by file, and their job may die half-way.
 * So the first to come links the earlier export into a hidden folder, and the one that completes
 * the new set removes that. They may be on different machines, where locks do not reach. */
#include "host/checkpoint/open.h"
#include "host/export/steps.h"
#include "host/formats/export_record.h"
#include "host/formats/export_set.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* What a folder holds. */
typedef struct holding {
    bool complete;    /* a set of an export's files, whose fingerprints agree */
    bool whole;       /* and none of them is still to be replaced, or else all are */
    uint64_t content; /* the digest of its tensors */
} holding;

static ldr_status look_into(ldr_writer *writer, const char *folder, holding *found,
                            ldr_error *error) {
    const char *path = ldr_arena_format(&writer->staging.arena, "%s/%s", folder,
                                        writer->prefix ? writer->prefix : "");
    if (!path)
        return ldr_out_of_memory(error);
    ldr_files files = {0};
    ldr_checkpoint checkpoint;
    /* This process holds the folder's lock, which ldr_checkpoint_open would wait for. */
    ldr_status status = ldr_checkpoint_open_once(&files, path, NULL, &checkpoint, NULL);
    *found =
        (holding){.complete = status == LDR_OK && checkpoint.exported.layout != LDR_LAYOUT_UNSET};
    if (found->complete) {
        status = ldr_export_check_replaced(&checkpoint, NULL);
        found->whole = status == LDR_OK;
        found->content = ldr_set_digest(&checkpoint);
    }
    ldr_checkpoint_close(&checkpoint);
    ldr_files_close(&files);
    return status == LDR_ERROR_MEMORY ? ldr_out_of_memory(error) : LDR_OK;
}

/* Leaves out what cannot be linked: a folder, a file that another rank has just removed, or all of
 * them on a file system without links. */
static ldr_status link_set(ldr_writer *writer, int folder, const char *copy, ldr_error *error) {
    ldr_name_list names = {0};
    int target = mkdir(copy, 0777) == 0 ? ldr_folder_open(copy) : -1;
    ldr_status status = target >= 0 ? ldr_find_earlier(writer, LDR_EVERY_RANK, &names, error)
                                    : ldr_write_failure(writer->staging.folder, error);
    for (size_t i = 0; status == LDR_OK && i < names.count; i++)
        if (linkat(folder, names.items[i], target, names.items[i], 0) != 0 &&
            (errno == ENOSPC || errno == EDQUOT || errno == EIO))
            status = ldr_write_failure(writer->staging.folder, error);
    if (status == LDR_OK && !ldr_folder_flush(target))
        status = ldr_write_failure(writer->staging.folder, error);
    if (target >= 0)
        close(target);
    free(names.items);
    return status;
}

/* The work folder is deleted at the end, with all that was moved into it. */
static bool discard_kept(ldr_writer *writer, int folder, const char *as) {
    const char *path = ldr_arena_format(&writer->staging.arena, "%s/%s", writer->staging.work, as);
    return path && (renameat(folder, writer->kept, AT_FDCWD, path) == 0 || errno == ENOENT);
}

/* True also if another rank has just put its own copy there. */
static bool put_in_place(ldr_writer *writer, int folder, const char *copy) {
    if (renameat2(AT_FDCWD, copy, folder, writer->kept, RENAME_EXCHANGE) == 0)
        return true;
    return discard_kept(writer, folder, "outdated") &&
           (renameat(AT_FDCWD, copy, folder, writer->kept) == 0 || errno == ENOTEMPTY ||
            errno == EEXIST);
}

ldr_status ldr_keep_earlier(ldr_writer *writer, int folder, ldr_error *error) {
    ldr_staging *staging = &writer->staging;
    const char *copy = ldr_arena_format(&staging->arena, "%s/kept", staging->work);
    holding found;
    if (!copy)
        return ldr_out_of_memory(error);
    LDR_TRY(look_into(writer, staging->folder, &found, error));
    if (!found.whole)
        return LDR_OK;
    LDR_TRY(link_set(writer, folder, copy, error));
    /* Another machine may have begun meanwhile. It has then kept the set itself. */
    LDR_TRY(look_into(writer, copy, &found, error));
    if (!found.whole || (put_in_place(writer, folder, copy) && ldr_folder_flush(folder)))
        return LDR_OK;
    return ldr_write_failure(staging->folder, error);
}

/* Equal fingerprints are no proof, since they sample the weights. Either every rank has been
 * replaced, or the checksums show that the set holds just what it held. */
void ldr_release_earlier(ldr_writer *writer, int folder) {
    const char *kept = ldr_path_join(&writer->staging.arena, writer->staging.folder, writer->kept);
    holding now, before;
    if (!kept || faccessat(folder, writer->kept, F_OK, AT_SYMLINK_NOFOLLOW) != 0 ||
        look_into(writer, writer->staging.folder, &now, NULL) != LDR_OK || !now.complete)
        return;
    if (now.whole || (look_into(writer, kept, &before, NULL) == LDR_OK && before.complete &&
                      before.content == now.content))
        discard_kept(writer, folder, "replaced");
}
