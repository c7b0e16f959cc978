/* Opens a checkpoint while others may be replacing its files. A pin holds its folder still; files
 * that are replaced within the folder are noticed afterwards, and all are then opened again. */
#include "host/checkpoint/open.h"

#include "host/base/text.h"
#include "host/formats/export_record.h"
#include "host/formats/export_set.h"
#include "host/storage/pins.h"
#include "host/storage/stamp.h"

#include <stdlib.h>
#include <uv.h>

/* The pauses double from 1 ms, and come to 4 s. */
enum { MAX_ATTEMPTS = 13 };

/* Only the last attempt's warnings are passed on. */
typedef struct held_warnings {
    ldr_arena arena;
    LDR_LIST(const char *) messages;
    bool lost;
} held_warnings;

static void hold(void *context, const char *message) {
    held_warnings *held = context;
    const char *copy = ldr_arena_string(&held->arena, message);
    held->lost |= !copy || !LDR_PUSH(&held->messages, copy);
}

ldr_status ldr_pin_model(ldr_files *files, const char *path, ldr_error *error) {
    if (ldr_is_url(path))
        return LDR_OK;
    const char *folder =
        ldr_files_is_folder(files, path) ? path : ldr_path_parent(&files->arena, path);
    return folder ? ldr_files_pin(files, folder, error) : ldr_out_of_memory(error);
}

static ldr_status attempt(ldr_files *files, const char *path, const ldr_warnings *warnings,
                          ldr_checkpoint *checkpoint, ldr_error *error) {
    LDR_TRY(ldr_pin_model(files, path, error));
    LDR_TRY(ldr_checkpoint_open_once(files, path, warnings, checkpoint, error));
    return ldr_export_check_replaced(checkpoint, error);
}

/* Whether another attempt may do better. A folder in flux explains a failure, but a whole model
 * stays whole however many logs are written beside it. */
static bool is_worth_repeating(const ldr_checkpoint *checkpoint, const ldr_files *files,
                               ldr_status status) {
    if (status == LDR_ERROR_MEMORY || status == LDR_ERROR_DENIED)
        return false;
    bool whole = status == LDR_OK && checkpoint->format &&
                 !ldr_starts_with(ldr_path_name(checkpoint->folder), LDR_PENDING_FOLDER);
    return !whole && ldr_files_in_flux(files);
}

ldr_status ldr_checkpoint_open(ldr_files *files, const char *path, const ldr_warnings *warnings,
                               ldr_checkpoint *checkpoint, ldr_error *error) {
    held_warnings held = {0};
    ldr_status status;
    *checkpoint = (ldr_checkpoint){0};
    for (unsigned attempts = 1;; attempts++) {
        status = attempt(files, path, &(ldr_warnings){hold, &held}, checkpoint, error);
        const ldr_source *outdated = ldr_files_outdated(files);
        if (outdated)
            status = ldr_fail(error, LDR_ERROR_IO,
                              "%s changed while the model was opened, so the weights could mix two "
                              "versions. Try again once nothing is writing to it",
                              outdated->path);
        if (attempts == MAX_ATTEMPTS ||
            !(outdated || is_worth_repeating(checkpoint, files, status)))
            break;
        ldr_checkpoint_close(checkpoint);
        ldr_files_close(files);
        held.messages.count = 0;
        uv_sleep(1U << (attempts - 1));
    }
    /* A stamp goes by names, which may by now lead elsewhere than the pin. */
    if (files->stamp && ldr_files_in_flux(files))
        files->stamp->sure = false;
    for (size_t i = 0; i < held.messages.count; i++)
        ldr_warn(warnings, "%s", held.messages.items[i]);
    free(held.messages.items);
    ldr_arena_free(&held.arena);
    return status == LDR_OK && held.lost ? ldr_out_of_memory(error) : status;
}
