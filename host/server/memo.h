/* What recent opens found, so that a request whose files are unchanged need not open them again.
 * Any thread may use it. */
#ifndef LDR_SERVER_MEMO_H
#define LDR_SERVER_MEMO_H

#include <jansson.h>
#include <pthread.h>

typedef struct memo {
    pthread_mutex_t lock;
    json_t *findings; /* by key, the least recently used first */
    size_t limit;
} memo;

/* A copy, or NULL. Threads share no JSON values, whose reference counts they would race on. */
json_t *memo_get(memo *self, const char *key);
/* Adds or replaces, unless memory runs out. */
void memo_put(memo *self, const char *key, const json_t *finding);

#endif
