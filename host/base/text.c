#include "host/base/text.h"

#include "host/base/error.h"

#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

bool ldr_ends_with(const char *text, const char *suffix) {
    size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && ldr_equal(text + length - suffix_length, suffix);
}

size_t ldr_utf8_length(const char *text, size_t left) {
    static const uint32_t lowest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    if (left == 0 || bytes[0] < 0x80)
        return left > 0;
    size_t length = bytes[0] >= 0xF0 ? 4 : bytes[0] >= 0xE0 ? 3 : 2;
    if (bytes[0] < 0xC0 || bytes[0] > 0xF4 || length > left)
        return 0;
    uint32_t point = bytes[0] & (0x7FU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xC0) != 0x80)
            return 0;
        point = point << 6 | (bytes[i] & 0x3F);
    }
    bool surrogate = point >= 0xD800 && point <= 0xDFFF;
    return point < lowest[length] || point > 0x10FFFF || surrogate ? 0 : length;
}

static void remove_between(char *start, const char *end) {
    memmove(start, end, strlen(end) + 1);
}

void ldr_hide_secrets(char *text) {
    while ((text = strcasestr(text, "http"))) {
        text += strlen("http") + (text[4] == 's' || text[4] == 'S');
        if (!ldr_starts_with(text, "://"))
            continue;
        text += strlen("://");
        const char *at = memrchr(text, '@', strcspn(text, "/ "));
        if (at)
            remove_between(text, at + 1);
        /* People type spaces in a path, so a query may also come after some. */
        size_t word = strcspn(text, " ");
        char *query = strchr(text, '?');
        size_t length = query ? strcspn(query, " \"") : 0;
        if (query && (query < text + word || memchr(query, '=', length)))
            remove_between(query, query + length - (strchr(":,", query[length - 1]) != NULL));
    }
}

void ldr_make_printable(char *text) {
    ldr_hide_secrets(text);
    for (size_t left = strlen(text); left > 0;) {
        size_t length = ldr_utf8_length(text, left);
        unsigned char first = (unsigned char)*text;
        bool control =
            first < ' ' || first == 0x7F || (first == 0xC2 && (unsigned char)text[1] < 0xA0);
        if (length == 0 || control) {
            *text = '?';
            length = 1;
        }
        text += length;
        left -= length;
    }
}

double ldr_parse_real(const char *text, char **end) {
    /* The C locale is a static object in the C library, so this allocates nothing. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    double value = strtod_l(text, end, plain);
    freelocale(plain);
    return value;
}

ldr_text ldr_size_text(uint64_t bytes) {
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB", "PiB"};
    ldr_text result;
    double scaled = (double)bytes / 1024;
    size_t unit = 0;
    for (; scaled >= 1024 && unit + 1 < LDR_COUNT(units); unit++)
        scaled /= 1024;
    if (bytes < 1024)
        snprintf(result.text, sizeof result.text, "%" PRIu64 " bytes", bytes);
    else
        snprintf(result.text, sizeof result.text, "%.*f %s", scaled < 100 ? 2 : 1, scaled,
                 units[unit]);
    return result;
}

ldr_text ldr_shape_text(const int64_t *shape, int ndim) {
    ldr_text result = {"["};
    size_t used = 1;
    for (int i = 0; i < ndim && used + 32 < sizeof result.text; i++)
        used += (size_t)snprintf(result.text + used, 32, "%s%" PRId64, i ? ", " : "", shape[i]);
    result.text[used] = ']';
    return result;
}

ldr_text ldr_device_text(int device) {
    ldr_text result = {"cpu"};
    if (device != LDR_HOST)
        snprintf(result.text, sizeof result.text, "cuda:%d", device);
    return result;
}
