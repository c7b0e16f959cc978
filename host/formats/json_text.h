/* JSON from a checkpoint. A tree takes many times its text's memory, so text is measured first. */
#ifndef LDR_FORMATS_JSON_TEXT_H
#define LDR_FORMATS_JSON_TEXT_H

#include "host/json/hjson.h"
#include "host/storage/source.h"

/* Where the value that starts at `text` ends, by its quotes and brackets alone. *values receives
 * an upper bound on how many values it holds. */
const char *ldr_json_value_end(const char *text, const char *end, size_t *values);

/* Reads a file that must hold an object, and names a bad download as such. */
ldr_status ldr_json_read_object(ldr_files *files, const char *path, json_t **object,
                                ldr_error *error);

/* A string that holds no NUL; else NULL. */
const char *ldr_json_plain_string(const json_t *value);

#endif
