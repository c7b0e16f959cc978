/* The two shorthands of family.h and of layout files: renames, and the endings of names. Each
 * function gives NULL when memory runs out, or if its text is NULL. */
#ifndef LDR_PLUGIN_SPELLING_H
#define LDR_PLUGIN_SPELLING_H

#include "host/base/arena.h"

/* Whether it is pairs "old=new" with spaces between them. NULL is. */
bool ldr_is_rename(const char *pairs);
/* Replaces whole words, in one pass. `pairs` may be NULL. An empty replacement takes a dot along.
 */
const char *ldr_rename(ldr_arena *arena, const char *name, const char *pairs);
/* The same in an expression, where keys and quoted text stay as they are. */
const char *ldr_rename_terms(ldr_arena *arena, const char *expression, const char *pairs);

/* The name of a weight or of its bias: "x" gives "x.weight" and "x.bias", "x{a,b}" gives "xa" and
 * "xb", and "x{}" gives "x" and "x.bias". */
const char *ldr_with_ending(ldr_arena *arena, const char *name, bool bias);

#endif
