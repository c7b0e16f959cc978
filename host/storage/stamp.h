/* A stamp lists every path that an open looked at, present or not, with what was there. While all
 * of them are as they were, opening again would give the same model. As text, it is a line for
 * each:
 *
 *     16 hex digits of the path's state, a space, the path */
#ifndef LDR_STORAGE_STAMP_H
#define LDR_STORAGE_STAMP_H

#include "host/base/arena.h"
#include "host/base/list.h"
#include "host/base/map.h"

/* Zero it, and start it before the first look. */
typedef struct ldr_stamp {
    ldr_characters text;
    bool sure; /* false if a change could go unseen, as to a remote file */
    int64_t started_ns;
    ldr_map seen;
    ldr_arena arena;
} ldr_stamp;

void ldr_stamp_start(ldr_stamp *stamp);
/* `stamp` may be NULL. A failure only makes it unsure. */
void ldr_stamp_add(ldr_stamp *stamp, const char *path);
/* NULL unless it is sure. */
const char *ldr_stamp_text(const ldr_stamp *stamp);
void ldr_stamp_free(ldr_stamp *stamp);

#endif
