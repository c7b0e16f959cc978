/* What services take from the environment and from their clients' files. */
#ifndef LDR_STORAGE_REMOTE_SETTINGS_H
#define LDR_STORAGE_REMOTE_SETTINGS_H

#include "host/storage/remote/url.h"

/* The first of the environment's variables that is not empty, or NULL. */
#define LDR_VARIABLE(...) ldr_first_variable((const char *const[]){__VA_ARGS__, NULL})
const char *ldr_first_variable(const char *const *names);
bool ldr_variable_is_true(const char *name);

/* Reads a small file as text without its byte-order mark. *text is NULL if there is no such file. A
 * NULL path is out of memory. */
ldr_status ldr_read_setting_file(ldr_arena *arena, const char *path, const char **text,
                                 ldr_error *error);
/* Trims white space, and refuses what could not stand in a header. It never shows the secret. */
ldr_status ldr_take_secret(ldr_arena *arena, const char *what, const char **secret,
                           ldr_error *error);
/* Gives the URL's parts, and its text without credentials or a final slash. */
ldr_status ldr_parse_endpoint(ldr_arena *arena, const char *what, const char *text, ldr_url *url,
                              const char **endpoint, ldr_error *error);

/* The value of a key in a section of one of AWS's files, or NULL; the last one counts. "s3.style"
 * is `style`, indented under `s3 =`. False when memory runs out. */
bool ldr_ini_value(ldr_arena *arena, const char *text, const char *section, const char *key,
                   const char **value);
bool ldr_ini_has(const char *text, const char *section);

#endif
