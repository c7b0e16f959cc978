/* Python's pickles, protocols 0 to 5, as inert values. Nothing is imported or called. */
#ifndef LDR_FORMATS_TORCH_PICKLE_H
#define LDR_FORMATS_TORCH_PICKLE_H

#include "host/formats/cursor.h"

typedef enum ldr_pickled_kind {
    LDR_PICKLED_NONE,
    LDR_PICKLED_BOOL,      /* integer */
    LDR_PICKLED_INTEGER,   /* integer */
    LDR_PICKLED_REAL,      /* real */
    LDR_PICKLED_TEXT,      /* string; Python 2's str too */
    LDR_PICKLED_BYTES,     /* string, whose text is NULL: they are never read */
    LDR_PICKLED_GLOBAL,    /* string: a class or function, as "module.name" */
    LDR_PICKLED_TUPLE,     /* items */
    LDR_PICKLED_LIST,      /* items */
    LDR_PICKLED_SET,       /* items */
    LDR_PICKLED_DICT,      /* items: key, value, key, ... An OrderedDict too. */
    LDR_PICKLED_OBJECT,    /* call. One that is given items becomes a LIST, SET or DICT. */
    LDR_PICKLED_REFERENCE, /* a persistent id: items[0] */
    LDR_PICKLED_OPAQUE     /* an integer past 64 bits, or a registered extension */
} ldr_pickled_kind;

/* Longer text is not read. */
#define LDR_PICKLE_TEXT_BYTES 65536

/* Values may be shared and may hold themselves, so bound any walk. */
typedef struct ldr_pickled {
    uint8_t kind;  /* ldr_pickled_kind */
    bool visiting; /* these two are zero, and free for whoever walks the values */
    uint32_t note;
    union {
        int64_t integer;
        double real;
        struct {
            const char *text; /* with a NUL added; not checked as UTF-8; NULL if it is not read */
            uint64_t length;
            uint64_t offset; /* in the source; 0 for protocol 0's escaped text */
        } string;
        struct {
            struct ldr_pickled **items;
            size_t count, capacity;
        };
        struct {
            struct ldr_pickled *callable;
            struct ldr_pickled *arguments; /* a TUPLE */
            struct ldr_pickled *state;     /* what BUILD gave it; or NULL */
        } call;
    };
} ldr_pickled;

/* Owns the values of the pickles that were read into it. Zero it first. */
typedef struct ldr_pickle {
    ldr_arena arena;
    uint64_t memory;                    /* spent of LDR_MAX_PICKLE_MEMORY */
    LDR_LIST(ldr_pickled *) references; /* every persistent id, in order */
} ldr_pickle;

/* Reads one pickle, and leaves the cursor after it. */
ldr_status ldr_pickle_read(ldr_pickle *pickle, ldr_cursor *cursor, ldr_pickled **value,
                           ldr_error *error);
void ldr_pickle_free(ldr_pickle *pickle);

/* These accept NULL and any kind, and give NULL, 0 or false where the value is not as asked. */
bool ldr_pickled_is(const ldr_pickled *value, ldr_pickled_kind kind);
/* A TEXT that was read and holds no NUL. */
const char *ldr_pickled_text(const ldr_pickled *value);
bool ldr_pickled_integer(const ldr_pickled *value, int64_t *integer);
/* Of a TUPLE or LIST. */
size_t ldr_pickled_length(const ldr_pickled *value);
ldr_pickled *ldr_pickled_at(const ldr_pickled *value, size_t index);
/* Searches a DICT for a text key, in linear time. */
ldr_pickled *ldr_pickled_get(const ldr_pickled *value, const char *key);
/* The "module.name" of a GLOBAL, or of the class or function that an OBJECT calls. */
const char *ldr_pickled_name(const ldr_pickled *value);
ldr_pickled *ldr_pickled_argument(const ldr_pickled *value, size_t index);
/* At most `capacity` integers from a TUPLE, LIST or torch.Size. */
bool ldr_pickled_integers(const ldr_pickled *value, int64_t *integers, int capacity, int *count);

#endif
