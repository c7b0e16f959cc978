#include "host/json/scanner.h"

#include "host/base/text.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

enum { REPLACEMENT_CHARACTER = 0xFFFD };

bool ldr_characters_add_point(ldr_characters *characters, uint32_t point) {
    static const uint32_t leads[] = {0, 0, 0xC0, 0xE0, 0xF0};
    if (point >= 0xD800 && point <= 0xDFFF) /* half a pair, which UTF-8 cannot hold */
        point = REPLACEMENT_CHARACTER;
    size_t length = point < 0x80 ? 1 : point < 0x800 ? 2 : point < 0x10000 ? 3 : 4;
    char bytes[4];
    for (size_t i = length - 1; i > 0; i--, point >>= 6)
        bytes[i] = (char)(0x80 | (point & 0x3F));
    bytes[0] = (char)(leads[length] | point);
    return ldr_characters_add(characters, bytes, length);
}

/* ---- Errors ---- */

typedef struct position {
    size_t line, column;
} position;

static position position_of(const ldr_scanner *scanner, size_t at) {
    position result = {1, 1};
    for (size_t i = 0; i < at; i++) {
        char character = scanner->text[i];
        bool lone_return =
            character == '\r' && (i + 1 == scanner->length || scanner->text[i + 1] != '\n');
        if (character == '\n' || lone_return)
            result = (position){result.line + 1, 1};
        else if ((character & 0xC0) != 0x80)
            result.column++;
    }
    return result;
}

void ldr_scan_error(const ldr_scanner *scanner, size_t at, const char *problem) {
    position where = position_of(scanner, at);
    ldr_error_set(scanner->error, LDR_ERROR_MODEL, "%s: invalid %s at line %zu, column %zu: %s",
                  scanner->name, scanner->hjson ? "Hjson" : "JSON", where.line, where.column,
                  problem);
}

static bool is_one_of(int character, const char *set) {
    return character > 0 && strchr(set, character);
}

static bool ends_line(int character) {
    return character == '\n' || character == '\r' || character == LDR_END_OF_TEXT;
}

void ldr_scan_unexpected(const ldr_scanner *scanner, const char *expected) {
    size_t shown = 0;
    while (shown < 24 && !ends_line(ldr_peek(scanner, shown)))
        shown++;
    ldr_scan_error(scanner, scanner->at, "expected ");
    if (shown > 0)
        ldr_error_append(scanner->error, "%s, found `%.*s`", expected, (int)shown,
                         scanner->text + scanner->at);
    else if (scanner->at < scanner->length)
        ldr_error_append(scanner->error, "%s, found the end of the line", expected);
    else
        ldr_error_append(scanner->error, "%s, but the text ends here%s", expected,
                         scanner->greedy_at ? "" : " (is it truncated?)");
    if (scanner->greedy_at)
        ldr_error_append(scanner->error,
                         "; the string without quotes on line %zu runs to the end of that line, "
                         "so put it in quotes",
                         position_of(scanner, scanner->greedy_at).line);
}

/* ---- Blanks and comments ---- */

static bool is_blank(int character) {
    return character == ' ' || character == '\n' || character == '\t' || character == '\r';
}

static bool stands(const ldr_scanner *scanner, size_t ahead, const char *word) {
    for (size_t i = 0; word[i]; i++)
        if (ldr_peek(scanner, ahead + i) != word[i])
            return false;
    return true;
}

static bool starts_line_comment(const ldr_scanner *scanner, size_t ahead) {
    return stands(scanner, ahead, "#") || stands(scanner, ahead, "//");
}

ldr_status ldr_scan_blanks(ldr_scanner *scanner) {
    for (;;) {
        while (is_blank(ldr_peek(scanner, 0)))
            scanner->at++;
        if (scanner->hjson && starts_line_comment(scanner, 0)) {
            while (!ends_line(ldr_peek(scanner, 0)))
                scanner->at++;
        } else if (scanner->hjson && stands(scanner, 0, "/*")) {
            const char *inside = scanner->text + scanner->at + 2;
            const char *end = memmem(inside, scanner->length - scanner->at - 2, "*/", 2);
            if (!end)
                return ldr_scan_fail(scanner, scanner->at, "this comment is never closed");
            scanner->at = (size_t)(end - scanner->text) + 2;
        } else {
            return LDR_OK;
        }
    }
}

/* ---- Strings ---- */

static ldr_status append(ldr_scanner *scanner, const char *text, size_t length) {
    return ldr_characters_add(&scanner->decoded, text, length) ? LDR_OK
                                                               : ldr_out_of_memory(scanner->error);
}

/* Decodes the next `count` bytes as they stand. */
static ldr_status take(ldr_scanner *scanner, size_t count) {
    size_t start = scanner->at, end = start + count;
    while (scanner->at < end) {
        const char *next = scanner->text + scanner->at;
        size_t length = *next ? ldr_utf8_length(next, end - scanner->at) : 0;
        if (length == 0)
            return ldr_scan_fail(scanner, scanner->at, "this is not UTF-8 text; save it as UTF-8");
        scanner->at += length;
    }
    return append(scanner, scanner->text + start, count);
}

