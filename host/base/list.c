#include "host/base/list.h"

#include "host/base/checked.h"

#include <stdlib.h>
#include <string.h>

bool ldr_list_reserve(void *items, size_t *capacity, size_t wanted, size_t item_size) {
    if (wanted <= *capacity)
        return true;
    size_t grown = LDR_MAX(wanted, *capacity * 2 + 8), bytes;
    if (!ldr_multiply(grown, item_size, &bytes))
        return false;
    void *array;
    memcpy(&array, items, sizeof array);
    array = realloc(array, bytes);
    if (!array)
        return false;
    memcpy(items, &array, sizeof array);
    *capacity = grown;
    return true;
}

bool ldr_characters_add(ldr_characters *characters, const void *bytes, size_t length) {
    size_t wanted = characters->count + length + 1;
    if (!ldr_list_reserve(&characters->items, &characters->capacity, wanted, 1))
        return false;
    if (length > 0)
        memcpy(characters->items + characters->count, bytes, length);
    characters->count += length;
    characters->items[characters->count] = '\0';
    return true;
}
