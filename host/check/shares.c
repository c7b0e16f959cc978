/* Checks each weight's shape and split against what engines take its role to be. */
#include "host/check/plugin.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/check/meanings.h"

static bool is_bias(const ldr_weight *weight) {
    return ldr_ends_with(weight->role, LDR_BIAS);
}

static ldr_text fused_shape(const int64_t *shape, int ndim, bool transposed) {
    return transposed && ndim == 2 ? ldr_shape_text((int64_t[]){shape[1], shape[0]}, 2)
                                   : ldr_shape_text(shape, ndim);
}

static ldr_status check_stack(ldr_schema *schema, const ldr_weight *weight,
                              const ldr_meaning *meaning, ldr_error *error) {
    bool of_experts = meaning->flags & LDR_MEANS_EXPERTS;
    const char *count = of_experts                           ? "experts"
                        : meaning->flags & LDR_MEANS_STACKED ? meaning->units
                                                             : NULL;
    int64_t sheets = 1;
    if (count)
        LDR_TRY(ldr_meant_size(schema, weight, count, &sheets, error));
    if ((weight->stack >= 0) == (count != NULL) && weight->experts == of_experts &&
        weight->sheets == sheets)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL, "engines expect %s to be %s%s%s. Check its stack",
                    ldr_fused_name(schema, weight),
                    count ? "a stack with one for each of the " : "no stack", count ? count : "",
                    of_experts ? ", over the index `expert`" : "");
}

static ldr_status check_shape(ldr_schema *schema, const ldr_weight *weight,
                              const ldr_meaning *meaning, ldr_error *error) {
    int64_t shape[LDR_COUNT(meaning->axes)];
    int ndim = 0, most = is_bias(weight) ? 1 : (int)LDR_COUNT(shape);
    for (; ndim < most && meaning->axes[ndim]; ndim++)
        LDR_TRY(ldr_meant_size(schema, weight, meaning->axes[ndim], &shape[ndim], error));
    bool linear = ndim == 2 && meaning->flags & LDR_MEANS_LINEAR;
    bool turned = weight->row->fused.flags & LDR_NAMING_TRANSPOSED;
    if (weight->row->ndim == ndim && turned == linear &&
        memcmp(weight->shape, shape, (size_t)ndim * sizeof *shape) == 0)
        return check_stack(schema, weight, meaning, error);
    ldr_error_set(
        error, LDR_ERROR_MODEL,
        "%s has the shape %s%s for the role %s, where engines "
        "expect %s%s. Its shape must be \"%s",
        ldr_fused_name(schema, weight), fused_shape(weight->shape, weight->row->ndim, turned).text,
        turned ? " (transposed)" : "", weight->role, fused_shape(shape, ndim, linear).text,
        linear ? " (transposed)" : "", meaning->axes[0]);
    for (int axis = 1; axis < ndim; axis++)
        ldr_error_append(error, ", %s", meaning->axes[axis]);
    ldr_error_append(error, "\", %s %s", linear ? "with" : "without",
                     schema->tables->family->variant ? "LDR_PART_TARGET_TRANSPOSED"
                                                     : "LDR_WEIGHT_LINEAR");
    return LDR_ERROR_MODEL;
}

/* A 1.0 plugin may make one role of several parts, which are then judged together. */
static ldr_weight with_its_sequels(const ldr_schema *schema, const ldr_weight *first) {
    ldr_weight whole = *first;
    if (!strstr(first->role, "#0"))
        return whole;
    whole.role = first->row->role;
    for (const ldr_weight *next = first + 1; next < schema->weights.items + schema->weights.count;
         next++)
        if (ldr_weight_layer(next) == ldr_weight_layer(first) &&
            ldr_equal(next->row->role, whole.role))
            whole.shape[0] += next->shape[0];
    return whole;
}

ldr_status ldr_check_shapes(ldr_example *example, ldr_error *error) {
    ldr_schema *schema = &example->schema;
    for (size_t i = 0; i < schema->weights.count; i++) {
        const ldr_meaning *meaning;
        ldr_weight weight = with_its_sequels(schema, &schema->weights.items[i]);
        LDR_TRY(ldr_meaning_of(schema, &weight, &meaning, error));
        if (meaning && meaning->axes[0])
            LDR_TRY(check_shape(schema, &weight, meaning, error));
    }
    return LDR_OK;
}

static const char *const split_names[] = {
    [LDR_SPLIT_NONE] = "LDR_SPLIT_NONE",       [LDR_SPLIT_ROWS] = "LDR_SPLIT_ROWS",
    [LDR_SPLIT_COLUMNS] = "LDR_SPLIT_COLUMNS", [LDR_SPLIT_SHARED] = "LDR_SPLIT_SHARED",
    [LDR_SPLIT_PADDED] = "LDR_SPLIT_PADDED",
};

