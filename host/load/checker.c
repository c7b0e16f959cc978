#include "host/load/checker.h"

#include "host/base/checked.h"
#include "host/base/map.h"
#include "host/load/hash.h"

#include <stdlib.h>
#include <uv.h>

enum { NANOSECONDS_BETWEEN_LOOKS = 10000000 };

/* How far one digest has come. */
typedef struct ldr_tally {
    const ldr_digest *digest;
    struct checked_source *of;
    uint64_t claimed; /* bytes from its start */
    uint64_t read;    /* its bytes that transfers have spanned, claimed or not */
    uint64_t taken;   /* of an ordered digest, under the lock: the bytes that its hash has had */
    ldr_hash hash;
    bool done; /* all of it is claimed */
} tally;

typedef struct checked_source {
    tally *tallies;
    size_t count;
    ldr_digest whole_file;
    bool required;
    uint64_t matched[2]; /* bytes under digests of parts, and under that of the whole file */
} checked_source;

typedef struct interval {
    uint64_t begin, end;
} interval;

struct ldr_checker {
    ldr_checksum_mode mode;
    ldr_mismatch_handler on_mismatch;
    const ldr_warnings *warnings;
    ldr_arena arena;
    ldr_map by_source;
    LDR_LIST(checked_source *) sources;
    LDR_LIST(tally *) unsettled; /* done, and yet to be compared */
    LDR_LIST(interval) spans;    /* what the transfers of one source span, in order and apart */
    uv_mutex_t lock;
    uv_cond_t advanced;
};

ldr_checker *ldr_checker_new(ldr_checksum_mode mode, ldr_mismatch_handler on_mismatch,
                             const ldr_warnings *warnings) {
    ldr_checker *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    *self = (ldr_checker){.mode = mode, .on_mismatch = on_mismatch, .warnings = warnings};
    if (uv_mutex_init(&self->lock) == 0) {
        if (uv_cond_init(&self->advanced) == 0)
            return self;
        uv_mutex_destroy(&self->lock);
    }
    free(self);
    return NULL;
}

void ldr_checker_free(ldr_checker *self) {
    if (!self)
        return;
    for (size_t i = 0; i < self->sources.count; i++)
        for (size_t k = 0; k < self->sources.items[i]->count; k++)
            ldr_hash_free(&self->sources.items[i]->tallies[k].hash);
    uv_cond_destroy(&self->advanced);
    uv_mutex_destroy(&self->lock);
    free(self->sources.items);
    free(self->unsettled.items);
    free(self->spans.items);
    ldr_map_free(&self->by_source);
    ldr_arena_free(&self->arena);
    free(self);
}

/* NULL when memory runs out. */
static checked_source *meet_source(ldr_checker *self, const ldr_source *source) {
    checked_source *met = ldr_map_get(&self->by_source, source->path, (int32_t)source->number);
    if (met)
        return met;
    ldr_source_warn_if_unfinished(source, self->warnings);
    size_t parts = self->mode == LDR_CHECKSUMS_NONE ? 0 : source->digest_count;
    size_t count = parts + (self->mode == LDR_CHECKSUMS_ALL && source->sha256[0]);
    met = LDR_NEW(&self->arena, checked_source, 1);
    tally *tallies = LDR_NEW(&self->arena, tally, count + 1);
    /* A source in memory, which has no digests, may not last as long as the checker. */
    const char *path = ldr_arena_string(&self->arena, source->path);
    if (!met || !tallies || !path || !LDR_PUSH(&self->sources, met) ||
        !ldr_map_put(&self->by_source, path, (int32_t)source->number, met))
        return NULL;
    met->tallies = tallies;
    met->count = count;
    met->whole_file = (ldr_digest){source,       ldr_path_name(source->path), 0,
                                   source->size, LDR_DIGEST_FILE_SHA256,      0};
    for (size_t i = 0; i < count; i++) {
        tallies[i].digest = i < parts ? &source->digests[i] : &met->whole_file;
        tallies[i].of = met;
    }
    return met;
}

bool ldr_checker_require(ldr_checker *self, const ldr_source *source) {
    checked_source *met = meet_source(self, source);
    if (met)
        met->required = true;
    return met != NULL;
}

/* ---- Claiming ---- */

/* Claims the digest up to `reach` bytes from its start. */
static bool claim(ldr_checker *self, tally *next, uint64_t reach, ldr_checks *checks) {
    const ldr_digest *digest = next->digest;
    if (next->claimed == 0 && !ldr_hash_start(&next->hash, digest))
        return false;
    ldr_check check = {digest->source, digest->offset + next->claimed, reach - next->claimed, next};
    next->claimed = reach;
    next->done = reach == digest->length;
    return (check.length == 0 || LDR_PUSH(checks, check)) &&
           (!next->done || LDR_PUSH(&self->unsettled, next));
}

