/* Looks at a file before dlopen does. dlopen dies of SIGBUS on a cut-off library, and would run
 * the constructors of one that is no plugin. */
#ifndef LDR_PLUGIN_ELF_CHECK_H
#define LDR_PLUGIN_ELF_CHECK_H

#include "host/storage/source.h"

#define LDR_SYMBOL_V1 "ldr_plugin_v1"
#define LDR_SYMBOL_V2 "ldr_plugin_v2"
#define LDR_NOT_A_PLUGIN \
    "it is a library but not a plugin: it does not export " LDR_SYMBOL_V2 " or " LDR_SYMBOL_V1

/* A bad file is LDR_ERROR_USAGE. */
ldr_status ldr_check_plugin_file(const char *path, ldr_file_identity *identity, ldr_error *error);

#endif
