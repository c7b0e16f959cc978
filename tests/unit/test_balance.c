#include "host/placement/balance.h"
#include "tests/support/support.h"

#include <math.h>

enum { MAX_UNITS = 9, MAX_DEVICES = 8 };

typedef struct problem {
    ldr_unit_total totals[MAX_UNITS + 1];
    uint64_t budgets[MAX_DEVICES];
    size_t units, devices;
} problem;

/* Infinite if the run is over budget. */
static double fill_of(const problem *given, size_t device, size_t from, size_t to) {
    double bytes = (double)(given->totals[to].bytes - given->totals[from].bytes);
    double room = (double)given->budgets[device] -
                  (double)(given->totals[to].reserve - given->totals[from].reserve);
    return bytes > room ? INFINITY : bytes == 0 ? 0 : bytes / room;
}

static double best_by_brute_force(const problem *given, size_t device, size_t from, size_t units) {
    if (device == given->devices)
        return from == units ? 0 : INFINITY;
    double best = INFINITY;
    for (size_t to = from; to <= units; to++) {
        double here = fill_of(given, device, from, to);
        if (here < best)
            best = fmin(best, fmax(here, best_by_brute_force(given, device + 1, to, units)));
    }
    return best;
}

static problem random_problem(size_t devices, uint64_t *random) {
    problem made = {.units = (size_t)random_between(random, 1, MAX_UNITS), .devices = devices};
    int64_t scale = random_next(random) % 2 ? 6 : 1000000007;
    bool reserves = random_next(random) % 3 == 0;
    for (size_t i = 1; i <= made.units; i++) {
        made.totals[i] = made.totals[i - 1];
        made.totals[i].bytes += (uint64_t)random_between(random, 0, scale);
        made.totals[i].reserve += reserves ? (uint64_t)random_between(random, 0, scale / 2) : 0;
    }
    for (size_t i = 0; i < devices; i++)
        made.budgets[i] =
            random_next(random) % 4 ? (uint64_t)random_between(random, 0, 4 * scale) : 0;
    return made;
}

START_TEST(no_placement_is_better_and_none_is_over_budget) {
    uint64_t random = (uint64_t)_i;
    int whole = 0;
    for (int round = 0; round < 1500; round++) {
        problem given = random_problem((size_t)_i, &random);
        size_t ends[MAX_DEVICES];
        size_t fit = ldr_units_that_fit(given.totals, given.units, given.budgets, given.devices);
        whole += fit == given.units;
        ck_assert(fit == given.units || isinf(best_by_brute_force(&given, 0, 0, fit + 1)));
        ldr_balance(given.totals, fit, given.budgets, given.devices, ends);
        double highest = 0;
        for (size_t device = 0; device < given.devices; device++)
            highest =
                fmax(highest, fill_of(&given, device, device ? ends[device - 1] : 0, ends[device]));
        ck_assert(ends[given.devices - 1] == fit && highest <= 1 &&
                  highest == best_by_brute_force(&given, 0, 0, fit));
    }
    ck_assert_int_gt(whole, 100);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, no_placement_is_better_and_none_is_over_budget, 1, MAX_DEVICES + 1);
}
