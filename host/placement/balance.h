/* Shares a row of units among devices, in consecutive runs, with the lowest highest fill. */
#ifndef LDR_PLACEMENT_BALANCE_H
#define LDR_PLACEMENT_BALANCE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Running totals: entry u covers the units before u, so there are count + 1 entries. */
typedef struct ldr_unit_total {
    uint64_t bytes;
    uint64_t reserve; /* comes off the budget of the device that takes the unit */
} ldr_unit_total;

/* How many of the first `count` units the devices can hold. */
size_t ldr_units_that_fit(const ldr_unit_total *totals, size_t count, const uint64_t *budgets,
                          size_t devices);
/* For units that all fit: device d takes those from ends[d - 1] up to ends[d]. */
void ldr_balance(const ldr_unit_total *totals, size_t count, const uint64_t *budgets,
                 size_t devices, size_t *ends);

#endif
