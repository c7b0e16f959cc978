/* Reading files behind URLs: headers from what was fetched ahead, and weights as streams. */
#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/storage/handle.h"
#include "host/storage/network.h"
#include "host/storage/remote/fetch.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum {
    /* The first request for a file. Most headers fit, and it takes no longer than a smaller one. */
    PROBE_BYTES = 32 << 10,
    /* The least that a later one asks for. Reads that follow each other double it. */
    MIN_FETCH_BYTES = 4096,
    MAX_AHEAD_BYTES = 4 << 20,
    MAX_EXTENT_BYTES = 96 << 20,
    /* How far into a file it is worth reading from its start again. */
    MAX_SKIPPED_BYTES = 16 << 20
};

static ldr_node *node_of(const ldr_source *source) {
    return source->store == &ldr_remote_store ? source->handle : NULL;
}

int ldr_remote_descriptor(const ldr_source *source) {
    return node_of(source) ? atomic_load(&node_of(source)->descriptor) : -1;
}

bool ldr_source_is_remote(const ldr_source *source) {
    return node_of(source) && ldr_remote_descriptor(source) < 0;
}

static ldr_fetch fetch_of(ldr_node *file, uint64_t offset, char *buffer, uint64_t length) {
    return (ldr_fetch){.site = file->site,
                       .file = file,
                       .next = offset,
                       .stop = offset + length,
                       .end = offset + length,
                       .buffer = buffer};
}

static bool note_seen(ldr_node *file, const ldr_held *extent) {
    if (!ldr_node_is_unversioned(file))
        return true;
    ldr_seen seen = {extent->offset, extent->length, XXH3_64bits(extent->bytes, extent->length)};
    uv_mutex_lock(&file->site->remote->lock);
    bool noted = LDR_PUSH(&file->seen, seen);
    uv_mutex_unlock(&file->site->remote->lock);
    return noted;
}

/* ---- Fetching ahead ---- */

/* Takes the extent's bytes. */
static bool hold(ldr_node *file, ldr_held extent) {
    ldr_remote *remote = file->site->remote;
    bool held = note_seen(file, &extent);
    uv_mutex_lock(&remote->lock);
    held = held && LDR_PUSH(&file->extents, extent);
    remote->extent_bytes += extent.length + 1;
    uv_mutex_unlock(&remote->lock);
    if (!held)
        free(extent.bytes);
    return held;
}

/* Runs fetches that have no buffers yet, and holds what they get. It ends and frees them. They have
 * room for one more, which is the page if there is one. */
static ldr_status fetch_and_hold(ldr_fetch *fetches, size_t count, ldr_fetch *page,
                                 ldr_error *error) {
    ldr_held *extents = calloc(count + 1, sizeof *extents);
    bool fits = extents;
    for (size_t i = 0; fits && i < count; i++) {
        extents[i].offset = fetches[i].next;
        fetches[i].buffer = extents[i].bytes = malloc(fetches[i].stop - fetches[i].next + 1);
        fits = extents[i].bytes;
    }
    if (page)
        fetches[count] = *page;
    ldr_status status =
        fits ? ldr_fetch_all(fetches, count + (page != NULL), LDR_HEADERS_AT_ONCE, NULL, error)
             : LDR_OK;
    if (page)
        *page = fetches[count];
    for (size_t i = 0; extents && i < count; i++) {
        ldr_fetch *fetch = &fetches[i];
        extents[i].length = fetch->stop - extents[i].offset;
        if (fits && status == LDR_OK && !fetch->given_up && !fetch->file->absent_code) {
            fits = hold(fetch->file, extents[i]);
            fetch->file->is_file = true;
            if (!fetch->file->is_page) /* which would not show that a folder is there */
                ldr_node_found(fetch->file, true);
        } else {
            free(extents[i].bytes);
            fetch->file->probed &= !fetch->probe;
        }
        ldr_fetch_end(fetch);
    }
    free(extents);
    free(fetches);
    return fits ? status : ldr_out_of_memory(error);
}

ldr_status ldr_probe(ldr_node *const *files, size_t count, bool once, ldr_fetch *page,
                     ldr_error *error) {
    for (size_t i = 0; i < count; i++)
        LDR_TRY(ldr_copy_find(files[i], error));
    ldr_fetch *fetches = calloc(count + 1, sizeof *fetches);
    if (!fetches)
        return ldr_out_of_memory(error);
    size_t unknown = 0;
    for (size_t i = 0; i < count; i++) {
        ldr_node *file = files[i];
        if (file->probed || file->absent_code || atomic_load(&file->descriptor) >= 0)
            continue;
        fetches[unknown] = fetch_of(file, 0, NULL, LDR_MIN(file->size, PROBE_BYTES));
        fetches[unknown].probe = true;
        fetches[unknown++].once = once;
    }
    return fetch_and_hold(fetches, unknown, page, error);
}

