/* The opcodes that carry a value of their own. */
#include "host/base/text.h"
#include "host/formats/torch/pickle_machine.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

static ldr_status new_plain(ldr_unpickler *machine, ldr_pickled_kind kind, int64_t integer,
                            ldr_pickled **value) {
    bool shared = kind == LDR_PICKLED_INTEGER && integer >= 0 &&
                  integer < (int64_t)LDR_COUNT(machine->small_integers);
    *value = shared ? machine->small_integers[integer] : NULL;
    if (!*value)
        LDR_TRY(ldr_unpickler_new(machine, (ldr_pickled){.kind = kind, .integer = integer}, value));
    if (shared)
        machine->small_integers[integer] = *value;
    return LDR_OK;
}

static ldr_status read_number(ldr_unpickler *machine, size_t width, uint64_t *number) {
    return ldr_cursor_number(machine->cursor, width, number, machine->error);
}

static ldr_status read_integer(ldr_unpickler *machine, uint64_t width, bool is_signed,
                               ldr_pickled **value) {
    uint64_t bits;
    if (width > sizeof bits) {
        LDR_TRY(ldr_cursor_skip(machine->cursor, width, machine->error));
        return new_plain(machine, LDR_PICKLED_OPAQUE, 0, value);
    }
    LDR_TRY(read_number(machine, width, &bits));
    if (is_signed && width > 0 && width < sizeof bits && bits >> (8 * width - 1))
        bits |= UINT64_MAX << 8 * width;
    return new_plain(machine, LDR_PICKLED_INTEGER, (int64_t)bits, value);
}

static ldr_status read_long(ldr_unpickler *machine, size_t length_width, ldr_pickled **value) {
    uint64_t width;
    LDR_TRY(read_number(machine, length_width, &width));
    return read_integer(machine, width, true, value);
}

static ldr_status read_real(ldr_unpickler *machine, ldr_pickled **value) {
    ldr_pickled real = {.kind = LDR_PICKLED_REAL};
    uint64_t bits;
    LDR_TRY(read_number(machine, sizeof bits, &bits));
    bits = __builtin_bswap64(bits);
    memcpy(&real.real, &bits, sizeof bits);
    return ldr_unpickler_new(machine, real, value);
}

static ldr_status read_string(ldr_unpickler *machine, size_t length_width, ldr_pickled_kind kind,
                              ldr_pickled **value) {
    uint64_t length;
    char *text = NULL;
    LDR_TRY(read_number(machine, length_width, &length));
    uint64_t offset = machine->cursor->position;
    if (kind == LDR_PICKLED_TEXT && length <= LDR_PICKLE_TEXT_BYTES) {
        LDR_TRY(ldr_unpickler_allocate(machine, length + 1, &text));
        LDR_TRY(ldr_cursor_read(machine->cursor, text, length, machine->error));
    } else {
        LDR_TRY(ldr_cursor_skip(machine->cursor, length, machine->error));
    }
    return ldr_unpickler_new(machine, (ldr_pickled){.kind = kind, .string = {text, length, offset}},
                             value);
}

static ldr_status read_extension(ldr_unpickler *machine, size_t width, ldr_pickled **value) {
    LDR_TRY(ldr_cursor_skip(machine->cursor, width, machine->error));
    return new_plain(machine, LDR_PICKLED_OPAQUE, 0, value);
}

/* ---- Lines: protocol 0, and the parts of it that protocols 1 to 3 kept ---- */

/* Appends a line and a NUL to machine->line. */
static ldr_status append_line(ldr_unpickler *machine) {
    for (char byte = 0; byte != '\n';) {
        LDR_TRY(ldr_unpickler_step(machine));
        LDR_TRY(ldr_cursor_read(machine->cursor, &byte, 1, machine->error));
        if (!LDR_PUSH(&machine->line, (char)(byte == '\n' ? '\0' : byte)))
            return ldr_out_of_memory(machine->error);
    }
    return LDR_OK;
}

static ldr_status read_line(ldr_unpickler *machine) {
    machine->line.count = 0;
    return append_line(machine);
}

ldr_status ldr_unpickle_decimal(ldr_unpickler *machine, ldr_pickled **value) {
    LDR_TRY(read_line(machine));
    const char *line = machine->line.items;
    if (ldr_equal(line, "00") || ldr_equal(line, "01"))
        return new_plain(machine, LDR_PICKLED_BOOL, line[1] == '1', value);
    char *end;
    errno = 0;
    int64_t integer = strtoll(line, &end, 10);
    if (end == line || (*end && !ldr_equal(end, "L")))
        return ldr_unpickler_damaged(machine, "a malformed number");
    return new_plain(machine, errno ? LDR_PICKLED_OPAQUE : LDR_PICKLED_INTEGER, integer, value);
}

static ldr_status read_real_line(ldr_unpickler *machine, ldr_pickled **value) {
    LDR_TRY(read_line(machine));
    char *end;
    double real = ldr_parse_real(machine->line.items, &end);
    if (end == machine->line.items || *end)
        return ldr_unpickler_damaged(machine, "a malformed number");
    return ldr_unpickler_new(machine, (ldr_pickled){.kind = LDR_PICKLED_REAL, .real = real}, value);
}

static bool read_hexadecimal(const char *text, size_t digits, uint32_t *number) {
    char copy[9] = {0};
    for (size_t i = 0; i < digits; i++) {
        if (!isxdigit((unsigned char)text[i]))
            return false;
        copy[i] = text[i];
    }
    *number = (uint32_t)strtoul(copy, NULL, 16);
    return true;
}

