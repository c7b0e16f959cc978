/* The state of one pickle while it is read. Private to the pickle reader. */
#ifndef LDR_FORMATS_TORCH_PICKLE_MACHINE_H
#define LDR_FORMATS_TORCH_PICKLE_MACHINE_H

#include "host/formats/torch/pickle.h"

typedef struct ldr_unpickler {
    ldr_pickle *pickle;
    ldr_cursor *cursor;
    ldr_error *error;
    LDR_LIST(ldr_pickled *) stack, memo;
    LDR_LIST(size_t) marks; /* heights of the stack */
    LDR_LIST(char) line;
    uint64_t steps;
    ldr_pickled *small_integers[256]; /* shared, since sizes and strides repeat */
} ldr_unpickler;

#define ldr_unpickler_damaged(machine, cause) \
    (ldr_unpickler_describe((machine), (cause)), LDR_ERROR_MODEL)
void ldr_unpickler_describe(const ldr_unpickler *machine, const char *cause);

/* Counts one step against the limit. */
ldr_status ldr_unpickler_step(ldr_unpickler *machine);
/* Zeroed memory that lasts as long as the pickle, and counts against its limit. */
ldr_status ldr_unpickler_allocate(ldr_unpickler *machine, size_t bytes, void *pointer);
ldr_status ldr_unpickler_new(ldr_unpickler *machine, ldr_pickled value, ldr_pickled **made);

/* Reads the number, text, bytes or name that follows `opcode`. If that opcode starts no such
 * literal, *value stays NULL. */
ldr_status ldr_unpickle_literal(ldr_unpickler *machine, int opcode, ldr_pickled **value);
/* A decimal number on a line of its own. */
ldr_status ldr_unpickle_decimal(ldr_unpickler *machine, ldr_pickled **value);
/* "module\nname\n" */
ldr_status ldr_unpickle_global(ldr_unpickler *machine, ldr_pickled **value);
ldr_status ldr_unpickler_name(ldr_unpickler *machine, const char *module, const char *name,
                              ldr_pickled **value);

#endif
