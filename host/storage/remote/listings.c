#include "host/storage/remote/listings.h"

#include "host/base/checked.h"
#include "host/base/list.h"
#include "host/base/text.h"
#include "host/storage/remote/reply.h"
#include "host/storage/remote/url.h"

#include <expat.h>
#include <stdlib.h>

enum { LONGEST_NAME = 1024, MAX_XML_DEPTH = 16 };

bool ldr_is_hex(const char *text, size_t digits) {
    return text && strspn(text, "0123456789abcdef") == digits && !text[digits];
}

bool ldr_is_digest(const char *text) {
    return ldr_is_hex(text, 40) || ldr_is_hex(text, 64);
}

static bool is_plain_path(const char *path) {
    if (!path || strlen(path) > LONGEST_NAME)
        return false;
    for (;; path++) {
        size_t length = strcspn(path, "/");
        if (length <= 2 && strspn(path, ".") == length)
            return false;
        path += length;
        if (!*path)
            return true;
    }
}

/* Takes one name, which a slash ends if it is a folder's. NULL is out of memory. */
static bool add_name(char *name, ldr_listed_fn *add, void *context) {
    if (!name)
        return false;
    ldr_listed entry = {name, ldr_ends_with(name, "/"), LDR_UNKNOWN_SIZE, NULL};
    if (entry.is_folder)
        name[strlen(name) - 1] = '\0';
    return strchr(name, '/') || !is_plain_path(name) || add(context, &entry);
}

bool ldr_read_index_page(ldr_arena *arena, const char *page, ldr_listed_fn *add, void *context) {
    while ((page = strcasestr(page, "<a href=\""))) {
        page += strlen("<a href=\"");
        page += ldr_starts_with(page, "./") ? 2 : 0;
        size_t length = strcspn(page, "\"?#:&");
        if (page[length] == '"' &&
            !add_name(ldr_url_unescape(arena, ldr_arena_text(arena, page, length)), add, context))
            return false;
        page += length;
    }
    return true;
}

static const json_t *either(const json_t *object, const char *key, const char *other_key) {
    const json_t *value = json_object_get(object, key);
    return value ? value : json_object_get(object, other_key);
}

bool ldr_read_hub_entries(ldr_arena *arena, const json_t *entries, ldr_listed_fn *add,
                          void *context) {
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *item = json_array_get(entries, i), *large = json_object_get(item, "lfs");
        const json_t *size = json_object_get(json_is_object(large) ? large : item, "size");
        const char *type = json_string_value(json_object_get(item, "type"));
        const char *digest = json_string_value(
            json_is_object(large) ? either(large, "oid", "sha256") : either(item, "oid", "blobId"));
        ldr_listed entry = {json_string_value(either(item, "path", "rfilename")),
                            type && ldr_equal(type, "directory"), LDR_UNKNOWN_SIZE, NULL};
        if (!is_plain_path(entry.name))
            continue;
        if (json_is_integer(size) && (uint64_t)json_integer_value(size) <= LDR_MAX_BYTES)
            entry.size = (uint64_t)json_integer_value(size);
        if (ldr_is_digest(digest) && !(entry.digest = ldr_arena_string(arena, digest)))
            return false;
        if (!add(context, &entry))
            return false;
    }
    return true;
}

/* ---- XML ---- */

typedef struct xml_reader {
    ldr_arena *arena;
    XML_Parser parser;
    const char *open[MAX_XML_DEPTH + 1]; /* the names from the root down, after an empty one */
    size_t depth;
    bool in_leaf, out_of_memory;
    ldr_characters text;
    LDR_LIST(ldr_xml_leaf) leaves;
} xml_reader;

static void require_memory(xml_reader *reader, bool had) {
    reader->out_of_memory |= !had;
    if (!had)
        XML_StopParser(reader->parser, XML_FALSE);
}

static void on_start(void *context, const char *name, const char **attributes) {
    (void)attributes;
    xml_reader *reader = context;
    reader->in_leaf = ++reader->depth <= MAX_XML_DEPTH;
    reader->text.count = 0;
    if (reader->in_leaf)
        require_memory(reader,
                       (reader->open[reader->depth] = ldr_arena_string(reader->arena, name)));
}

static void on_text(void *context, const char *text, int length) {
    xml_reader *reader = context;
    require_memory(reader, ldr_characters_add(&reader->text, text, (size_t)length));
}

static void on_end(void *context, const char *name) {
    (void)name;
    xml_reader *reader = context;
    if (reader->in_leaf && !reader->out_of_memory) {
        ldr_xml_leaf leaf = {reader->open[reader->depth - 1], reader->open[reader->depth],
                             ldr_arena_text(reader->arena,
                                            reader->text.count ? reader->text.items : "",
                                            reader->text.count)};
        require_memory(reader, leaf.text && LDR_PUSH(&reader->leaves, leaf));
    }
    reader->in_leaf = false;
    reader->depth--;
}

/* No service sends one, and its entities could expand without bound. */
static void on_doctype(void *context, const char *name, const char *system, const char *public,
                       int has_subset) {
    (void)name, (void)system, (void)public, (void)has_subset;
    XML_StopParser(((xml_reader *)context)->parser, XML_FALSE);
}

bool ldr_read_xml(ldr_arena *arena, const char *text, size_t length, ldr_xml *xml) {
    *xml = (ldr_xml){0};
    xml_reader reader = {.arena = arena, .parser = XML_ParserCreate(NULL), .open = {""}};
    if (!reader.parser)
        return false;
    XML_SetUserData(reader.parser, &reader);
    XML_SetElementHandler(reader.parser, on_start, on_end);
    XML_SetCharacterDataHandler(reader.parser, on_text);
    XML_SetStartDoctypeDeclHandler(reader.parser, on_doctype);
    bool parsed = XML_Parse(reader.parser, text, (int)length, XML_TRUE) == XML_STATUS_OK;
    bool fits = !reader.out_of_memory && XML_GetErrorCode(reader.parser) != XML_ERROR_NO_MEMORY;
    if (parsed && reader.leaves.count > 0) {
        xml->leaves =
            ldr_arena_copy(arena, reader.leaves.items, reader.leaves.count, sizeof *xml->leaves);
        fits = xml->leaves;
        xml->count = fits ? reader.leaves.count : 0;
        xml->root = reader.open[1];
    }
    XML_ParserFree(reader.parser);
    free(reader.text.items);
    free(reader.leaves.items);
    return fits;
}

const char *ldr_xml_text(const ldr_xml *xml, const char *name) {
    for (size_t i = 0; i < xml->count; i++)
        if (ldr_equal(xml->leaves[i].name, name))
            return xml->leaves[i].text;
    return NULL;
}

bool ldr_read_bucket_page(ldr_arena *arena, const ldr_xml *page, const char *prefix,
                          ldr_listed_fn *add, void *context) {
    for (size_t i = 0; i < page->count; i++) {
        const ldr_xml_leaf *leaf = &page->leaves[i];
        bool names_entry = ldr_equal(leaf->parent, "Contents")
                               ? ldr_equal(leaf->name, "Key")
                               : ldr_equal(leaf->parent, "CommonPrefixes");
        if (!names_entry || !ldr_starts_with(leaf->text, prefix))
            continue;
        const char *name = leaf->text + strlen(prefix), *slash = strchr(name, '/');
        size_t length = slash ? (size_t)(slash - name) + 1 : strlen(name);
        if (!add_name(ldr_arena_text(arena, name, length), add, context))
            return false;
    }
    return true;
}
