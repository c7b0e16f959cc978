#include "host/formats/paddle/pickler.h"

#include <string.h>

#define PROTOCOL_4 "\x80\x04"
#define STOP "."
#define MARK "("
#define POP "0"
#define NONE "N"
#define FALSE "\x89"
#define TRUE "\x88"
#define INTEGER_4 "J"
#define LONG_OF_8 "\x8a\x08"
#define TEXT_4 "X"
#define BYTES_1 "C"
#define BYTES_8 "\x8e"
#define TUPLE "t"
#define EMPTY_LIST "]"
#define APPENDS "e"
#define EMPTY_DICTIONARY "}"
#define SET_ITEM "s"
#define GLOBAL(module, name) "c" module "\n" name "\n"
#define REDUCE "R"
#define BUILD "b"

enum { DATA_ALIGNMENT = 64 };

static void put_bytes(ldr_pickler *self, const void *bytes, size_t size) {
    self->failed = self->failed || !ldr_characters_add(&self->bytes, bytes, size);
}

static void put(ldr_pickler *self, const char *opcodes) {
    put_bytes(self, opcodes, strlen(opcodes));
}

static void put_number(ldr_pickler *self, const char *opcode, uint64_t number, size_t width) {
    unsigned char bytes[8];
    for (size_t i = 0; i < width; i++)
        bytes[i] = (unsigned char)(number >> 8 * i);
    put(self, opcode);
    put_bytes(self, bytes, width);
}

static void put_integer(ldr_pickler *self, int64_t integer) {
    bool small = integer >= INT32_MIN && integer <= INT32_MAX;
    put_number(self, small ? INTEGER_4 : LONG_OF_8, (uint64_t)integer, small ? 4 : 8);
}

static void put_integers(ldr_pickler *self, const int64_t *integers, size_t count) {
    for (size_t i = 0; i < count; i++)
        put_integer(self, integers[i]);
}

void ldr_pickler_begin(ldr_pickler *pickler) {
    put(pickler, PROTOCOL_4);
}

void ldr_pickler_dictionary(ldr_pickler *pickler) {
    put(pickler, EMPTY_DICTIONARY);
}

void ldr_pickler_end_entry(ldr_pickler *pickler) {
    put(pickler, SET_ITEM);
}

void ldr_pickler_stop(ldr_pickler *pickler) {
    put(pickler, STOP);
}

void ldr_pickler_text(ldr_pickler *pickler, const char *text) {
    put_number(pickler, TEXT_4, strlen(text), 4);
    put(pickler, text);
}

void ldr_pickler_list(ldr_pickler *pickler, const int64_t *integers, size_t count) {
    put(pickler, EMPTY_LIST MARK);
    put_integers(pickler, integers, count);
    put(pickler, APPENDS);
}

/* dtype(code, False, True), with the state (3, "<", None, None, None, -1, -1, 0). */
static void put_dtype(ldr_pickler *self, const char *code) {
    put(self, GLOBAL("numpy", "dtype") MARK);
    ldr_pickler_text(self, code);
    put(self, FALSE TRUE TUPLE REDUCE MARK);
    put_integer(self, 3);
    ldr_pickler_text(self, code[1] == '1' ? "|" : "<");
    put(self, NONE NONE NONE);
    put_integers(self, (const int64_t[]){-1, -1, 0}, 3);
    put(self, TUPLE BUILD);
}

/* _reconstruct(ndarray, (0,), b"b"), with the state (1, shape, dtype, False, bytes). NumPy 2 still
 * answers to the module's old name, and NumPy 1 to no other. */
void ldr_pickler_array(ldr_pickler *pickler, const char *dtype_code, const int64_t *shape, int ndim,
                       uint64_t size, uint64_t offset) {
    put(pickler,
        GLOBAL("numpy.core.multiarray", "_reconstruct") MARK GLOBAL("numpy", "ndarray") MARK);
    put_integer(pickler, 0);
    put_number(pickler, TUPLE BYTES_1, 1, 1);
    put(pickler, "b" TUPLE REDUCE MARK);
    put_integer(pickler, 1);
    put(pickler, MARK);
    put_integers(pickler, shape, (size_t)ndim);
    put(pickler, TUPLE);
    put_dtype(pickler, dtype_code);
    put(pickler, FALSE);

    /* Padding is a value that is dropped at once. It and the data's length take 12 bytes more. */
    static const char zeros[DATA_ALIGNMENT];
    size_t padding = -(offset + pickler->bytes.count + 12) % DATA_ALIGNMENT;
    put_number(pickler, BYTES_1, padding, 1);
    put_bytes(pickler, zeros, padding);
    put_number(pickler, POP BYTES_8, size, 8);
}

void ldr_pickler_end_array(ldr_pickler *pickler) {
    put(pickler, TUPLE BUILD);
}
