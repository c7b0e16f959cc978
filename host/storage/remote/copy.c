/* Whole files on disk: in the hub's cache, or nameless in the temporary folder for a server that
 * ignores ranges or gives no versions. */
#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/storage/handle.h"
#include "host/storage/remote/fetch.h"
#include "host/storage/remote/hub_cache.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <nettle/base16.h>
#include <nettle/nettle-meta.h>
#include <nettle/sha1.h>
#include <nettle/sha2.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

/* Parts are fetched a wave at a time and written in order, so a file's length is how far it got. */
enum { PART_BYTES = 4 << 20, PARTS_PER_WAVE = 16, UNBROKEN_TRIES = 4 };

typedef struct download {
    ldr_node *file;
    ldr_progress *progress;
    const char *folder; /* for messages */
    int descriptor;
    uint64_t done, counted;
    char *buffer;
    const struct nettle_hash *algorithm; /* NULL without a digest */
    union {
        struct sha1_ctx sha1;
        struct sha256_ctx sha256;
    } hash;
} download;

bool ldr_copy_is_cached(const ldr_node *file) {
    return file->site->cache && file->digest && file->site->remote->files->cache;
}

bool ldr_copy_wanted(const ldr_node *file) {
    return atomic_load(&file->descriptor) < 0 &&
           (ldr_copy_is_cached(file) || file->ignores_ranges || ldr_node_is_unversioned(file));
}

ldr_status ldr_copy_find(ldr_node *file, ldr_error *error) {
    if (!file->site->cache || !file->is_file || atomic_load(&file->descriptor) >= 0)
        return LDR_OK;
    int descriptor;
    LDR_TRY(ldr_cache_open(file, &descriptor, error));
    atomic_store(&file->descriptor, descriptor);
    return descriptor >= 0 && ldr_copy_is_cached(file) ? ldr_cache_link(file, error) : LDR_OK;
}

static ldr_status disk_failure(const download *job, int number, ldr_error *error) {
    return ldr_fail(error, LDR_ERROR_IO, "cannot keep %s (%s) in %s: %s. %s", job->file->path,
                    ldr_size_text(job->file->size).text, job->folder,
                    number > 0 ? ldr_errno_text(number) : "the copy was truncated",
                    ldr_copy_is_cached(job->file)
                        ? "Make room, set HF_HUB_CACHE, or leave out --cache"
                        : "Its server ignores ranges or sends no ETag, so it needs a whole copy: "
                          "make room, or set TMPDIR");
}

static void start_over(download *job) {
    const char *digest = job->file->digest;
    job->done = 0;
    job->algorithm = !digest ? NULL : strlen(digest) == 64 ? &nettle_sha256 : &nettle_sha1;
    if (job->algorithm)
        job->algorithm->init(&job->hash);
    if (job->algorithm == &nettle_sha1) {
        char header[32]; /* of Git's object */
        int length = snprintf(header, sizeof header, "blob %" PRIu64, job->file->size);
        job->algorithm->update(&job->hash, (size_t)length + 1, (const uint8_t *)header);
    }
}

static ldr_status advance(download *job, const char *bytes, size_t length, ldr_error *error) {
    if (job->algorithm)
        job->algorithm->update(&job->hash, length, (const uint8_t *)bytes);
    job->done += length;
    uint64_t gained = job->done - LDR_MIN(job->done, job->counted);
    job->counted += gained;
    return ldr_progress_add(job->progress, gained, error);
}

static ldr_status append(download *job, const char *bytes, size_t length, ldr_error *error) {
    for (size_t written = 0; written < length;) {
        ssize_t count = pwrite(job->descriptor, bytes + written, length - written,
                               (off_t)(job->done + written));
        if (count < 0 && errno != EINTR)
            return disk_failure(job, errno, error);
        written += (size_t)LDR_MAX(count, 0);
    }
    return advance(job, bytes, length, error);
}

static ldr_status take_up_earlier_part(download *job, ldr_error *error) {
    struct stat facts;
    if (fstat(job->descriptor, &facts) != 0)
        return disk_failure(job, errno, error);
    uint64_t kept = (uint64_t)facts.st_size <= job->file->size ? (uint64_t)facts.st_size : 0;
    while (job->done < kept) {
        size_t length = LDR_MIN(kept - job->done, PART_BYTES);
        int failure = ldr_read_fully(job->descriptor, job->done, job->buffer, length, length);
        LDR_TRY(failure ? disk_failure(job, failure, error)
                        : advance(job, job->buffer, length, error));
    }
    return LDR_OK;
}

static ldr_status fetch_wave(download *job, ldr_error *error) {
    ldr_node *file = job->file;
    ldr_fetch parts[PARTS_PER_WAVE];
    size_t count = 0;
    uint64_t start = job->done, arrived = start;
    for (uint64_t at = start; count < PARTS_PER_WAVE && at < file->size; at += PART_BYTES) {
        uint64_t end = LDR_MIN(at + PART_BYTES, file->size);
        parts[count++] =
            (ldr_fetch){file->site, file, at, end, end, .buffer = job->buffer + at - start};
    }
    ldr_status status = ldr_fetch_all(parts, count, count, job->progress, error);
    for (size_t i = 0; i < count; i++) {
        if (arrived == start + i * PART_BYTES)
            arrived = parts[i].next;
        ldr_fetch_end(&parts[i]);
    }
    /* What came before a failure is kept too. */
    ldr_status written = append(job, job->buffer, arrived - start, status == LDR_OK ? error : NULL);
    return status == LDR_OK ? written : status;
}

