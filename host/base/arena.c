#include "host/base/arena.h"

#include "host/base/checked.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Under AddressSanitizer each allocation gets its own block, so that overruns are seen. */
#ifdef LDR_SANITIZED
enum { SHARES_BLOCKS = 0 };
#else
enum { SHARES_BLOCKS = 1 };
#endif
enum { BLOCK_BYTES = 64 * 1024 };

struct ldr_arena_block {
    struct ldr_arena_block *next;
    alignas(max_align_t) char bytes[];
};

static char *add_block(ldr_arena *arena, size_t bytes) {
    struct ldr_arena_block *block = calloc(1, sizeof *block + bytes);
    if (!block)
        return NULL;
    block->next = arena->blocks;
    arena->blocks = block;
    return block->bytes;
}

void *ldr_arena_alloc(ldr_arena *arena, size_t count, size_t size) {
    size_t bytes;
    if (!ldr_multiply(count, size, &bytes) || bytes > LDR_MAX_BYTES)
        return NULL;
    if (!SHARES_BLOCKS || bytes > BLOCK_BYTES / 4)
        return add_block(arena, bytes);
    bytes = ldr_round_up(LDR_MAX(bytes, 1), alignof(max_align_t));
    if (bytes > arena->left) {
        char *fresh = add_block(arena, BLOCK_BYTES);
        if (!fresh)
            return NULL;
        arena->next = fresh;
        arena->left = BLOCK_BYTES;
    }
    void *memory = arena->next;
    arena->next += bytes;
    arena->left -= bytes;
    return memory;
}

void *ldr_arena_copy(ldr_arena *arena, const void *items, size_t count, size_t size) {
    void *copy = ldr_arena_alloc(arena, count, size);
    if (copy && count > 0)
        memcpy(copy, items, count * size);
    return copy;
}

char *ldr_arena_text(ldr_arena *arena, const char *text, size_t length) {
    char *copy = length < SIZE_MAX ? ldr_arena_alloc(arena, length + 1, 1) : NULL;
    if (copy && length > 0)
        memcpy(copy, text, length);
    return copy;
}

char *ldr_arena_string(ldr_arena *arena, const char *string) {
    return ldr_arena_text(arena, string, strlen(string));
}

char *ldr_arena_format(ldr_arena *arena, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *text = length < 0 ? NULL : ldr_arena_alloc(arena, (size_t)length + 1, 1);
    if (!text)
        return NULL;
    va_start(arguments, format);
    vsnprintf(text, (size_t)length + 1, format, arguments);
    va_end(arguments);
    return text;
}

void ldr_arena_free(ldr_arena *arena) {
    while (arena->blocks) {
        struct ldr_arena_block *next = arena->blocks->next;
        free(arena->blocks);
        arena->blocks = next;
    }
    *arena = (ldr_arena){0};
}
