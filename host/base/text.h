/* Small operations on strings, and figures as people read them. */
#ifndef LDR_BASE_TEXT_H
#define LDR_BASE_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

static inline bool ldr_equal(const char *a, const char *b) {
    return strcmp(a, b) == 0;
}

static inline bool ldr_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool ldr_ends_with(const char *text, const char *suffix);

/* The length of the UTF-8 character at `text`, or 0 if it is malformed or runs past `left`. */
size_t ldr_utf8_length(const char *text, size_t left);
/* Removes the user, the password and the query from each web URL in the text. */
void ldr_hide_secrets(char *text);
/* Does that, and replaces malformed UTF-8 and control characters, newline too, with '?'. */
void ldr_make_printable(char *text);

/* strtod in the C locale, whatever the embedding program has set. */
double ldr_parse_real(const char *text, char **end);

/* Returned by value, for use as an argument: ldr_fail(..., "%s", ldr_size_text(n).text). */
typedef struct ldr_text {
    char text[200];
} ldr_text;

ldr_text ldr_size_text(uint64_t bytes);                  /* "12.55 GiB", "256.6 MiB" */
ldr_text ldr_shape_text(const int64_t *shape, int ndim); /* "[29, 16]" */
ldr_text ldr_device_text(int device);                    /* "cuda:0", "cpu" */

#endif
