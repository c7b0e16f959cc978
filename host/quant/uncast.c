#include "host/quant/uncast.h"

#include "host/base/text.h"
#include "host/quant/packed.h"

static const char *last_word(const char *name) {
    return name + ldr_stem_length(name, 1);
}

/* bitsandbytes puts its tensors under the weight's name, as in "weight.absmax". */
static size_t module_length(const char *name) {
    const char *weight = strstr(name, ".weight.");
    return weight ? (size_t)(weight + 1 - name) : ldr_stem_length(name, 1);
}

static bool marks_packed_module(const ldr_stored *tensor, bool quantised) {
    const char *word = last_word(tensor->name);
    return ldr_equal(word, "absmax") ||
           (!ldr_dtype_castable(tensor->dtype) && (quantised || strstr(word, "weight")));
}

static bool is_cache_scale(const char *word) {
    return (*word && strchr("qkv", *word) && ldr_equal(word + 1, "_scale")) ||
           ldr_equal(word, "kv_scale") || ldr_equal(word, "prob_scale");
}

bool ldr_find_uncast(const ldr_checkpoint *checkpoint, bool quantised, bool *uncast) {
    ldr_arena names = {0};
    ldr_map modules = {0};
    bool done = true;
    for (size_t i = 0; done && i < checkpoint->tensors.count; i++) {
        const ldr_stored *tensor = &checkpoint->tensors.items[i];
        if (!marks_packed_module(tensor, quantised))
            continue;
        const char *module = ldr_arena_text(&names, tensor->name, module_length(tensor->name));
        done = module && ldr_map_put(&modules, module, tensor->shard, tensor);
    }
    for (size_t i = 0; done && modules.count > 0 && i < checkpoint->tensors.count; i++) {
        const ldr_stored *tensor = &checkpoint->tensors.items[i];
        const char *module = ldr_arena_text(&names, tensor->name, module_length(tensor->name));
        done = module;
        uncast[i] = done && !ldr_ends_with(tensor->name, "bias") &&
                    (ldr_map_get(&modules, module, tensor->shard) ||
                     is_cache_scale(last_word(tensor->name)));
    }
    ldr_map_free(&modules);
    ldr_arena_free(&names);
    return done;
}
