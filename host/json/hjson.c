/* The structure of a document: its encoding, objects and lists. */
#include "host/json/scanner.h"

#include <stdlib.h>
#include <string.h>

/* Both this reader and jansson recurse, perhaps on a thread with a small stack. */
enum { MAX_DEPTH = 200 };

static ldr_status parse_value(ldr_scanner *scanner, int depth, json_t **value);

static ldr_status parse_member(ldr_scanner *scanner, int depth, json_t *object) {
    size_t opening = scanner->at, key = scanner->decoded.count;
    LDR_TRY(ldr_scan_key(scanner));
    if (json_object_get(object, scanner->decoded.items + key)) {
        ldr_scan_error(scanner, opening, "duplicate key ");
        ldr_error_append(scanner->error, "\"%.200s\"; it appears twice, so remove one",
                         scanner->decoded.items + key);
        return LDR_ERROR_MODEL;
    }
    json_t *value = NULL;
    LDR_TRY(parse_value(scanner, depth, &value));
    scanner->decoded.count = key;
    if (json_object_set_new_nocheck(object, scanner->decoded.items + key, value) != 0)
        return ldr_out_of_memory(scanner->error);
    return LDR_OK;
}

static ldr_status parse_element(ldr_scanner *scanner, int depth, json_t *list) {
    json_t *value = NULL;
    LDR_TRY(parse_value(scanner, depth, &value));
    return json_array_append_new(list, value) == 0 ? LDR_OK : ldr_out_of_memory(scanner->error);
}

/* Reads up to and past `closer`, which for a root without braces is the end of the text. */
static ldr_status parse_items(ldr_scanner *scanner, int depth, int closer, json_t *container) {
    const char *separator = closer == ']' ? "a comma or ]" : "a comma or }";
    bool needs_item = false;
    LDR_TRY(ldr_scan_blanks(scanner));
    while (needs_item || ldr_peek(scanner, 0) != closer) {
        if (ldr_peek(scanner, 0) == LDR_END_OF_TEXT)
            return ldr_scan_expected(scanner, closer == ']' ? "a closing ]" : "a closing }");
        LDR_TRY(closer == ']' ? parse_element(scanner, depth, container)
                              : parse_member(scanner, depth, container));
        LDR_TRY(ldr_scan_blanks(scanner));
        bool comma = ldr_peek(scanner, 0) == ',';
        if (!comma && !scanner->hjson && ldr_peek(scanner, 0) != closer)
            return ldr_scan_expected(scanner, separator);
        scanner->at += comma;
        needs_item = comma && !scanner->hjson;
        LDR_TRY(ldr_scan_blanks(scanner));
    }
    scanner->at += closer != LDR_END_OF_TEXT;
    return LDR_OK;
}

static ldr_status parse_container(ldr_scanner *scanner, int depth, int closer, json_t **value) {
    if (depth == MAX_DEPTH)
        return ldr_scan_fail(scanner, scanner->at, "objects and lists are nested too deeply");
    json_t *container = closer == ']' ? json_array() : json_object();
    if (!container)
        return ldr_out_of_memory(scanner->error);
    ldr_status status = parse_items(scanner, depth + 1, closer, container);
    if (status == LDR_OK)
        *value = container;
    else
        json_decref(container);
    return status;
}

static ldr_status parse_value(ldr_scanner *scanner, int depth, json_t **value) {
    LDR_TRY(ldr_scan_blanks(scanner));
    int first = ldr_peek(scanner, 0);
    if (first != '{' && first != '[')
        return ldr_scan_scalar(scanner, value);
    scanner->at++;
    return parse_container(scanner, depth, first == '{' ? '}' : ']', value);
}

/* Without braces, an Hjson document is an object if it is empty or has a colon. */
static bool lacks_braces(const ldr_scanner *scanner) {
    int first = ldr_peek(scanner, 0);
    return scanner->hjson && first != '{' && first != '[' &&
           (first == LDR_END_OF_TEXT ||
            memchr(scanner->text + scanner->at, ':', scanner->length - scanner->at));
}

static ldr_status parse_document(ldr_scanner *scanner, json_t **value) {
    LDR_TRY(ldr_scan_blanks(scanner));
    if (lacks_braces(scanner))
        return parse_container(scanner, 0, LDR_END_OF_TEXT, value);
    LDR_TRY(parse_value(scanner, 0, value));
    LDR_TRY(ldr_scan_blanks(scanner));
    return scanner->at == scanner->length ? LDR_OK : ldr_scan_expected(scanner, "nothing more");
}

/* Windows PowerShell writes UTF-16 when its output is redirected. */
static bool decode_utf16(const unsigned char *bytes, size_t length, ldr_characters *utf8) {
    size_t high = bytes[0] == 0xFF;
    bool fits = ldr_characters_add(utf8, "", 0);
    for (size_t at = 2; fits && at + 2 <= length; at += 2) {
        uint32_t point = (uint32_t)bytes[at + high] << 8 | bytes[at + 1 - high];
        if ((point & 0xFC00) == 0xD800 && at + 4 <= length && bytes[at + 2 + high] >> 2 == 0x37) {
            at += 2;
            uint32_t low = (bytes[at + high] & 3U) << 8 | bytes[at + 1 - high];
            point = 0x10000 + ((point & 0x3FF) << 10 | low);
        }
        fits = ldr_characters_add_point(utf8, point);
    }
    return fits;
}

ldr_status ldr_hjson_parse(const char *text, size_t length, ldr_syntax syntax, const char *name,
                           json_t **value, ldr_error *error) {
    ldr_scanner scanner = {text, name, length, .hjson = syntax == LDR_SYNTAX_HJSON, .error = error};
    ldr_characters utf8 = {0};
    ldr_status status = LDR_OK;
    *value = NULL;
    if (length >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0) {
        scanner.text += 3;
        scanner.length -= 3;
    } else if (length >= 2 && length % 2 == 0 &&
               (memcmp(text, "\xFF\xFE", 2) == 0 || memcmp(text, "\xFE\xFF", 2) == 0)) {
        if (!decode_utf16((const unsigned char *)text, length, &utf8))
            status = ldr_out_of_memory(error);
        scanner.text = utf8.items;
        scanner.length = utf8.count;
    }
    if (status == LDR_OK)
        status = parse_document(&scanner, value);
    if (status != LDR_OK) {
        json_decref(*value);
        *value = NULL;
    }
    free(scanner.decoded.items);
    free(utf8.items);
    return status;
}
