/* Numbers out of a parsed tree, and the tree as text again. */
#include "host/json/scanner.h"

#include "host/base/text.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* The text of a verbatim number, or NULL. */
static const char *verbatim(const json_t *value) {
    const char *text = json_string_value(value);
    return text && json_string_length(value) > 0 && text[0] == '\0' ? text + 1 : NULL;
}

bool ldr_json_number(const json_t *value, double *number) {
    const char *text = verbatim(value);
    if (!text && !json_is_number(value))
        return false;
    *number = text ? ldr_parse_real(text, NULL) : json_number_value(value);
    return true;
}

bool ldr_json_whole(const json_t *value, int64_t *number) {
    double real = json_real_value(value);
    if (json_is_integer(value))
        *number = json_integer_value(value);
    else if (json_is_real(value) && real == floor(real) && real >= -0x1p63 && real < 0x1p63)
        *number = (int64_t)real;
    else
        return false;
    return true;
}

typedef struct writer {
    ldr_characters text;
    int indent;
    bool failed;
} writer;

static void write_bytes(writer *out, const char *text, size_t length) {
    out->failed = out->failed || !ldr_characters_add(&out->text, text, length);
}

static void write_text(writer *out, const char *text) {
    write_bytes(out, text, strlen(text));
}

static void write_escape(writer *out, uint32_t point) {
    char text[16];
    if (point >= 0x10000) {
        write_escape(out, 0xD800 + ((point - 0x10000) >> 10));
        point = 0xDC00 + (point & 0x3FF);
    }
    snprintf(text, sizeof text, "\\u%04" PRIx32, point);
    write_text(out, text);
}

static void write_string(writer *out, const char *text, size_t length) {
    static const char specials[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    write_text(out, "\"");
    for (size_t at = 0, size; at < length; at += size ? size : 1) {
        const char *special = text[at] ? strchr(specials, text[at]) : NULL;
        size = ldr_utf8_length(text + at, length - at);
        uint32_t point = size ? (unsigned char)text[at] & (size > 1 ? 0x7FU >> size : 0x7F) : '?';
        for (size_t i = 1; i < size; i++)
            point = point << 6 | (text[at + i] & 0x3F);
        if (special)
            write_bytes(out, (char[]){'\\', letters[special - specials]}, 2);
        else if (point >= ' ' && point <= '~')
            write_bytes(out, (char[]){(char)point}, 1);
        else
            write_escape(out, point);
    }
    write_text(out, "\"");
}

/* The fewest digits that read back as `magnitude`, and the power of ten of the first. Only digits
 * are taken from printf, whose decimal point depends on the locale. */
static int shortest_digits(double magnitude, char digits[static 18]) {
    for (int count = 1;; count++) {
        char text[48];
        snprintf(text, sizeof text, "%.*e", count - 1, magnitude);
        const char *power = strrchr(text, 'e');
        int exponent = (int)strtol(power + 1, NULL, 10);
        snprintf(digits, 18, "%c%.*s", text[0], count - 1, power - (count - 1));
        snprintf(text, sizeof text, "%se%d", digits, exponent - (count - 1));
        if (count == 17 || ldr_parse_real(text, NULL) == magnitude)
            return exponent;
    }
}

static void write_real(writer *out, double real) {
    static const char zeros[] = "0000000000000000";
    char digits[18], text[64];
    int exponent = shortest_digits(fabs(real), digits), count = (int)strlen(digits);
    if (exponent < -4 || exponent >= 16)
        snprintf(text, sizeof text, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1,
                 exponent);
    else if (exponent < 0)
        snprintf(text, sizeof text, "0.%.*s%s", -exponent - 1, zeros, digits);
    else if (count <= exponent + 1)
        snprintf(text, sizeof text, "%s%.*s.0", digits, exponent + 1 - count, zeros);
    else
        snprintf(text, sizeof text, "%.*s.%s", exponent + 1, digits, digits + exponent + 1);
    write_text(out, signbit(real) ? "-" : "");
    write_text(out, text);
}

static void write_line_break(writer *out, int depth) {
    write_text(out, out->indent > 0 ? "\n" : "");
    for (int i = 0; i < depth * out->indent; i++)
        write_text(out, " ");
}

static void write_value(writer *out, const json_t *value, int depth);

static void write_container(writer *out, const json_t *container, int depth) {
    bool object = json_is_object(container);
    size_t count = object ? json_object_size(container) : json_array_size(container);
    void *member = json_object_iter((json_t *)container);
    write_text(out, object ? "{" : "[");
    for (size_t i = 0; i < count; i++) {
        write_text(out, i == 0 ? "" : out->indent > 0 ? "," : ", ");
        write_line_break(out, depth + 1);
        if (object) {
            write_string(out, json_object_iter_key(member), json_object_iter_key_len(member));
            write_text(out, ": ");
        }
        write_value(out, object ? json_object_iter_value(member) : json_array_get(container, i),
                    depth + 1);
        member = json_object_iter_next((json_t *)container, member);
    }
    if (count > 0)
        write_line_break(out, depth);
    write_text(out, object ? "}" : "]");
}

static void write_value(writer *out, const json_t *value, int depth) {
    if (json_is_object(value) || json_is_array(value)) {
        write_container(out, value, depth);
    } else if (verbatim(value)) {
        write_text(out, verbatim(value));
    } else if (json_is_string(value)) {
        write_string(out, json_string_value(value), json_string_length(value));
    } else if (json_is_real(value)) {
        write_real(out, json_real_value(value));
    } else if (json_is_integer(value)) {
        char text[24];
        snprintf(text, sizeof text, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
        write_text(out, text);
    } else {
        write_text(out, json_is_true(value) ? "true" : json_is_false(value) ? "false" : "null");
    }
}

char *ldr_json_write(const json_t *value, int indent) {
    writer out = {.indent = indent, .failed = !value};
    write_value(&out, value, 0);
    if (!out.failed)
        return out.text.items;
    free(out.text.items);
    return NULL;
}
