/* Paths as text. A path may be a URL; nothing here touches storage. */
#ifndef LDR_STORAGE_PATH_H
#define LDR_STORAGE_PATH_H

#include "host/base/arena.h"

/* True for hf://, s3://, http:// and https://. */
bool ldr_is_url(const char *path);
/* For the last two; and for the last alone. */
bool ldr_is_web_url(const char *path);
bool ldr_url_is_secure(const char *path);
/* The length of https://host:port, of s3://bucket, or of hf://org/name@revision. */
size_t ldr_url_base_length(const char *url);

/* Both give NULL when memory runs out. */
const char *ldr_path_join(ldr_arena *arena, const char *folder, const char *name);
const char *ldr_path_parent(ldr_arena *arena, const char *path);
/* A path from the environment, as Hugging Face's tools read it: a leading ~ is the home folder, and
 * $NAME or ${NAME} is that variable if it is set. NULL when memory runs out. */
const char *ldr_path_expand(ldr_arena *arena, const char *path);
const char *ldr_path_name(const char *path);
/* True for a relative path without "..", as a file may name another by. */
bool ldr_path_stays_inside(const char *path);

/* The number in a name that is `prefix`, digits and `suffix`; else -1. */
int ldr_numbered_name(const char *name, const char *prefix, const char *suffix);

#endif
