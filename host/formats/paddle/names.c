/* Paddle names a parameter by its layer's type and a count of such layers. Each stage counts on
 * from the one before, so one pass over the whole model gives the names of every rank. */
#include "host/base/map.h"
#include "host/base/text.h"
#include "host/formats/paddle/writer.h"

typedef enum layer_type { LINEAR, EMBEDDING, NORM, OTHER, TYPE_COUNT } layer_type;

typedef struct namer {
    ldr_arena *arena;
    ldr_map names; /* from ours to Paddle's */
    size_t counts[TYPE_COUNT];
} namer;

static layer_type type_of(const ldr_output *output) {
    if (output->linear)
        return LINEAR;
    if (ldr_equal(output->name, "embedding"))
        return EMBEDDING;
    return output->ndim == 1 && strstr(output->name, "norm") ? NORM : OTHER;
}

/* Where ".bias" stands in "NAME.bias" or "NAME.bias#PART"; else NULL. */
static const char *bias_mark(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot && (ldr_equal(dot, ".bias") || ldr_starts_with(dot, ".bias#")) ? dot : NULL;
}

/* A bias belongs to the layer of its weight, if it has one. NULL when memory runs out. */
static const char *make_name(namer *self, const ldr_output *output) {
    static const char *const types[] = {"linear", "embedding", "layer_norm", "create_parameter"};
    const char *mark = bias_mark(output->name);
    if (mark) {
        const char *weight =
            ldr_arena_format(self->arena, "%.*s.weight%s", (int)(mark - output->name), output->name,
                             mark + strlen(".bias"));
        if (!weight)
            return NULL;
        const char *named = ldr_map_get(&self->names, weight, 0);
        if (named)
            return ldr_arena_format(self->arena, "%.*s.b_0", (int)strcspn(named, "."), named);
    }
    layer_type type = mark ? OTHER : type_of(output);
    return ldr_arena_format(self->arena, "%s_%zu.%c_0", types[type], self->counts[type]++,
                            mark ? 'b' : 'w');
}

static bool name_outputs(namer *self, const ldr_outputs *outputs, bool biases) {
    for (size_t i = 0; i < outputs->count; i++) {
        const ldr_output *output = &outputs->items[i];
        if (output->alias_of != LDR_NO_ALIAS || output->tied_copy ||
            (bias_mark(output->name) != NULL) != biases ||
            ldr_map_get(&self->names, output->name, 0))
            continue;
        const char *name = make_name(self, output);
        if (!name || !ldr_map_put(&self->names, output->name, 0, name))
            return false;
    }
    return true;
}

ldr_status ldr_paddle_name_slots(ldr_writer *writer, ldr_error *error) {
    const ldr_outputs *outputs = writer->outputs;
    const ldr_outputs *all = outputs->all_ranks ? outputs->all_ranks : outputs;
    namer self = {.arena = &writer->staging.arena};
    bool done = name_outputs(&self, all, false) && name_outputs(&self, all, true);
    for (size_t i = 0; done && i < writer->slot_count; i++) {
        ldr_file_entry *slot = &writer->slots[i];
        slot->stored_name = ldr_map_get(&self.names, slot->output->name, 0);
        done = slot->stored_name != NULL;
    }
    ldr_map_free(&self.names);
    return done ? LDR_OK : ldr_out_of_memory(error);
}
