#include "host/base/map.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

struct ldr_map_entry {
    const char *name;
    const void *value;
    uint32_t hash;
    int32_t number;
};

static uint32_t hash_key(const ldr_map *map, const char *name, int32_t number) {
    return (uint32_t)XXH3_64bits_withSeed(name, strlen(name), map->seed + (uint32_t)number);
}

static struct ldr_map_entry *slot_for(const ldr_map *map, const struct ldr_map_entry *key) {
    for (size_t i = key->hash;; i++) {
        struct ldr_map_entry *entry = &map->entries[i & (map->capacity - 1)];
        if (!entry->name || (entry->hash == key->hash && entry->number == key->number &&
                             strcmp(entry->name, key->name) == 0))
            return entry;
    }
}

static bool grow(ldr_map *map) {
    ldr_map grown = *map;
    grown.capacity = map->capacity ? map->capacity * 2 : 64;
    grown.entries = calloc(grown.capacity, sizeof *grown.entries);
    if (!grown.entries)
        return false;
    /* A randomised address as the seed keeps a file from choosing names that collide. */
    if (!map->entries)
        grown.seed = (uintptr_t)grown.entries;
    for (size_t i = 0; map->entries && i < map->capacity; i++)
        if (map->entries[i].name)
            *slot_for(&grown, &map->entries[i]) = map->entries[i];
    free(map->entries);
    *map = grown;
    return true;
}

void *ldr_map_get(const ldr_map *map, const char *name, int32_t number) {
    if (map->count == 0)
        return NULL;
    struct ldr_map_entry key = {name, NULL, hash_key(map, name, number), number};
    return (void *)slot_for(map, &key)->value;
}

bool ldr_map_put(ldr_map *map, const char *name, int32_t number, const void *value) {
    if (map->count * 2 >= map->capacity && !grow(map))
        return false;
    struct ldr_map_entry key = {name, value, hash_key(map, name, number), number};
    struct ldr_map_entry *entry = slot_for(map, &key);
    map->count += !entry->name;
    *entry = key;
    return true;
}

void ldr_map_free(ldr_map *map) {
    free(map->entries);
    *map = (ldr_map){0};
}
