/* The other end of the HTTP API, for `loader serve list` and `loader serve unload`. */
#include "host/server/server.h"

#include "host/attach/client.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

ldr_status server_list(const char *socket, json_t **answer, ldr_error *error) {
    return ldr_wire_call(socket, "GET", "/v1/models", answer, error);
}

ldr_status server_unload(const char *socket, const char *name, json_t **answer, ldr_error *error) {
    static const char route[] = "/v1/models/";
    *answer = NULL;
    char *target = malloc(sizeof route + strlen("%00") * strlen(name));
    if (!target)
        return ldr_out_of_memory(error);
    char *end = stpcpy(target, route);
    for (; *name; name++)
        end += snprintf(end, sizeof "%00", "%%%02X", (unsigned char)*name);
    ldr_status status = ldr_wire_call(socket, "DELETE", target, answer, error);
    free(target);
    return status;
}