/* -1 for none. */
static int axis_of(uint32_t split) {
    return split == LDR_SPLIT_NONE ? -1 : split == LDR_SPLIT_COLUMNS;
}

static int64_t blocks_of(uint32_t split, int64_t units, int tp) {
    return split == LDR_SPLIT_SHARED ? LDR_MIN(units, tp) : tp;
}

/* `tp` is a degree that the plugin allows. */
static ldr_status check_share(ldr_schema *schema, const ldr_weight *weight,
                              const ldr_meaning *meaning, int tp, ldr_error *error) {
    if (meaning->flags & LDR_MEANS_JOINED)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is one weight, so ranks would not get their own heads of q, k and v. "
                        "State the three apart, with one stored name",
                        ldr_fused_name(schema, weight));
    bool whole = (is_bias(weight) && meaning->split == LDR_SPLIT_COLUMNS) ||
                 (meaning->flags & LDR_MEANS_OR_WHOLE && weight->split == LDR_SPLIT_NONE);
    uint32_t split = whole ? LDR_SPLIT_NONE : meaning->split;
    bool right = axis_of(weight->split) == axis_of(split);
    if (right && split != LDR_SPLIT_NONE) {
        int64_t units = tp;
        int64_t stated = meaning->flags & LDR_MEANS_STACKED ? weight->sheets : weight->groups;
        if (meaning->units)
            LDR_TRY(ldr_meant_size(schema, weight, meaning->units, &units, error));
        int64_t blocks = blocks_of(split, units, tp);
        right = units % blocks == 0 && blocks == blocks_of(weight->split, stated, tp);
    }
    if (right)
        return LDR_OK;
    ldr_error_set(error, LDR_ERROR_MODEL,
                  "at tp %d ranks get the wrong part of %s, which has %s. The role %s needs %s", tp,
                  ldr_fused_name(schema, weight), split_names[weight->split], weight->role,
                  split_names[split]);
    if (meaning->units && !whole)
        ldr_error_append(error, ", and the groups \"%s\"", meaning->units);
    return LDR_ERROR_MODEL;
}

/* Two cuts are wrong whatever the role means. */
static ldr_status check_own_share(ldr_schema *schema, const ldr_weight *weight, ldr_error *error) {
    const ldr_weight_row *row = weight->row;
    if (weight->split == LDR_SPLIT_NONE || row->groups || (weight->stack >= 0 && !weight->experts))
        return LDR_OK;
    const char *cut = row->axes[axis_of(weight->split)];
    bool of_expert = weight->experts || strstr(row->fused.pattern, "expert");
    bool square = row->ndim == 2 && ldr_equal(row->axes[0], row->axes[1]);
    if (!square && (ldr_equal(cut, "head_dim") || (of_expert && ldr_equal(cut, "hidden"))))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is split along %s, of which every rank needs all. Check its split",
                        ldr_fused_name(schema, weight), cut);
    return LDR_OK;
}

static ldr_status check_stage(ldr_schema *schema, const ldr_weight *weight,
                              const ldr_meaning *meaning, ldr_error *error) {
    bool last = meaning->flags & LDR_MEANS_LAST;
    if (ldr_weight_layer(weight) >= 0 || !meaning->axes[0] || weight->row->last_stage == last)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL, "%s must come %s the layers%s",
                    ldr_fused_name(schema, weight), last ? "after" : "before",
                    last && schema->tables->family->variant ? ": it needs LDR_PART_LAST_STAGE"
                                                            : "");
}

ldr_status ldr_check_splits(ldr_example *example, ldr_error *error) {
    ldr_schema *schema = &example->schema;
    bool allowed[LDR_CHECK_MOST_TP + 1];
    for (int tp = LDR_CHECK_TP; tp <= LDR_CHECK_MOST_TP; tp++)
        allowed[tp] = tp == LDR_CHECK_TP || ldr_check_split(schema, tp, 1, 1, NULL) == LDR_OK;
    for (size_t i = 0; i < schema->weights.count; i++) {
        const ldr_weight *weight = &schema->weights.items[i];
        const ldr_meaning *meaning;
        LDR_TRY(ldr_meaning_of(schema, weight, &meaning, error));
        LDR_TRY(meaning ? check_stage(schema, weight, meaning, error)
                        : check_own_share(schema, weight, error));
        for (int tp = LDR_CHECK_TP; meaning && tp <= LDR_CHECK_MOST_TP; tp++)
            if (allowed[tp])
                LDR_TRY(check_share(schema, weight, meaning, tp, error));
    }
    return ldr_check_split(schema, LDR_CHECK_TP, LDR_CHECK_PP, 1, error);
}
