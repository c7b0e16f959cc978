#include "format.h"

#include "cli.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static void append(cli_text *text, const char *format, va_list arguments) {
    size_t used = strlen(text->text);
    vsnprintf(text->text + used, sizeof text->text - used, format, arguments);
    ldr_make_printable(text->text + used);
}

cli_text cli_format(const char *format, ...) {
    cli_text text = {""};
    va_list arguments;
    va_start(arguments, format);
    append(&text, format, arguments);
    va_end(arguments);
    return text;
}

void cli_append(cli_text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append(text, format, arguments);
    va_end(arguments);
}

cli_text cli_rate(uint64_t bytes, double seconds) {
    if (bytes == 0 || seconds < 1e-6 || (double)bytes / seconds > 1e18)
        return cli_format("-");
    return cli_format("%s/s", ldr_size_text((uint64_t)((double)bytes / seconds)).text);
}

cli_text cli_duration(double seconds) {
    if (seconds >= 0.9995)
        return cli_format("%.2f s", seconds);
    return cli_format("%.*f ms", seconds < 0.01 ? 1 : 0, seconds * 1000);
}

cli_text cli_grouped(double number, int decimals) {
    cli_text plain = cli_format("%.*f", decimals, number), grouped = {""};
    size_t whole = strspn(plain.text, "0123456789");
    for (size_t i = 0; plain.text[i]; i++)
        cli_append(&grouped, "%s%c", i > 0 && i < whole && (whole - i) % 3 == 0 ? "," : "",
                   plain.text[i]);
    return grouped;
}

/* Lightning's convention. It multiplies and does not divide, and the rounding shows that. */
cli_text cli_count(int64_t count) {
    static const double scales[] = {1, 1e-3, 1e-6, 1e-9, 1e-12};
    size_t unit = 0;
    for (int64_t rest = count; rest >= 1000 && unit + 1 < CLI_COUNT(scales); rest /= 1000)
        unit++;
    double scaled = (double)count * scales[unit];
    if (unit == 0)
        return cli_format("%" PRId64, count);
    cli_text text = scaled < 100 ? cli_grouped(scaled, 1) : cli_grouped((double)(int64_t)scaled, 0);
    cli_append(&text, " %c", " KMBT"[unit]);
    return text;
}

cli_text cli_plural(int64_t count, const char *thing) {
    return cli_format("%" PRId64 " %s%s", count, thing, count == 1 ? "" : "s");
}

static bool locale_is_utf8(void) {
    static const char *const variables[] = {"LC_ALL", "LC_CTYPE", "LANG"};
    for (size_t i = 0; i < CLI_COUNT(variables); i++) {
        const char *value = getenv(variables[i]);
        if (value && *value)
            return strcasestr(value, "utf-8") || strcasestr(value, "utf8");
    }
    return false;
}

cli_text cli_bar(double fraction, int cells) {
    bool blocks = locale_is_utf8();
    const char *full = blocks ? "\u2588" : "#", *empty = blocks ? "\u2591" : ".";
    cli_text bar = {""};
    for (int i = 0; i < cells; i++) {
        bool filled = i + 0.5 <= fraction * cells || (i == 0 && fraction > 0);
        cli_append(&bar, "%s", filled ? full : empty);
    }
    return bar;
}
