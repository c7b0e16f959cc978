/* Looking into values that a pickle held. */
#include "host/base/text.h"
#include "host/formats/torch/pickle.h"

bool ldr_pickled_is(const ldr_pickled *value, ldr_pickled_kind kind) {
    return value && value->kind == kind;
}

const char *ldr_pickled_text(const ldr_pickled *value) {
    const char *text = ldr_pickled_is(value, LDR_PICKLED_TEXT) ? value->string.text : NULL;
    return text && strlen(text) == value->string.length ? text : NULL;
}

bool ldr_pickled_integer(const ldr_pickled *value, int64_t *integer) {
    if (!ldr_pickled_is(value, LDR_PICKLED_INTEGER))
        return false;
    *integer = value->integer;
    return true;
}

size_t ldr_pickled_length(const ldr_pickled *value) {
    return ldr_pickled_is(value, LDR_PICKLED_TUPLE) || ldr_pickled_is(value, LDR_PICKLED_LIST)
               ? value->count
               : 0;
}

ldr_pickled *ldr_pickled_at(const ldr_pickled *value, size_t index) {
    return index < ldr_pickled_length(value) ? value->items[index] : NULL;
}

ldr_pickled *ldr_pickled_get(const ldr_pickled *value, const char *key) {
    size_t length = strlen(key);
    /* From the end: of equal keys, Python keeps the last value. */
    for (size_t i = ldr_pickled_is(value, LDR_PICKLED_DICT) ? value->count : 0; i > 0; i -= 2) {
        const ldr_pickled *found = value->items[i - 2];
        if (found->kind == LDR_PICKLED_TEXT && found->string.length == length &&
            found->string.text && ldr_equal(found->string.text, key))
            return value->items[i - 1];
    }
    return NULL;
}

const char *ldr_pickled_name(const ldr_pickled *value) {
    if (ldr_pickled_is(value, LDR_PICKLED_OBJECT))
        value = value->call.callable;
    return ldr_pickled_is(value, LDR_PICKLED_GLOBAL) ? value->string.text : NULL;
}

ldr_pickled *ldr_pickled_argument(const ldr_pickled *value, size_t index) {
    return ldr_pickled_is(value, LDR_PICKLED_OBJECT) ? ldr_pickled_at(value->call.arguments, index)
                                                     : NULL;
}

bool ldr_pickled_integers(const ldr_pickled *value, int64_t *integers, int capacity, int *count) {
    const char *name = ldr_pickled_name(value);
    if (name && ldr_equal(name, "torch.Size"))
        value = ldr_pickled_argument(value, 0);
    if ((!ldr_pickled_is(value, LDR_PICKLED_TUPLE) && !ldr_pickled_is(value, LDR_PICKLED_LIST)) ||
        value->count > (size_t)capacity)
        return false;
    for (*count = 0; *count < (int)value->count; ++*count)
        if (!ldr_pickled_integer(value->items[*count], &integers[*count]))
            return false;
    return true;
}