static size_t first_span_after(const ldr_checker *self, uint64_t offset) {
    size_t low = 0, high = self->spans.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (self->spans.items[middle].end <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* A gap of up to a block is read through, so a block that is touched is checked whole. */
static bool claim_spanned(ldr_checker *self, tally *next, ldr_checks *checks) {
    uint64_t start = next->digest->offset, length = next->digest->length, reach = next->claimed;
    uint64_t gap = self->mode == LDR_CHECKSUMS_ALL ? length : LDR_CHECKED_BLOCK_BYTES;
    for (size_t i = first_span_after(self, start);
         i < self->spans.count && self->spans.items[i].begin < start + length; i++) {
        uint64_t begin = LDR_MAX(self->spans.items[i].begin, start) - start;
        uint64_t end = LDR_MIN(self->spans.items[i].end - start, length);
        next->read += end - begin;
        if (begin <= reach + gap)
            reach = LDR_MAX(reach, end);
    }
    if (reach == next->claimed)
        return true;
    return claim(self, next, length - reach <= LDR_CHECKED_BLOCK_BYTES ? length : reach, checks);
}

static bool claim_source(ldr_checker *self, const ldr_transfer *transfers, size_t count,
                         ldr_checks *checks) {
    const checked_source *met = meet_source(self, transfers->source);
    if (!met)
        return false;
    self->spans.count = 0;
    for (size_t i = 0; met->count > 0 && i < count; i++) {
        uint64_t begin = transfers[i].source_offset;
        interval span = {begin, begin + ldr_source_span(&transfers[i].copy)};
        interval *last = self->spans.count ? &self->spans.items[self->spans.count - 1] : NULL;
        if (last && span.begin <= last->end)
            last->end = LDR_MAX(last->end, span.end);
        else if (!LDR_PUSH(&self->spans, span))
            return false;
    }
    for (size_t i = 0; i < met->count; i++)
        if (!met->tallies[i].done && !claim_spanned(self, &met->tallies[i], checks))
            return false;
    return true;
}

bool ldr_checker_claim(ldr_checker *self, const ldr_transfers *transfers, ldr_checks *checks) {
    const ldr_transfer *items = transfers->items;
    for (size_t first = 0, end = 0; first < transfers->count; first = end) {
        while (end < transfers->count && items[end].source == items[first].source)
            end++;
        if (!items[first].source->is_spool &&
            !claim_source(self, items + first, end - first, checks))
            return false;
    }
    return true;
}

/* By default, one that was nearly all read, but out of order. A rank's share of a zip's member is
 * not: to check that, every rank would read the whole model. */
static bool is_worth_completing(const ldr_checker *self, const tally *next) {
    uint64_t length = next->digest->length;
    uint64_t enough = self->mode == LDR_CHECKSUMS_ALL ? 0 : length - length / 8 - (length > 0);
    return !next->done && (next->of->required || next->read > enough);
}

bool ldr_checker_claim_rest(ldr_checker *self, ldr_checks *checks) {
    for (size_t i = 0; i < self->sources.count; i++)
        for (size_t k = 0; k < self->sources.items[i]->count; k++) {
            tally *next = &self->sources.items[i]->tallies[k];
            if (is_worth_completing(self, next) && !claim(self, next, next->digest->length, checks))
                return false;
        }
    return true;
}

/* ---- Checking ---- */

bool ldr_checks_are_ordered(const ldr_checks *checks) {
    for (size_t i = 0; i < checks->count; i++)
        if (ldr_hash_is_ordered(checks->items[i].tally->digest))
            return true;
    return false;
}

/* Chunks are handed out in file order, so the worker that is waited for waits for none after it.
 * If it fails, nothing is signalled, so `stopped` is looked at from time to time. */
static bool await_turn(ldr_checker *self, const tally *next, uint64_t position,
                       const atomic_bool *stopped) {
    uv_mutex_lock(&self->lock);
    while (next->taken != position && !atomic_load(stopped))
        (void)uv_cond_timedwait(&self->advanced, &self->lock, NANOSECONDS_BETWEEN_LOOKS);
    bool has_turn = next->taken == position;
    uv_mutex_unlock(&self->lock);
    return has_turn;
}

void ldr_checker_take(ldr_checker *self, const ldr_check *check, const void *bytes,
                      const atomic_bool *stopped) {
    tally *next = check->tally;
    uint64_t position = check->offset - next->digest->offset;
    bool ordered = ldr_hash_is_ordered(next->digest);
    if (ordered && !await_turn(self, next, position, stopped))
        return;
    ldr_hash_add(&next->hash, next->digest, position, bytes, check->length);
    if (!ordered)
        return;
    uv_mutex_lock(&self->lock);
    next->taken += check->length;
    uv_cond_broadcast(&self->advanced);
    uv_mutex_unlock(&self->lock);
}

static ldr_status compare(const ldr_checker *self, tally *next, ldr_error *error) {
    const ldr_digest *digest = next->digest;
    ldr_error problem;
    bool matches = ldr_hash_matches(&next->hash, digest, &problem);
    ldr_hash_free(&next->hash);
    if (matches) {
        next->of->matched[digest == &next->of->whole_file] += digest->length;
        return LDR_OK;
    }
    if (self->on_mismatch.handle)
        return self->on_mismatch.handle(self->on_mismatch.context, digest, problem.message, error);
    return ldr_fail(error, LDR_ERROR_MODEL, "%s: %s. To load it as it is, give --checksums none",
                    digest->source->path, problem.message);
}

ldr_status ldr_checker_settle(ldr_checker *self, ldr_error *error) {
    size_t count = self->unsettled.count;
    self->unsettled.count = 0;
    for (size_t i = 0; i < count; i++)
        LDR_TRY(compare(self, self->unsettled.items[i], error));
    return LDR_OK;
}

ldr_check_totals ldr_checker_totals(const ldr_checker *self) {
    ldr_check_totals totals = {0};
    for (size_t i = 0; i < self->sources.count; i++) {
        const checked_source *met = self->sources.items[i];
        totals.bytes += LDR_MAX(met->matched[0], met->matched[1]);
        for (size_t k = 0; k < met->count; k++) {
            ldr_digest_kind kind = met->tallies[k].digest->kind;
            totals.members_and_files += met->tallies[k].done && (kind == LDR_DIGEST_ZIP_CRC ||
                                                                 kind == LDR_DIGEST_FILE_SHA256);
        }
    }
    return totals;
}
