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

#endif