/* The value of a \uXXXX, or -1. */
static int32_t unicode_escape(const ldr_scanner *scanner) {
    char digits[5] = "";
    for (size_t i = 0; i < 4; i++) {
        if (!is_one_of(ldr_peek(scanner, 2 + i), "0123456789abcdefABCDEF"))
            return -1;
        digits[i] = (char)ldr_peek(scanner, 2 + i);
    }
    return stands(scanner, 0, "\\u") ? (int32_t)strtol(digits, NULL, 16) : -1;
}

static ldr_status scan_escape(ldr_scanner *scanner) {
    static const char letters[] = "\"\\/bfnrt'", meanings[] = "\"\\/\b\f\n\r\t'";
    int letter = ldr_peek(scanner, 1);
    if (is_one_of(letter, letters) && (letter != '\'' || scanner->hjson)) {
        scanner->at += 2;
        return append(scanner, &meanings[strchr(letters, letter) - letters], 1);
    }
    int32_t point = unicode_escape(scanner);
    if (point < 0)
        return ldr_scan_expected(scanner, "an escape such as \\\\, \\n or \\u00e9");
    scanner->at += 6;
    int32_t low = point >= 0xD800 && point < 0xDC00 ? unicode_escape(scanner) : -1;
    if (low >= 0xDC00 && low <= 0xDFFF) {
        point = 0x10000 + ((point - 0xD800) << 10) + (low - 0xDC00);
        scanner->at += 6;
    }
    return ldr_characters_add_point(&scanner->decoded, (uint32_t)point)
               ? LDR_OK
               : ldr_out_of_memory(scanner->error);
}

static bool starts_quoted(const ldr_scanner *scanner) {
    return ldr_peek(scanner, 0) == '"' || (scanner->hjson && ldr_peek(scanner, 0) == '\'');
}

static ldr_status scan_quoted(ldr_scanner *scanner) {
    int quote = ldr_peek(scanner, 0);
    for (scanner->at++;;) {
        size_t plain = 0;
        int next = ldr_peek(scanner, 0);
        while (next >= ' ' && next != quote && next != '\\')
            next = ldr_peek(scanner, ++plain);
        LDR_TRY(take(scanner, plain));
        if (next == quote) {
            scanner->at++;
            return LDR_OK;
        }
        if (ends_line(next))
            return ldr_scan_expected(scanner, "a closing quote");
        if (next != '\\')
            return ldr_scan_fail(scanner, scanner->at, "a control character needs an escape");
        LDR_TRY(scan_escape(scanner));
    }
}

static void skip_indent(ldr_scanner *scanner, size_t most) {
    for (; most > 0 && is_one_of(ldr_peek(scanner, 0), " \t\r"); most--)
        scanner->at++;
}

/* Each line of a ''' block loses as much indentation as the opening quotes have. */
static ldr_status scan_block(ldr_scanner *scanner) {
    size_t opening = scanner->at, start = scanner->decoded.count, indent = 0;
    for (size_t i = opening; i > 0 && scanner->text[i - 1] != '\n'; i--)
        indent += (scanner->text[i - 1] & 0xC0) != 0x80;
    scanner->at += 3;
    skip_indent(scanner, SIZE_MAX);
    if (ldr_peek(scanner, 0) == '\n') {
        scanner->at++;
        skip_indent(scanner, indent);
    }
    for (;;) {
        size_t plain = 0;
        while (!ends_line(ldr_peek(scanner, plain)) && !stands(scanner, plain, "'''"))
            plain++;
        LDR_TRY(take(scanner, plain));
        int next = ldr_peek(scanner, 0);
        if (next == '\'')
            break;
        if (next == LDR_END_OF_TEXT)
            return ldr_scan_fail(scanner, opening, "this ''' block is never closed");
        scanner->at++;
        if (next == '\n') {
            LDR_TRY(append(scanner, "\n", 1));
            skip_indent(scanner, indent);
        }
    }
    scanner->at += 3;
    ldr_characters *decoded = &scanner->decoded;
    decoded->count -= decoded->count > start && decoded->items[decoded->count - 1] == '\n';
    return LDR_OK;
}

static ldr_status scan_bare(ldr_scanner *scanner) {
    if (!scanner->hjson || ends_line(ldr_peek(scanner, 0)) ||
        is_one_of(ldr_peek(scanner, 0), ",:]}"))
        return ldr_scan_expected(scanner, "a value");
    size_t length = 0;
    for (size_t i = 0; !ends_line(ldr_peek(scanner, i)); i++)
        if (!is_blank(ldr_peek(scanner, i)))
            length = i + 1;
    const char *text = scanner->text + scanner->at;
    if ((memchr(text, '}', length) && !memchr(text, '{', length)) ||
        (memchr(text, ']', length) && !memchr(text, '[', length)))
        scanner->greedy_at = scanner->at;
    return take(scanner, length);
}