static char *put_utf8(char *out, uint32_t point) {
    static const unsigned char leads[] = {0x00, 0xC0, 0xE0, 0xF0};
    int following = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *out++ = (char)(leads[following] | point >> 6 * following);
    while (following-- > 0)
        *out++ = (char)(0x80 | (point >> 6 * following & 0x3F));
    return out;
}

/* Latin-1 with \uXXXX and \UXXXXXXXX. */
static char *decode_unicode(const char *at, const char *end, char *out) {
    while (at < end) {
        uint32_t point = (unsigned char)*at++;
        size_t digits = point != '\\' ? 0 : *at == 'u' ? 4 : *at == 'U' ? 8 : 0;
        if (digits > 0 && read_hexadecimal(at + 1, digits, &point))
            at += 1 + digits;
        out = put_utf8(out, point);
    }
    return out;
}

/* Python 2's repr of a str, between its quotes. */
static char *decode_quoted(const char *at, const char *end, char *out) {
    while (at < end) {
        uint32_t byte = (unsigned char)*at++;
        if (byte == '\\' && *at == 'x' && read_hexadecimal(at + 1, 2, &byte)) {
            at += 3;
        } else if (byte == '\\' && at < end) {
            byte = (unsigned char)*at++;
            byte = byte == 'n' ? '\n' : byte == 'r' ? '\r' : byte == 't' ? '\t' : byte;
        }
        *out++ = (char)byte;
    }
    return out;
}

static ldr_status read_text_line(ldr_unpickler *machine, bool quoted, ldr_pickled **value) {
    LDR_TRY(read_line(machine));
    const char *line = machine->line.items, *end = line + machine->line.count - 1;
    if (quoted && (end - line < 2 || line[0] != end[-1] || (line[0] != '\'' && line[0] != '"')))
        return ldr_unpickler_damaged(machine, "a string without its quotes");
    char *text;
    LDR_TRY(ldr_unpickler_allocate(machine, 2 * machine->line.count, &text));
    end = quoted ? decode_quoted(line + 1, end - 1, text) : decode_unicode(line, end, text);
    return ldr_unpickler_new(
        machine, (ldr_pickled){.kind = LDR_PICKLED_TEXT, .string = {text, (size_t)(end - text), 0}},
        value);
}

ldr_status ldr_unpickler_name(ldr_unpickler *machine, const char *module, const char *name,
                              ldr_pickled **value) {
    size_t length = strlen(module) + 1 + strlen(name);
    char *text;
    LDR_TRY(ldr_unpickler_allocate(machine, length + 1, &text));
    snprintf(text, length + 1, "%s.%s", module, name);
    return ldr_unpickler_new(
        machine, (ldr_pickled){.kind = LDR_PICKLED_GLOBAL, .string = {text, length, 0}}, value);
}

ldr_status ldr_unpickle_global(ldr_unpickler *machine, ldr_pickled **value) {
    LDR_TRY(read_line(machine));
    size_t name_start = machine->line.count;
    LDR_TRY(append_line(machine));
    return ldr_unpickler_name(machine, machine->line.items, machine->line.items + name_start,
                              value);
}

ldr_status ldr_unpickle_literal(ldr_unpickler *machine, int opcode, ldr_pickled **value) {
    switch (opcode) {
    case 'N': /* NONE */
        return new_plain(machine, LDR_PICKLED_NONE, 0, value);
    case 0x88: /* NEWTRUE */
    case 0x89: /* NEWFALSE */
        return new_plain(machine, LDR_PICKLED_BOOL, opcode == 0x88, value);
    case 'I': /* INT */
    case 'L': /* LONG */
        return ldr_unpickle_decimal(machine, value);
    case 'K': /* BININT1 */
        return read_integer(machine, 1, false, value);
    case 'M': /* BININT2 */
        return read_integer(machine, 2, false, value);
    case 'J': /* BININT */
        return read_integer(machine, 4, true, value);
    case 0x8A: /* LONG1 */
        return read_long(machine, 1, value);
    case 0x8B: /* LONG4 */
        return read_long(machine, 4, value);
    case 'F': /* FLOAT */
        return read_real_line(machine, value);
    case 'G': /* BINFLOAT */
        return read_real(machine, value);
    case 'S': /* STRING */
        return read_text_line(machine, true, value);
    case 'V': /* UNICODE */
    case 'P': /* PERSID */
        return read_text_line(machine, false, value);
    case 'U':  /* SHORT_BINSTRING */
    case 0x8C: /* SHORT_BINUNICODE */
        return read_string(machine, 1, LDR_PICKLED_TEXT, value);
    case 'T': /* BINSTRING */
    case 'X': /* BINUNICODE */
        return read_string(machine, 4, LDR_PICKLED_TEXT, value);
    case 0x8D: /* BINUNICODE8 */
        return read_string(machine, 8, LDR_PICKLED_TEXT, value);
    case 'C': /* SHORT_BINBYTES */
        return read_string(machine, 1, LDR_PICKLED_BYTES, value);
    case 'B': /* BINBYTES */
        return read_string(machine, 4, LDR_PICKLED_BYTES, value);
    case 0x8E: /* BINBYTES8 */
    case 0x96: /* BYTEARRAY8 */
        return read_string(machine, 8, LDR_PICKLED_BYTES, value);
    case 'c': /* GLOBAL */
        return ldr_unpickle_global(machine, value);
    case 0x82: /* EXT1 */
    case 0x83: /* EXT2 */
    case 0x84: /* EXT4 */
        return read_extension(machine, (size_t)1 << (opcode - 0x82), value);
    default:
        return LDR_OK;
    }
}