ldr_status ldr_fetch_extents(ldr_node *const *files, const ldr_held *extents, size_t count,
                             ldr_error *error) {
    ldr_fetch *fetches = calloc(count + 1, sizeof *fetches);
    if (!fetches)
        return ldr_out_of_memory(error);
    /* What does not fit is fetched when it is read. */
    size_t taken = 0;
    for (uint64_t bytes = count ? files[0]->site->remote->extent_bytes : 0; taken < count;
         taken++) {
        bytes += extents[taken].length + sizeof *fetches;
        if (bytes > MAX_EXTENT_BYTES)
            break;
        fetches[taken] = fetch_of(files[taken], extents[taken].offset, NULL, extents[taken].length);
    }
    return fetch_and_hold(fetches, taken, NULL, error);
}

ldr_status ldr_source_read_ahead(const ldr_source *source, const uint64_t *offsets, size_t count,
                                 size_t length, ldr_error *error) {
    if (!ldr_source_is_remote(source) || node_of(source)->ignores_ranges)
        return LDR_OK;
    ldr_arena arena = {0};
    ldr_node **files = LDR_NEW(&arena, ldr_node *, count);
    ldr_held *extents = LDR_NEW(&arena, ldr_held, count);
    size_t inside = 0;
    for (size_t i = 0; files && extents && i < count; i++) {
        files[inside] = node_of(source);
        extents[inside] = (ldr_held){offsets[i], length, NULL};
        inside += ldr_source_check_range(source, offsets[i], length, NULL) == LDR_OK;
    }
    ldr_status status = files && extents ? ldr_fetch_extents(files, extents, inside, error)
                                         : ldr_out_of_memory(error);
    ldr_arena_free(&arena);
    return status;
}

/* ---- Single reads ---- */

static bool take_from(const ldr_held *extent, ldr_fetch *wanted) {
    uint64_t before = wanted->next;
    ldr_fetch_deliver(wanted, extent->offset, extent->bytes, extent->length);
    return wanted->next > before;
}

/* Fills the front of the window from what is held, and gives how much to ask for after that. */
static uint64_t take_held(ldr_node *file, ldr_fetch *wanted) {
    ldr_remote *remote = file->site->remote;
    uv_mutex_lock(&remote->lock);
    size_t count = file->extents.count, start = file->latest_extent;
    for (size_t i = 0; i < 2 * count && wanted->next < wanted->stop; i++)
        if (take_from(&file->extents.items[(start + i) % count], wanted))
            file->latest_extent = (start + i) % count;
    uint64_t ahead = MIN_FETCH_BYTES;
    if (remote->ahead_in == file) {
        take_from(&remote->ahead, wanted);
        if (wanted->next == remote->ahead.offset + remote->ahead.length)
            ahead = LDR_MIN(2 * remote->ahead.length, MAX_AHEAD_BYTES);
    }
    uv_mutex_unlock(&remote->lock);
    return LDR_MIN(LDR_MAX(ahead, wanted->stop - wanted->next), file->size - wanted->next);
}

static ldr_status fetch_extent(ldr_node *file, const ldr_held *extent, ldr_error *error) {
    ldr_fetch fetch = fetch_of(file, extent->offset, extent->bytes, extent->length);
    ldr_status status = ldr_fetch_all(&fetch, 1, 1, NULL, error);
    ldr_fetch_end(&fetch);
    return status != LDR_OK || note_seen(file, extent) ? status : ldr_out_of_memory(error);
}

static ldr_status fetch_rest(ldr_node *file, ldr_fetch *wanted, uint64_t length, ldr_error *error) {
    ldr_remote *remote = file->site->remote;
    if (length > MAX_AHEAD_BYTES)
        return fetch_extent(file, &(ldr_held){wanted->next, length, wanted->buffer}, error);
    ldr_held extent = {wanted->next, length, malloc(length)};
    ldr_status status =
        extent.bytes ? fetch_extent(file, &extent, error) : ldr_out_of_memory(error);
    char *unused = extent.bytes;
    if (status == LDR_OK) {
        take_from(&extent, wanted);
        uv_mutex_lock(&remote->lock);
        unused = remote->ahead.bytes;
        remote->ahead = extent;
        remote->ahead_in = file;
        uv_mutex_unlock(&remote->lock);
    }
    free(unused);
    return status;
}

/* While a model is being opened, only its headers and its small files are fetched. */
static bool copies_now(const ldr_node *file, const ldr_fetch *wanted, bool whole) {
    bool held = wanted->next == wanted->stop;
    return ldr_copy_wanted(file) && (!held || ldr_copy_is_cached(file)) &&
           (whole || !atomic_load(&file->site->remote->opening) ||
            (file->ignores_ranges && wanted->stop > MAX_SKIPPED_BYTES));
}

ldr_status ldr_remote_read(const ldr_source *source, uint64_t offset, void *buffer, size_t length,
                           ldr_error *error) {
    ldr_node *file = node_of(source);
    if (ldr_source_is_remote(source)) {
        ldr_fetch wanted = fetch_of(file, offset, buffer, length);
        uint64_t rest = take_held(file, &wanted);
        if (!copies_now(file, &wanted, length == source->size))
            return wanted.next < wanted.stop ? fetch_rest(file, &wanted, rest, error) : LDR_OK;
        LDR_TRY(ldr_copy_make(file, NULL, error));
    }
    int failure = ldr_read_fully(ldr_remote_descriptor(source), offset, buffer, length, length);
    return failure ? ldr_read_failure(source, offset, failure, error) : LDR_OK;
}

