#include "host/plugin/spelling.h"

#include "host/base/text.h"

bool ldr_is_rename(const char *pairs) {
    while (pairs && *(pairs += strspn(pairs, " "))) {
        size_t old = strcspn(pairs, "= ");
        if (old == 0 || pairs[old] != '=')
            return false;
        pairs += strcspn(pairs, " ");
    }
    return true;
}

static bool in_word(char letter) {
    return letter == '_' || (letter >= '0' && letter <= '9') ||
           ((letter | 0x20) >= 'a' && (letter | 0x20) <= 'z');
}

/* The first pair whose old words stand at `text`; NULL if there is none. */
static const char *pair_at(const char *text, const char *pairs) {
    while (*(pairs += strspn(pairs, " "))) {
        size_t old = strcspn(pairs, "=");
        if (strncmp(text, pairs, old) == 0 && !in_word(text[old]))
            return pairs;
        pairs += strcspn(pairs, " ");
    }
    return NULL;
}

/* Gives the result's length, and writes it unless `out` is NULL. No word starts after one of the
 * letters `joining`. */
static size_t replace(const char *text, const char *pairs, const char *joining, char *out) {
    size_t used = 0;
    bool quoted = false;
    for (const char *at = text; *at;) {
        bool starts = !quoted && (at == text || (!in_word(at[-1]) && !strchr(joining, at[-1])));
        const char *pair = starts ? pair_at(at, pairs) : NULL;
        size_t old = pair ? strcspn(pair, "=") : 1;
        const char *new = pair ? pair + old + 1 : at;
        size_t length = pair ? strcspn(new, " ") : 1;
        if (out)
            memcpy(out + used, new, length);
        used += length;
        quoted ^= *at == '\'';
        at += old + (length == 0 && at[old] == '.');
    }
    return used;
}

static const char *renamed(ldr_arena *arena, const char *text, const char *pairs,
                           const char *joining) {
    if (!text || !pairs)
        return text;
    char *out = LDR_NEW(arena, char, replace(text, pairs, joining, NULL) + 1);
    if (out)
        replace(text, pairs, joining, out);
    return out;
}

const char *ldr_rename(ldr_arena *arena, const char *name, const char *pairs) {
    return renamed(arena, name, pairs, "{");
}

const char *ldr_rename_terms(ldr_arena *arena, const char *expression, const char *pairs) {
    return renamed(arena, expression, pairs, "$.");
}

const char *ldr_with_ending(ldr_arena *arena, const char *name, bool bias) {
    if (!name)
        return NULL;
    const char *brace = ldr_ends_with(name, "}") ? strrchr(name, '{') : NULL;
    const char *comma = brace ? strchr(brace, ',') : NULL;
    if (!brace || (!comma && brace[1] != '}'))
        return ldr_arena_format(arena, "%s%s", name, bias ? ".bias" : ".weight");
    const char *ending = !bias ? brace + 1 : comma ? comma + 1 : ".bias";
    return ldr_arena_format(arena, "%.*s%.*s", (int)(brace - name), name,
                            (int)strcspn(ending, ",}"), ending);
}
