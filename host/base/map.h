/* A hash table from (name, number) to a pointer. A zeroed map is empty. It borrows its names. */
#ifndef LDR_BASE_MAP_H
#define LDR_BASE_MAP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ldr_map {
    struct ldr_map_entry *entries;
    size_t count, capacity;
    uint64_t seed;
} ldr_map;

/* NULL if the key is absent. `number` tells apart equal names, as of different ranks. */
void *ldr_map_get(const ldr_map *map, const char *name, int32_t number);
/* Adds or replaces. False when memory runs out. */
bool ldr_map_put(ldr_map *map, const char *name, int32_t number, const void *value);
void ldr_map_free(ldr_map *map);

#endif
