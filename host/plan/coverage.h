/* The transfers of one tensor as rectangles of its matrix: their destination strides are
 * {columns of the matrix, 1}, or small multiples of those for rows or columns that alternate. */
#ifndef LDR_PLAN_COVERAGE_H
#define LDR_PLAN_COVERAGE_H

#include "host/base/dtype.h"
#include "host/plan/transfer.h"

/* Fails unless the transfers from `first` on write each element of the matrix exactly once. */
ldr_status ldr_prove_coverage(const ldr_transfers *transfers, size_t first, ldr_extent matrix,
                              const char *name, ldr_error *error);

/* Appends to `clipped` what the transfers write to bytes [offset, offset + bytes) of their tensor,
 * as transfers to a target that holds just those bytes. */
ldr_status ldr_clip_transfers(const ldr_transfers *transfers, uint64_t offset, uint64_t bytes,
                              size_t target, ldr_transfers *clipped, ldr_error *error);

#endif
