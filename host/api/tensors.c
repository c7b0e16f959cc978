#include "host/api/handles.h"

#include <stdlib.h>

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
        if (!ldr_map_put(&tensors->by_name, output->name, output->rank, &tensors->items[i]))
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

void ldr_tensors_release(ldr_tensors *tensors) {
    free(tensors->items);
    ldr_map_free(&tensors->by_name);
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
    return ldr_map_get(&tensors->by_name, name,
                       rank == LDR_FIRST_RANK ? tensors->items[0].rank : rank);
}
