#include "host/checkpoint/hub.h"

#include "host/base/text.h"
#include "host/formats/folder.h"
#include "host/storage/hub_folders.h"

#include <stdlib.h>

static size_t word_length(const char *text) {
    if (text[0] == '.' || text[0] == '-')
        return 0;
    return strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_.");
}

typedef struct hub_name {
    int owner_length; /* 0 for the oldest models, which have no owner */
    int length;       /* without the revision */
    const char *revision;
} hub_name;

static bool parse_name(const char *text, hub_name *name) {
    size_t first = word_length(text);
    size_t second = first > 0 && text[first] == '/' ? word_length(text + first + 1) : 0;
    size_t length = second > 0 ? first + 1 + second : first;
    *name = (hub_name){second > 0 ? (int)first : 0, (int)length,
                       text[length] == '@' ? text + length + 1 : "main"};
    return first > 0 && length < 200 && (!text[length] || text[length] == '@') &&
           ldr_path_stays_inside(name->revision);
}

/* Leaves *snapshot NULL if the revision is not there. */
static ldr_status find_snapshot(ldr_checkpoint *checkpoint, const char *repository,
                                const char *revision, const char **snapshot, ldr_error *error) {
    ldr_arena *arena = &checkpoint->arena;
    const char *reference = ldr_arena_format(arena, "%s/refs/%s", repository, revision);
    if (!reference)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_files_permit(checkpoint->files, reference, error));
    if (ldr_files_exists(checkpoint->files, reference))
        LDR_TRY(ldr_read_line_file(checkpoint, reference, &revision, error));
    const char *path = ldr_arena_format(arena, "%s/snapshots/%s", repository, revision);
    if (!path)
        return ldr_out_of_memory(error);
    LDR_TRY(ldr_files_permit(checkpoint->files, path, error));
    if (ldr_path_stays_inside(revision) && ldr_files_is_folder(checkpoint->files, path))
        *snapshot = path;
    return LDR_OK;
}

static ldr_status find_in_cache(ldr_checkpoint *checkpoint, const char *text, const hub_name *name,
                                ldr_error *error) {
    const char *named = ldr_arena_text(&checkpoint->arena, text, (size_t)name->length);
    const char *repository = named ? ldr_hub_repository_folder(&checkpoint->arena, named) : NULL;
    if (!repository)
        return ldr_out_of_memory(error);
    LDR_TRY(find_snapshot(checkpoint, repository, name->revision, &checkpoint->path, error));
    if (checkpoint->path)
        return LDR_OK;
    ldr_error_set(error, LDR_ERROR_NOT_FOUND, "%s is missing: there is no such file or folder",
                  text);
    if (name->owner_length > 0)
        ldr_error_append(
            error,
            ", and no such model in the Hugging Face cache (%.*s). To load it from the "
            "hub, name hf://%s; or first run: hf download %s%s%s",
            (int)(ldr_path_name(repository) - repository - 1), repository, text, named,
            text[name->length] ? " --revision " : "", text[name->length] ? name->revision : "");
    return LDR_ERROR_NOT_FOUND;
}

static ldr_status take_local(ldr_checkpoint *checkpoint, const char *path, ldr_error *error) {
    if (strstr(path, "models--") && ldr_files_is_folder(checkpoint->files, path))
        LDR_TRY(find_snapshot(checkpoint, path, "main", &checkpoint->path, error));
    if (!checkpoint->path)
        checkpoint->path = ldr_arena_string(&checkpoint->arena, path);
    return checkpoint->path ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status take_url(ldr_checkpoint *checkpoint, const char *url, ldr_error *error) {
    ldr_source *source;
    checkpoint->path = url;
    /* The attempt to open it gives the server's own answer. */
    return ldr_files_exists(checkpoint->files, url)
               ? LDR_OK
               : ldr_files_open(checkpoint->files, url, &source, error);
}

ldr_status ldr_locate(ldr_checkpoint *checkpoint, const char *path, ldr_error *error) {
    if (ldr_is_url(path))
        return take_url(checkpoint, path, error);
    hub_name name;
    ldr_status permitted = ldr_files_permit(checkpoint->files, path, error);
    if (permitted == LDR_OK && ldr_files_exists(checkpoint->files, path))
        return take_local(checkpoint, path, error);
    bool in_hub_form = parse_name(path, &name);
    if (permitted != LDR_OK) {
        /* The current folder may lie outside the roots while the cache lies inside. */
        bool cached = permitted == LDR_ERROR_DENIED && in_hub_form &&
                      find_in_cache(checkpoint, path, &name, NULL) == LDR_OK;
        return cached ? LDR_OK : permitted;
    }
    ldr_status status =
        in_hub_form ? find_in_cache(checkpoint, path, &name, error) : LDR_ERROR_DENIED;
    if (status != LDR_ERROR_DENIED)
        return status;
    /* Another scheme, or a URL that lost a slash by being handled as a path. */
    bool like_url = ldr_starts_with(path + word_length(path), ":/");
    return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                    "%.*s is missing: there is no such file or folder%s",
                    (int)strcspn(path, like_url ? "?" : ""), path,
                    like_url ? ". A URL must start with hf://, s3://, https:// or http://" : "");
}
