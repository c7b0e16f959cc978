#include "host/json/info.h"

#include "host/base/text.h"

#include <stdlib.h>

/* Not json_dumps, which drops part of a key without notice if its buffer fails to grow. */
static char *dump(const json_t *root) {
    /* Fifteen digits print 1e-05 as it was written, and no report needs more. */
    const size_t flags = JSON_REAL_PRECISION(15), length = json_dumpb(root, NULL, 0, flags);
    char *json = length ? calloc(length + 1, 1) : NULL;
    if (json && json_dumpb(root, json, length, flags) == length)
        return json;
    free(json);
    return NULL;
}

ldr_status ldr_info_new(json_t *root, ldr_info **info, ldr_error *error) {
    char *json = root ? dump(root) : NULL;
    *info = json ? malloc(sizeof **info) : NULL;
    if (!*info) {
        free(json);
        json_decref(root);
        return ldr_out_of_memory(error);
    }
    **info = (ldr_info){root, json};
    return LDR_OK;
}

json_t *ldr_json_at(const json_t *root, const char *path) {
    while (root && path && *path) {
        size_t length = strcspn(path, ".");
        if (json_is_array(root) && length > 0 && strspn(path, "0123456789") == length)
            root = json_array_get(root, strtoull(path, NULL, 10));
        else
            root = json_object_getn(root, path, length);
        path += length + (path[length] == '.');
    }
    return (json_t *)root;
}

json_t *ldr_json_text(const char *text) {
    if (!text)
        return json_null();
    json_t *string = json_string(text);
    char *repaired = string ? NULL : strdup(text);
    if (repaired) {
        ldr_make_printable(repaired);
        string = json_string(repaired);
        free(repaired);
    }
    return string;
}

static const json_t *value_at(const ldr_info *info, const char *path) {
    return info ? ldr_json_at(info->root, path) : NULL;
}

int64_t ldr_info_int(const ldr_info *info, const char *path, int64_t fallback) {
    const json_t *value = value_at(info, path);
    if (json_is_boolean(value))
        return json_is_true(value);
    return json_is_integer(value) ? json_integer_value(value) : fallback;
}

double ldr_info_real(const ldr_info *info, const char *path, double fallback) {
    const json_t *value = value_at(info, path);
    return json_is_number(value) ? json_number_value(value) : fallback;
}

const char *ldr_info_text(const ldr_info *info, const char *path, const char *fallback) {
    const json_t *value = value_at(info, path);
    return json_is_string(value) ? json_string_value(value) : fallback;
}

const char *ldr_info_json(const ldr_info *info) {
    return info ? info->json : "{}";
}

void ldr_info_free(ldr_info *info) {
    if (!info)
        return;
    json_decref(info->root);
    free(info->json);
    free(info);
}
