/* Compares the bytes that a pipeline reads with their sources' digests, while they are in cache.
 *
 * A digest is checked from its start, over any number of dispatches. Before each, the checker
 * claims the next part of every digest that the transfers go on into, with small gaps:
 *
 *     digest      |------------------------------------------------|
 *     transfers      ======  =========                    =====
 *     claimed     |-------------------|        (a long gap ends it)
 *
 * The schedule reads what is claimed, and the workers hand it over. */
#ifndef LDR_LOAD_CHECKER_H
#define LDR_LOAD_CHECKER_H

#include "host/load/schedule.h"
#include "host/options/settings.h"

#include <stdatomic.h>

typedef struct ldr_checker ldr_checker;

/* Told of each digest that does not match, in place of an error. */
typedef struct ldr_mismatch_handler {
    ldr_status (*handle)(void *context, const ldr_digest *digest, const char *problem,
                         ldr_error *error);
    void *context;
} ldr_mismatch_handler;

typedef struct ldr_check_totals {
    uint64_t bytes;           /* under digests that matched, each counted once */
    size_t members_and_files; /* the digests that were compared, other than an export's */
} ldr_check_totals;

/* NULL when memory runs out. `warnings` may be NULL. */
ldr_checker *ldr_checker_new(ldr_checksum_mode mode, ldr_mismatch_handler on_mismatch,
                             const ldr_warnings *warnings);
void ldr_checker_free(ldr_checker *checker);

/* Each adds what is to be checked to `checks`, and is false when memory runs out. The first takes
 * transfers that are sorted by position. The second is for after the last of them: it claims the
 * rest of the digests that are worth completing. */
bool ldr_checker_claim(ldr_checker *checker, const ldr_transfers *transfers, ldr_checks *checks);
bool ldr_checker_claim_rest(ldr_checker *checker, ldr_checks *checks);
/* Makes every digest of a source worth completing. False when memory runs out. */
bool ldr_checker_require(ldr_checker *checker, const ldr_source *source);

/* Whether some of the checks make a worker wait for the workers of the chunks before its own. */
bool ldr_checks_are_ordered(const ldr_checks *checks);
/* From any worker: takes a claimed range, whose bytes are at `bytes`. */
void ldr_checker_take(ldr_checker *checker, const ldr_check *check, const void *bytes,
                      const atomic_bool *stopped);
/* Once the workers have taken all that was claimed: compares the digests that are complete. */
ldr_status ldr_checker_settle(ldr_checker *checker, ldr_error *error);

ldr_check_totals ldr_checker_totals(const ldr_checker *checker);

#endif
