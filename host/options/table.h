/* The table of options. It needs only base/, so that the server can have a copy. */
#ifndef LDR_OPTIONS_TABLE_H
#define LDR_OPTIONS_TABLE_H

#include "host/options/settings.h"

typedef enum ldr_option_kind {
    LDR_OPTION_SWITCH,
    LDR_OPTION_CHOICE,
    LDR_OPTION_COUNT, /* a whole number */
    LDR_OPTION_SIZE,  /* bytes, with a unit */
    LDR_OPTION_NAME,
    LDR_OPTION_PATH,
    LDR_OPTION_PATHS, /* repeatable */
    LDR_OPTION_DEVICE,
    LDR_OPTION_BUDGETS,
    LDR_OPTION_SHAPE
} ldr_option_kind;

/* What an option bears on, and so where it goes:
 *
 *                  sent to a server   in its key   in an export's fingerprint
 *     content            yes             yes             yes
 *     part               yes             yes
 *     placement          yes             yes
 *     checking           yes             yes
 *     method             yes
 *     confinement      refused
 *     caller
 *
 * Requests with equal keys share a load. */
typedef enum ldr_option_effect {
    LDR_EFFECT_CONTENT,     /* the tensors' names, shapes or bytes */
    LDR_EFFECT_PART,        /* which of those tensors this process holds */
    LDR_EFFECT_PLACEMENT,   /* where they lie */
    LDR_EFFECT_CHECKING,    /* what the load proves of the bytes that it reads */
    LDR_EFFECT_METHOD,      /* how it gets to the same result */
    LDR_EFFECT_CONFINEMENT, /* what the process may read or run */
    LDR_EFFECT_CALLER       /* what the caller does with the result */
} ldr_option_effect;

typedef struct ldr_choice {
    const char *name; /* NULL ends a list; a value's first name is the one shown */
    int value;
} ldr_choice;

typedef struct ldr_option {
    const char *key;
    ldr_option_kind kind;
    ldr_option_effect effect;
    bool server_default;       /* `loader serve` takes it, for requests that leave it out */
    size_t offset, size;       /* of its field in ldr_settings */
    int64_t lowest, highest;   /* of a count or a size; a field below `lowest` is unset */
    const ldr_choice *choices; /* of a choice */
    size_t count_offset;       /* of the field that counts the paths */
    size_t file_offset;        /* if not 0, a choice may be a file, whose path goes in this field */
} ldr_option;

extern const ldr_option ldr_option_table[];
extern const size_t ldr_option_count;
extern const ldr_settings ldr_default_settings;

/* Compares keys, for which - and _ are the same. */
bool ldr_same_key(const char *a, const char *b);
/* NULL if there is none. */
const ldr_option *ldr_option_find(const char *key);
/* Appends the key that was probably meant, or else all keys. */
void ldr_option_suggest(const char *key, ldr_error *error);

/* The one file or folder that the option names in these settings, or NULL. */
const char *ldr_option_path(const ldr_option *option, const ldr_settings *settings);

#endif
