/* Memory that is freed all at once. A zeroed arena is empty and ready. */
#ifndef LDR_BASE_ARENA_H
#define LDR_BASE_ARENA_H

#include "host/base/error.h"

typedef struct ldr_arena {
    struct ldr_arena_block *blocks;
    char *next;
    size_t left;
} ldr_arena;

/* Each gives NULL only when memory runs out or count * size overflows. Memory is zeroed. */
void *ldr_arena_alloc(ldr_arena *arena, size_t count, size_t size);
void *ldr_arena_copy(ldr_arena *arena, const void *items, size_t count, size_t size);
char *ldr_arena_text(ldr_arena *arena, const char *text, size_t length);
char *ldr_arena_string(ldr_arena *arena, const char *string);
char *ldr_arena_format(ldr_arena *arena, const char *format, ...) LDR_PRINTF(2);
void ldr_arena_free(ldr_arena *arena);

#define LDR_NEW(arena, type, count) ((type *)ldr_arena_alloc((arena), (count), sizeof(type)))

#endif
