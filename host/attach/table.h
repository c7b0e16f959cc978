/* The tensors of shared weights, in a sealed block of host memory that is written once. A client
 * maps it and parses nothing, so that attaching costs little even with 100,000 tensors.
 *
 *     | header | a row for each tensor | shapes | names and dtypes, each with a NUL | message |
 *
 * The message is the whole "weights" line of protocol 1. It has what an export needs, and is read
 * only then. Numbers are in the machine's byte order. */
#ifndef LDR_ATTACH_TABLE_H
#define LDR_ATTACH_TABLE_H

#include "host/device/device.h"

#include <jansson.h>

/* Weights as they are listed: each tensor that has bytes lies in its device's block. */
typedef struct ldr_listing {
    ldr_tensor *tensors;
    size_t count;
    const ldr_block *blocks;
    size_t block_count;
} ldr_listing;

/* Allocates, fills and seals the table. Free it after a failure too. */
ldr_status ldr_table_write(const ldr_listing *listing, const json_t *message, ldr_block *table,
                           ldr_error *error);

/* Checks the sizes of the table's parts, and gives the number of its tensors. The calls below take
 * only a table that has passed, or that this process wrote. */
ldr_status ldr_table_check(const ldr_block *table, size_t *count, ldr_error *error);
/* Fills the listing's tensors, whose names and shapes then lie in the table. */
ldr_status ldr_table_read(const ldr_block *table, const ldr_listing *listing, ldr_error *error);
/* With its newline, and no NUL. */
const char *ldr_table_message(const ldr_block *table, size_t *length);

#endif
