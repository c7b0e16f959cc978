/* The tokens of Hjson and JSON: blanks, comments, strings and numbers. Private to the reader. */
#ifndef LDR_JSON_SCANNER_H
#define LDR_JSON_SCANNER_H

#include "host/json/hjson.h"

/* Appends a code point as UTF-8. False when memory runs out. */
bool ldr_characters_add_point(ldr_characters *characters, uint32_t point);

typedef struct ldr_scanner {
    const char *text, *name;
    size_t length, at;
    bool hjson;
    ldr_error *error;
    /* A stack of decoded text: each scan appends, and its caller cuts that off again. */
    ldr_characters decoded;
    /* Where a bare string last ran over a closing bracket, the usual cause of an early end. */
    size_t greedy_at;
} ldr_scanner;

enum { LDR_END_OF_TEXT = -1 };

static inline int ldr_peek(const ldr_scanner *scanner, size_t ahead) {
    size_t at = scanner->at + ahead;
    return at < scanner->length ? (unsigned char)scanner->text[at] : LDR_END_OF_TEXT;
}

/* Fills the error with the name, the line and column of `at`, and the problem. */
void ldr_scan_error(const ldr_scanner *scanner, size_t at, const char *problem);
#define ldr_scan_fail(scanner, at, problem) (ldr_scan_error(scanner, at, problem), LDR_ERROR_MODEL)
/* The same, with what stands at the cursor instead. */
void ldr_scan_unexpected(const ldr_scanner *scanner, const char *expected);
#define ldr_scan_expected(scanner, what) (ldr_scan_unexpected(scanner, what), LDR_ERROR_MODEL)

ldr_status ldr_scan_blanks(ldr_scanner *scanner);
/* Appends the key to `decoded`, with a NUL, and passes the colon. */
ldr_status ldr_scan_key(ldr_scanner *scanner);
/* Any value but an object or a list. */
ldr_status ldr_scan_scalar(ldr_scanner *scanner, json_t **value);

#endif