/* In one request. Without a version, a second one might be of other bytes. */
static ldr_status fetch_through(download *job, bool *broken, ldr_error *error) {
    ldr_node *file = job->file;
    ldr_client *client;
    LDR_TRY(ldr_client_borrow(file->site->remote, &client, error));
    ldr_fetch fetch = {file->site, file, .end = file->size,
                       .unbroken = ldr_node_is_unversioned(file)};
    ldr_status status = LDR_OK;
    while (status == LDR_OK && job->done < file->size) {
        size_t length = LDR_MIN(file->size - job->done, PART_BYTES);
        status =
            ldr_fetch_window(client, &fetch, job->done, job->buffer, length, job->progress, error);
        *broken = status == LDR_ERROR_IO && fetch.unbroken && fetch.started_body;
        if (status == LDR_OK)
            status = append(job, job->buffer, length, error);
    }
    ldr_fetch_end(&fetch);
    ldr_client_return(file->site->remote, client);
    return status;
}

static ldr_status fetch_rest(download *job, ldr_error *error) {
    bool in_parts = !job->file->ignores_ranges && !ldr_node_is_unversioned(job->file);
    for (int tries = 1; job->done < job->file->size; tries++) {
        bool broken = false;
        ldr_status status = in_parts ? fetch_wave(job, error) : fetch_through(job, &broken, error);
        if (broken && tries < UNBROKEN_TRIES)
            start_over(job);
        else
            LDR_TRY(status);
    }
    return ftruncate(job->descriptor, (off_t)job->done) == 0 ? LDR_OK
                                                             : disk_failure(job, errno, error);
}

static ldr_status check_digest(download *job, ldr_error *error) {
    uint8_t digest[SHA256_DIGEST_SIZE];
    char found[2 * sizeof digest + 1] = "";
    if (!job->algorithm)
        return LDR_OK;
    job->algorithm->digest(&job->hash, job->algorithm->digest_size, digest);
    base16_encode_update(found, job->algorithm->digest_size, digest);
    if (ldr_equal(found, job->file->digest))
        return LDR_OK;
    return ldr_fail(
        error, LDR_ERROR_MODEL,
        "%s arrived damaged, and was not kept: its %s checksum should be %s, and is %s. "
        "Try again, and check HF_ENDPOINT and any proxy",
        job->file->path, job->algorithm == &nettle_sha1 ? "Git SHA-1" : "SHA-256",
        job->file->digest, found);
}

static ldr_status check_seen(download *job, ldr_seen seen, ldr_error *error) {
    char *bytes = malloc(seen.length + 1);
    if (!bytes)
        return ldr_out_of_memory(error);
    int failure = ldr_read_fully(job->descriptor, seen.offset, bytes, seen.length, seen.length);
    bool same = !failure && XXH3_64bits(bytes, seen.length) == seen.hash;
    free(bytes);
    return failure ? disk_failure(job, failure, error)
           : same  ? LDR_OK
                   : ldr_changed(job->file, error);
}

static ldr_status fill_temporary(download *job, ldr_error *error) {
    ldr_node *file = job->file;
    job->folder = LDR_VARIABLE("TMPDIR") ? LDR_VARIABLE("TMPDIR") : "/tmp";
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%s/loader-XXXXXX", job->folder);
    job->descriptor = mkostemp(name, O_CLOEXEC);
    if (job->descriptor < 0 || unlink(name) != 0)
        return disk_failure(job, errno, error);
    LDR_TRY(fetch_rest(job, error));
    ldr_status status = check_digest(job, error);
    uv_mutex_lock(&file->site->remote->lock);
    for (size_t i = 0; status == LDR_OK && i < file->seen.count; i++)
        status = check_seen(job, file->seen.items[i], error);
    uv_mutex_unlock(&file->site->remote->lock);
    return status;
}

static ldr_status fill_blob(download *job, ldr_error *error) {
    LDR_TRY(ldr_cache_open(job->file, &job->descriptor, error));
    if (job->descriptor >= 0) /* whoever had the lock was fetching it */
        return ldr_progress_add(job->progress, job->file->size, error);
    LDR_TRY(ldr_cache_open_part(job->file, &job->descriptor, error));
    LDR_TRY(take_up_earlier_part(job, error));
    bool resumed = job->done > 0;
    LDR_TRY(fetch_rest(job, error));
    ldr_status status = check_digest(job, error);
    if (status != LDR_OK && resumed) {
        start_over(job);
        LDR_TRY(fetch_rest(job, error));
        status = check_digest(job, error);
    }
    if (status == LDR_OK && fdatasync(job->descriptor) != 0)
        status = disk_failure(job, errno, error);
    if (status == LDR_OK)
        return ldr_cache_publish_part(job->file, error);
    ldr_cache_drop_part(job->file);
    return status;
}

static ldr_status fill_cache(download *job, ldr_error *error) {
    int lock;
    job->folder = job->file->site->cache;
    LDR_TRY(ldr_cache_lock(job->file, job->progress, &lock, error));
    ldr_status status = fill_blob(job, error);
    if (status == LDR_OK)
        status = ldr_cache_link(job->file, error);
    close(lock);
    return status;
}

ldr_status ldr_copy_make(ldr_node *file, ldr_progress *progress, ldr_error *error) {
    download job = {.file = file, .progress = progress, .descriptor = -1};
    job.buffer = malloc(LDR_MIN(file->size + 1, (uint64_t)PARTS_PER_WAVE * PART_BYTES));
    if (!job.buffer)
        return ldr_out_of_memory(error);
    start_over(&job);
    ldr_status status = (ldr_copy_is_cached(file) ? fill_cache : fill_temporary)(&job, error);
    free(job.buffer);
    int none = -1; /* another thread's load may have been quicker */
    if ((status != LDR_OK ||
         !atomic_compare_exchange_strong(&file->descriptor, &none, job.descriptor)) &&
        job.descriptor >= 0)
        close(job.descriptor);
    return status;
}
