/* Private libuv loops, in a process whose descriptors are not the library's to manage. */
#ifndef LDR_BASE_LOOP_H
#define LDR_BASE_LOOP_H

#include "host/base/error.h"

#include <uv.h>

/* As uv_loop_init. */
int ldr_loop_start(uv_loop_t *loop);
/* Puts into words libuv's failure to start a loop or a thread. */
ldr_status ldr_loop_failure(int failure, ldr_error *error);

#endif
