/* Finding the document that --config names. Private to options/. */
#ifndef LDR_OPTIONS_CONFIGURATION_H
#define LDR_OPTIONS_CONFIGURATION_H

#include "host/json/hjson.h"

/* Reads the object in a file, in text that starts with {, or in base64 of such text. `name`, for
 * messages, is `argument` or a constant. A fault of the argument's is LDR_ERROR_USAGE. */
ldr_status ldr_configuration_read(const char *argument, json_t **object, const char **name,
                                  ldr_error *error);

#endif
