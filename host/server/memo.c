#include "host/server/memo.h"

/* An object keeps its members in the order in which they were added. This takes the reference. */
static void add_last(memo *self, const char *key, json_t *finding) {
    json_object_del(self->findings, key);
    if (json_object_size(self->findings) >= self->limit)
        json_object_del(self->findings, json_object_iter_key(json_object_iter(self->findings)));
    json_object_set_new(self->findings, key, finding);
}

json_t *memo_get(memo *self, const char *key) {
    pthread_mutex_lock(&self->lock);
    json_t *kept = json_object_get(self->findings, key), *finding = json_deep_copy(kept);
    if (finding)
        add_last(self, key, json_incref(kept));
    pthread_mutex_unlock(&self->lock);
    return finding;
}

void memo_put(memo *self, const char *key, const json_t *finding) {
    pthread_mutex_lock(&self->lock);
    add_last(self, key, json_deep_copy(finding));
    pthread_mutex_unlock(&self->lock);
}
