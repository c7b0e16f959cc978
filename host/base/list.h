/* Growable arrays on the heap. A zeroed list is empty; free(list.items) ends it. */
#ifndef LDR_BASE_LIST_H
#define LDR_BASE_LIST_H

#include <stdbool.h>
#include <stddef.h>

#define LDR_LIST(type)          \
    struct {                    \
        type *items;            \
        size_t count, capacity; \
    }

/* Appends a value. False when memory runs out, and the list is then unchanged. Items may move. */
#define LDR_PUSH(list, ...)                                                 \
    (ldr_list_reserve(&(list)->items, &(list)->capacity, (list)->count + 1, \
                      sizeof(__typeof__(*(list)->items))) &&                \
     ((list)->items[(list)->count] = (__VA_ARGS__), ++(list)->count))

/* Makes room for `wanted` items; `items` is the address of the array's pointer. */
bool ldr_list_reserve(void *items, size_t *capacity, size_t wanted, size_t item_size);

/* Text or bytes that grow. */
typedef LDR_LIST(char) ldr_characters;

/* Appends them, and a NUL that the count leaves out. False when memory runs out. */
bool ldr_characters_add(ldr_characters *characters, const void *bytes, size_t length);

#endif
