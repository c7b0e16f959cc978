#include "host/server/settings.h"

#include "host/base/text.h"

#include <stdlib.h>

typedef struct limit {
    const char *key;
    size_t offset;
    unsigned initial, lowest, highest;
} limit;

#define LIMIT(key, ...) \
    { #key, offsetof(server_settings, key), __VA_ARGS__ }

static const limit limits[] = {
    LIMIT(max_connections, 256, 1, 1 << 20),
    LIMIT(max_clients, 1024, 1, 1 << 20),
    LIMIT(max_loads, 4, 1, 1024),
    LIMIT(max_models, 256, 1, 1 << 16),
    LIMIT(idle_timeout, 30, 1, 86400),
    LIMIT(max_request_bytes, 1 << 20, 1024, 1 << 28),
};

static unsigned *field_of(server_settings *settings, const limit *row) {
    return (unsigned *)((char *)settings + row->offset);
}

/* -1 if it is no whole number. */
static long long number_of(const json_t *value, int base) {
    const char *text = json_string_value(value);
    if (!text)
        return json_is_integer(value) && base == 10 ? json_integer_value(value) : -1;
    char *end;
    long long number = strtoll(text, &end, base);
    return *text && !*end ? number : -1;
}

static ldr_status read_limit(const limit *row, const json_t *value, server_settings *settings,
                             ldr_error *error) {
    long long number = number_of(value, 10);
    if (number < row->lowest || number > row->highest)
        return ldr_fail(error, LDR_ERROR_USAGE, "%s must be a whole number from %u to %u", row->key,
                        row->lowest, row->highest);
    *field_of(settings, row) = (unsigned)number;
    return LDR_OK;
}

static ldr_status read_text(const char *key, const json_t *value, const char **text,
                            ldr_error *error) {
    *text = json_string_value(value);
    return *text ? LDR_OK : ldr_fail(error, LDR_ERROR_USAGE, "%s must be a text", key);
}

static ldr_status read_setting(const char *key, json_t *value, server_settings *settings,
                               ldr_error *error) {
    for (size_t i = 0; i < LDR_COUNT(limits); i++)
        if (ldr_equal(key, limits[i].key))
            return read_limit(&limits[i], value, settings, error);
    if (ldr_equal(key, "socket"))
        return read_text(key, value, &settings->socket, error);
    if (ldr_equal(key, "metrics_listen"))
        return read_text(key, value, &settings->metrics_listen, error);
    if (ldr_equal(key, "socket_mode")) {
        long long mode = number_of(value, 8);
        if (mode < 0 || mode > 0777)
            return ldr_fail(error, LDR_ERROR_USAGE,
                            "socket_mode must be an octal mode as a text, such as \"0660\"");
        settings->socket_mode = (unsigned)mode;
        return LDR_OK;
    }
    if (ldr_equal(key, "preload")) {
        settings->preload = value;
        if (!json_is_object(value))
            return ldr_fail(error, LDR_ERROR_USAGE,
                            "preload must be an object such as {NAME: {path: FOLDER}}");
        return LDR_OK;
    }
    ldr_error_set(error, LDR_ERROR_USAGE,
                  "unknown key loader.serve.%s; there are socket, socket_mode, metrics_listen, "
                  "preload",
                  key);
    for (size_t i = 0; i < LDR_COUNT(limits); i++)
        ldr_error_append(error, ", %s", limits[i].key);
    return LDR_ERROR_USAGE;
}

ldr_status server_settings_read(json_t *stated, server_settings *settings, ldr_error *error) {
    *settings = (server_settings){.socket_mode = 0600};
    for (size_t i = 0; i < LDR_COUNT(limits); i++)
        *field_of(settings, &limits[i]) = limits[i].initial;
    const char *key;
    json_t *value;
    json_object_foreach(stated, key, value) {
        if (!json_is_null(value))
            LDR_TRY(read_setting(key, value, settings, error));
    }
    if (!settings->socket)
        return ldr_fail(error, LDR_ERROR_USAGE, "serve needs --socket PATH");
    return LDR_OK;
}
