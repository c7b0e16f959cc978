/* Readers of what services say in their documents. They are pure, and strings go in the arena. */
#ifndef LDR_STORAGE_REMOTE_LISTINGS_H
#define LDR_STORAGE_REMOTE_LISTINGS_H

#include "host/base/arena.h"

#include <jansson.h>

/* The readers pass on only names that are relative, and free of empty names, "." and "..". */
typedef struct ldr_listed {
    const char *name;
    bool is_folder;
    uint64_t size;      /* LDR_UNKNOWN_SIZE unless it is stated */
    const char *digest; /* NULL, or one for which ldr_is_digest holds */
} ldr_listed;

/* False when memory runs out, and then the reader gives false too. */
typedef bool ldr_listed_fn(void *context, const ldr_listed *entry);

bool ldr_is_hex(const char *text, size_t digits);
bool ldr_is_digest(const char *text);

/* The links of a web server's index page that lead to the folder's own entries. */
bool ldr_read_index_page(ldr_arena *arena, const char *page, ldr_listed_fn *add, void *context);
/* The hub's array of a tree's entries, or of a revision's siblings. */
bool ldr_read_hub_entries(ldr_arena *arena, const json_t *entries, ldr_listed_fn *add,
                          void *context);

/* An element of XML that holds only text. */
typedef struct ldr_xml_leaf {
    const char *parent, *name, *text;
} ldr_xml_leaf;

typedef struct ldr_xml {
    const char *root; /* NULL if it is not well formed */
    ldr_xml_leaf *leaves;
    size_t count;
} ldr_xml;

/* False when memory runs out. */
bool ldr_read_xml(ldr_arena *arena, const char *text, size_t length, ldr_xml *xml);
/* The text of the first leaf of that name, or NULL. */
const char *ldr_xml_text(const ldr_xml *xml, const char *name);
/* The entries directly below `prefix` in a page of S3's ListObjectsV2. */
bool ldr_read_bucket_page(ldr_arena *arena, const ldr_xml *page, const char *prefix,
                          ldr_listed_fn *add, void *context);

#endif
