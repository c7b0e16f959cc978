/* A manifest as JSON. Types and layouts go by name, since their numbers may change. */
#ifndef LDR_ATTACH_OUTPUTS_H
#define LDR_ATTACH_OUTPUTS_H

#include "host/formats/outputs.h"

#define ldr_wire_malformed(error, what)                                                     \
    ldr_fail((error), LDR_ERROR_IO,                                                         \
             "cannot understand the server's %s: is it a `loader serve` that is as new as " \
             "this library?",                                                               \
             (what))

/* NULL when memory runs out. */
json_t *ldr_wire_encode_outputs(const ldr_outputs *outputs);
/* Arrays and strings go in `arena`. The manifest owns its JSON after a failure too. */
ldr_status ldr_wire_decode_outputs(json_t *encoded, ldr_arena *arena, ldr_outputs *outputs,
                                   ldr_error *error);

#endif
