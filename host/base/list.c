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
