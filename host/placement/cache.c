#include "host/placement/cache.h"

#include "host/base/checked.h"
#include "host/model/description.h"

#include <inttypes.h>

static int64_t count_of(const ldr_schema *schema, const char *name, int64_t layer,
                        int64_t fallback) {
    const json_t *value = ldr_value_of(schema, name, layer);
    return json_is_integer(value) && json_integer_value(value) >= 0 ? json_integer_value(value)
                                                                    : fallback;
}

/*  batch * (min(context, window) * heads of a rank * width + state of a rank)
 *
 * A latent cache is one wide head, which every rank keeps. A linear layer has only a state,
 * which engines keep in fp32. */
static bool layer_bytes(const ldr_bound_outputs *bound, const ldr_settings *settings, int64_t layer,
                        uint64_t *bytes) {
    const ldr_schema *schema = &bound->binding->schema;
    int64_t heads = count_of(schema, "_cache_heads", layer, count_of(schema, "kv_heads", layer, 0));
    int64_t width = 2 * count_of(schema, "head_dim", layer, 0);
    int64_t window = count_of(schema, "window", layer, count_of(schema, "chunk", layer, 0));
    int64_t tokens[] = {settings->batch, LDR_MIN(settings->context, window ? window : INT64_MAX),
                        LDR_MAX(heads / settings->tp, heads > 0),
                        count_of(schema, "_cache_width", layer, width)};
    int64_t state[] = {settings->batch, count_of(schema, "_cache_state", layer, 0) / settings->tp};
    uint64_t fixed;
    return ldr_shape_bytes(bound->dtype, tokens, LDR_COUNT(tokens), bytes) &&
           ldr_shape_bytes(LDR_F32, state, LDR_COUNT(state), &fixed) &&
           ldr_add(*bytes, fixed, bytes);
}

ldr_status ldr_cache_bytes(const ldr_bound_outputs *bound, const ldr_settings *settings,
                           uint64_t *bytes, ldr_error *error) {
    if (settings->context == 0)
        return LDR_OK;
    if (!bound->binding->complete)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "--context needs the model's dimensions, which the raw layout does not "
                        "know. State --reserve instead");
    uint64_t all = 0;
    for (int64_t layer = 0; layer < bound->binding->schema.layers; layer++) {
        if (!layer_bytes(bound, settings, layer, &bytes[layer]) ||
            (all += bytes[layer]) > LDR_MAX_BYTES / (uint64_t)settings->tp)
            return ldr_fail(error, LDR_ERROR_USAGE,
                            "the key/value cache of %" PRId64 " tokens in a batch of %" PRId64
                            " is larger than any memory",
                            settings->context, settings->batch);
    }
    return LDR_OK;
}