/* ---- Reading in bulk ---- */

ldr_status ldr_sources_prepare(const ldr_source *const *sources, size_t count,
                               ldr_progress *progress, ldr_error *error) {
    for (size_t i = 0; progress && i < count; i++)
        if (node_of(sources[i]) && ldr_copy_wanted(node_of(sources[i])))
            progress->total += sources[i]->size;
    for (size_t i = 0; i < count; i++)
        if (node_of(sources[i]) && ldr_copy_wanted(node_of(sources[i])))
            LDR_TRY(ldr_copy_make(node_of(sources[i]), progress, error));
    return LDR_OK;
}

struct ldr_stream {
    ldr_remote *remote;
    ldr_client *client;
    ldr_fetch fetch;
};

void ldr_reader_close(ldr_reader *reader) {
    struct ldr_stream *stream = reader->open;
    if (!stream)
        return;
    ldr_fetch_end(&stream->fetch);
    if (stream->client)
        ldr_client_return(stream->remote, stream->client);
    free(stream);
    reader->open = NULL;
}

static ldr_status open_stream(ldr_reader *reader, ldr_node *file, uint64_t offset, uint64_t end,
                              ldr_error *error) {
    ldr_reader_close(reader);
    reader->open = calloc(1, sizeof *reader->open);
    if (!reader->open)
        return ldr_out_of_memory(error);
    reader->open->remote = file->site->remote;
    reader->open->fetch = fetch_of(file, offset, NULL, end - offset);
    return ldr_client_borrow(reader->open->remote, &reader->open->client, error);
}

ldr_status ldr_reader_read(ldr_reader *reader, const ldr_source *source, uint64_t offset,
                           void *buffer, size_t length, ldr_error *error) {
    ldr_node *file = node_of(source);
    if (!ldr_source_is_remote(source) || ldr_copy_wanted(file) || length == 0)
        return ldr_source_read(source, offset, buffer, length, error);
    LDR_TRY(ldr_source_check_range(source, offset, length, error));
    const ldr_fetch *open = reader->open ? &reader->open->fetch : NULL;
    ldr_status status = LDR_OK;
    if (!open || open->file != file || offset < open->next || offset + length > open->end)
        status = open_stream(reader, file, offset,
                             LDR_MAX(offset + length, LDR_MIN(reader->until, file->size)), error);
    if (status == LDR_OK)
        status = ldr_fetch_window(reader->open->client, &reader->open->fetch, offset, buffer,
                                  length, reader->progress, error);
    if (status != LDR_OK)
        ldr_reader_close(reader);
    return status;
}

/* ---- Asking again ---- */

/* Any reply shows the version, so each request is for one byte. */
typedef struct questions {
    LDR_LIST(ldr_fetch) fetches;
    char byte;
} questions;

static ldr_status add_question(questions *all, ldr_node *file, ldr_error *error) {
    if (!file->probed || file->size == 0 ||
        LDR_PUSH(&all->fetches, fetch_of(file, 0, &all->byte, 1)))
        return LDR_OK;
    return ldr_out_of_memory(error);
}

/* A configuration is read before its weights are opened, so an upload may come between them. */
static ldr_status add_json_files(questions *all, const ldr_files *files, ldr_error *error) {
    for (size_t i = 0; i < files->sources.count; i++) {
        ldr_node *file = node_of(files->sources.items[i]);
        if (file && !file->site->service->pinned && ldr_ends_with(file->path, ".json"))
            LDR_TRY(add_question(all, file, error));
    }
    return LDR_OK;
}

/* A web server that reads a file while it is rewritten goes on under the version that it announced.
 * Only a later request shows that. */
ldr_status ldr_sources_check_unchanged(const ldr_source *const *sources, size_t count,
                                       ldr_progress *progress, ldr_error *error) {
    questions all = {0};
    ldr_remote *remote = NULL;
    ldr_status status = LDR_OK;
    for (size_t i = 0; status == LDR_OK && i < count; i++) {
        ldr_node *file = node_of(sources[i]);
        remote = file ? file->site->remote : remote;
        if (!file)
            status = ldr_source_check_unchanged(sources[i], error);
        else if (ldr_source_is_remote(sources[i]) && ldr_node_is_unversioned(file))
            status = ldr_copy_make(file, NULL, error);
        else if (!file->site->service->immutable)
            status = add_question(&all, file, error);
    }
    const bool with_json =
        remote && !atomic_load(&remote->opening) && !atomic_load(&remote->json_is_current);
    if (status == LDR_OK && with_json)
        status = add_json_files(&all, remote->files, error);
    if (status == LDR_OK)
        status = ldr_fetch_all(all.fetches.items, all.fetches.count, LDR_HEADERS_AT_ONCE, progress,
                               error);
    if (status == LDR_OK && with_json)
        atomic_store(&remote->json_is_current, true);
    for (size_t i = 0; i < all.fetches.count; i++)
        ldr_fetch_end(&all.fetches.items[i]);
    free(all.fetches.items);
    return status;
}
