/* Taking URLs apart, and escaping their parts. Strings go in the arena; NULL is out of memory. */
#ifndef LDR_STORAGE_REMOTE_URL_H
#define LDR_STORAGE_REMOTE_URL_H

#include "host/base/arena.h"

/*     https://user:password@host:8443/models/a%20b?query      hf://org/name@revision/a b
 *     \______/              \_______/ \__________/            \____________________/ \_/
 *        base, in lower case              key                           base         key
 */
typedef struct ldr_url {
    const char *base;
    const char *key; /* without "." names or a slash at either end; escaped only for HTTP */
    const char *user, *password, *query; /* NULL if absent */
} ldr_url;

/* Takes any text for which ldr_is_url holds. It refuses "..", however that is spelled. */
ldr_status ldr_url_parse(ldr_arena *arena, const char *text, ldr_url *url, ldr_error *error);
/* Whether the root is the URL or a folder above it. A root of hf://org holds its repositories, and
 * one without a revision holds all revisions. */
bool ldr_url_within(ldr_arena *arena, const ldr_url *url, const ldr_url *root);

/* Escapes all but letters, digits, "-._~" and the characters of `kept`. */
char *ldr_url_escape(ldr_arena *arena, const char *text, const char *kept);
/* Leaves a malformed escape, and that of a NUL, as they are. */
char *ldr_url_unescape(ldr_arena *arena, const char *text);

#endif
