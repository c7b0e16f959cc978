#include "host/placement/balance.h"

#include <string.h>

static bool run_fits(ldr_unit_total from, ldr_unit_total to, uint64_t budget, double fill) {
    uint64_t bytes = to.bytes - from.bytes, reserve = to.reserve - from.reserve;
    if (reserve > budget || bytes > budget - reserve)
        return false;
    return bytes == 0 || (double)bytes / (double)(budget - reserve) <= fill;
}

/* Each device takes all that it can up to `fill`. No other choice leaves less for the rest. */
static size_t take_greedily(const ldr_unit_total *totals, size_t count, const uint64_t *budgets,
                            size_t devices, double fill, size_t *ends) {
    size_t start = 0;
    for (size_t device = 0; device < devices; device++) {
        size_t low = start, high = count;
        while (low < high) {
            size_t middle = high - (high - low) / 2;
            if (run_fits(totals[start], totals[middle], budgets[device], fill))
                low = middle;
            else
                high = middle - 1;
        }
        start = low;
        if (ends)
            ends[device] = start;
    }
    return start;
}

size_t ldr_units_that_fit(const ldr_unit_total *totals, size_t count, const uint64_t *budgets,
                          size_t devices) {
    return take_greedily(totals, count, budgets, devices, 1, NULL);
}

static double from_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Positive doubles are ordered as their bits are, so bisecting those finds the exact optimum. */
void ldr_balance(const ldr_unit_total *totals, size_t count, const uint64_t *budgets,
                 size_t devices, size_t *ends) {
    const double full = 1;
    uint64_t low = 0, high;
    memcpy(&high, &full, sizeof high);
    while (low < high) {
        uint64_t middle = low + (high - low) / 2;
        if (take_greedily(totals, count, budgets, devices, from_bits(middle), NULL) == count)
            high = middle;
        else
            low = middle + 1;
    }
    take_greedily(totals, count, budgets, devices, from_bits(high), ends);
}
