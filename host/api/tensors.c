#include "host/api/handles.h"

#include <stdlib.h>
#include <string.h>

ldr_status ldr_tensors_init(ldr_tensors *tensors, const ldr_outputs *outputs, ldr_error *error) {
    *tensors = (ldr_tensors){.items = calloc(outputs->count + 1, sizeof *tensors->items)};
    if (!tensors->items)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < outputs->count; i++) {
        const ldr_output *output = &outputs->items[i];
        tensors->items[tensors->count++] = (ldr_tensor){
            .name = output->name,
            .dtype = ldr_dtype_of(output->dtype)->name,
            .shape = output->shape,
            .ndim = output->ndim,
            .rank = output->rank,
            .bytes = output->bytes,
            .alias_of = output->alias_of == LDR_NO_ALIAS ? NULL : &tensors->items[output->alias_of],
            .device = LDR_HOST,
        };
    }
    return LDR_OK;
}

static void free_index(ldr_map *index) {
    if (index)
        ldr_map_free(index);
    free(index);
}

/* Most lists are never searched, and indexing a long one takes longer than attaching to it. Threads
 * may race to do it, and the first wins. NULL when memory runs out. */
static const ldr_map *index_of(ldr_tensors *tensors) {
    ldr_map *earlier = tensors->by_name;
    if (earlier)
        return earlier;
    ldr_map *index = calloc(1, sizeof *index);
    bool fits = index;
    for (size_t i = 0; fits && i < tensors->count; i++)
        fits =
            ldr_map_put(index, tensors->items[i].name, tensors->items[i].rank, &tensors->items[i]);
    if (fits && atomic_compare_exchange_strong(&tensors->by_name, &earlier, index))
        return index;
    free_index(index);
    return earlier;
}

void ldr_tensors_release(ldr_tensors *tensors) {
    free(tensors->items);
    free_index(tensors->by_name);
    *tensors = (ldr_tensors){0};
}

size_t ldr_tensors_count(const ldr_tensors *tensors) {
    return tensors ? tensors->count : 0;
}

const ldr_tensor *ldr_tensors_at(const ldr_tensors *tensors, size_t index) {
    return index < ldr_tensors_count(tensors) ? &tensors->items[index] : NULL;
}

const ldr_tensor *ldr_tensors_find(const ldr_tensors *tensors, int32_t rank, const char *name) {
    if (!name || ldr_tensors_count(tensors) == 0)
        return NULL;
    rank = rank == LDR_FIRST_RANK ? tensors->items[0].rank : rank;
    const ldr_map *index = index_of((ldr_tensors *)tensors);
    if (index)
        return ldr_map_get(index, name, rank);
    for (size_t i = 0; i < tensors->count; i++)
        if (tensors->items[i].rank == rank && strcmp(tensors->items[i].name, name) == 0)
            return &tensors->items[i];
    return NULL;
}
