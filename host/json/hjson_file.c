#include "host/json/hjson.h"

#include "host/base/checked.h"

#include <stdlib.h>

ldr_status ldr_hjson_read(ldr_files *files, const char *path, ldr_syntax syntax, json_t **object,
                          ldr_error *error) {
    ldr_source *source = NULL;
    char *text = NULL;
    *object = NULL;
    LDR_TRY(ldr_files_open(files, path, &source, error));
    LDR_TRY(ldr_source_read_all(source, 128 * LDR_MIB, &text, error));
    ldr_status status = ldr_hjson_parse(text, source->size, syntax, path, object, error);
    free(text);
    if (status != LDR_OK || json_is_object(*object))
        return status;
    json_decref(*object);
    *object = NULL;
    return ldr_fail(error, LDR_ERROR_MODEL, "%s: expected an object of keys and values", path);
}