ldr_status ldr_scan_key(ldr_scanner *scanner) {
    size_t opening = scanner->at, start = scanner->decoded.count, length = 0;
    if (starts_quoted(scanner)) {
        LDR_TRY(scan_quoted(scanner));
    } else {
        while (ldr_peek(scanner, length) > ' ' && !is_one_of(ldr_peek(scanner, length), "{}[],:"))
            length++;
        if (length == 0 || !scanner->hjson)
            return ldr_scan_expected(scanner, scanner->hjson ? "a key" : "a key in double quotes");
        LDR_TRY(take(scanner, length));
    }
    if (memchr(scanner->decoded.items + start, '\0', scanner->decoded.count - start))
        return ldr_scan_fail(scanner, opening, "a key may not hold \\u0000");
    LDR_TRY(append(scanner, "", 1));
    LDR_TRY(ldr_scan_blanks(scanner));
    if (ldr_peek(scanner, 0) != ':')
        return ldr_scan_expected(scanner, "a colon after the key");
    scanner->at++;
    return LDR_OK;
}

/* ---- Numbers and words ---- */

static size_t past_digits(const ldr_scanner *scanner, size_t ahead) {
    while (ldr_peek(scanner, ahead) >= '0' && ldr_peek(scanner, ahead) <= '9')
        ahead++;
    return ahead;
}

/* The length of the number or word at the cursor, or 0. */
static size_t literal_length(const ldr_scanner *scanner) {
    static const char *const words[] = {"true", "false", "null", "NaN", "Infinity", "-Infinity"};
    size_t sign = stands(scanner, 0, "-");
    size_t length = stands(scanner, sign, "0") ? sign + 1 : past_digits(scanner, sign);
    if (length == sign) {
        for (size_t i = 0; i < LDR_COUNT(words); i++)
            if (stands(scanner, 0, words[i]))
                return strlen(words[i]);
        return 0;
    }
    if (stands(scanner, length, ".") && past_digits(scanner, length + 1) > length + 1)
        length = past_digits(scanner, length + 1);
    if (is_one_of(ldr_peek(scanner, length), "eE")) {
        size_t digits = length + 1 + is_one_of(ldr_peek(scanner, length + 1), "+-");
        if (past_digits(scanner, digits) > digits)
            length = past_digits(scanner, digits);
    }
    return length;
}

/* In Hjson, "8 GiB" and "true story" are strings. */
static bool ends_value(const ldr_scanner *scanner, size_t ahead) {
    while (is_one_of(ldr_peek(scanner, ahead), " \t"))
        ahead++;
    return ends_line(ldr_peek(scanner, ahead)) || is_one_of(ldr_peek(scanner, ahead), ",]}") ||
           starts_line_comment(scanner, ahead) || stands(scanner, ahead, "/*");
}

/* `marked` is a NUL, the literal and another NUL. */
static json_t *literal_value(const char *marked, size_t length, bool hjson) {
    const char *text = marked + 1;
    if (*text == 't' || *text == 'f')
        return json_boolean(*text == 't');
    if (*text == 'n')
        return json_null();
    if (strspn(text, "-0123456789") == length) {
        errno = 0;
        long long integer = strtoll(text, NULL, 10);
        return errno ? json_stringn_nocheck(marked, length + 1) : json_integer(integer);
    }
    double real = ldr_parse_real(text, NULL);
    if (!isfinite(real))
        return json_stringn_nocheck(marked, length + 1);
    /* Hjson has one kind of number, so 5e8 is an integer. Python's JSON keeps 10000.0 a real. */
    if (hjson && fabs(real) < 0x1p53 && real == floor(real))
        return json_integer((json_int_t)real);
    return json_real(real);
}

ldr_status ldr_scan_scalar(ldr_scanner *scanner, json_t **value) {
    ldr_characters *decoded = &scanner->decoded;
    size_t opening = scanner->at, start = decoded->count;
    size_t length = starts_quoted(scanner) ? 0 : literal_length(scanner);
    if (length > 0 && (!scanner->hjson || ends_value(scanner, length))) {
        LDR_TRY(append(scanner, "", 1));
        LDR_TRY(take(scanner, length));
        *value = literal_value(decoded->items + start, length, scanner->hjson);
    } else {
        if (scanner->hjson && stands(scanner, 0, "'''"))
            LDR_TRY(scan_block(scanner));
        else
            LDR_TRY(starts_quoted(scanner) ? scan_quoted(scanner) : scan_bare(scanner));
        if (decoded->count > start && decoded->items[start] == '\0')
            return ldr_scan_fail(scanner, opening, "a string may not start with \\u0000");
        *value = json_stringn_nocheck(decoded->items + start, decoded->count - start);
    }
    decoded->count = start;
    return *value ? LDR_OK : ldr_out_of_memory(scanner->error);
}
