#include "host/layout/joins.h"

#include "host/base/text.h"
#include "host/layout/slice.h"

enum { MAX_MEMBERS = 4096 };

static const char *member_problem(const ldr_layout_tensor *tensor, const ldr_member *member) {
    const ldr_weight *weight = member->weight;
    if (tensor->transposed && weight->row->ndim != 2)
        return "cannot be transposed: only a matrix can";
    if (tensor->pad && weight->split != LDR_SPLIT_PADDED)
        return "cannot be padded: only a vocabulary can";
    if (member->flags & (LDR_NAMING_PAIRED | LDR_NAMING_UNPAIRED) &&
        (member->group_rows % 2 != 0 || weight->split == LDR_SPLIT_COLUMNS ||
         weight->row->ndim > 2))
        return "do not form pairs by head";
    if (member->flags & LDR_NAMING_PLUS_ONE &&
        (weight->row->ndim != 1 || !weight->name || tensor->interleaved ||
         weight->row->flags & LDR_WEIGHT_NEVER_CAST))
        return "cannot have 1 added: only a stored vector of floats can";
    return NULL;
}

static bool same_inputs(const ldr_weight *a, const ldr_weight *b) {
    return a->row->ndim == b->row->ndim && a->row->ndim > 0 &&
           memcmp(a->shape + 1, b->shape + 1, sizeof a->shape - sizeof *a->shape) == 0;
}

static const char *join_problem(const ldr_schema *schema, const ldr_layout_tensor *tensor,
                                const ldr_member *member, int64_t fewest_groups) {
    const ldr_weight *first = ldr_first_weight(tensor), *weight = member->weight;
    if (ldr_weight_layer(weight) != ldr_weight_layer(first))
        return "belong to different layers. Does its name lack {layer}?";
    if (tensor->rule && memcmp(weight->indices, first->indices, sizeof first->indices) != 0)
        return "differ in an index that its name lacks";
    if (!same_inputs(weight, first))
        return "do not join: they differ in their columns";
    if (weight->stack != first->stack ||
        (weight->stack >= 0 && !weight->experts && weight->split != first->split))
        return "do not join: they are not stacked alike";
    if ((member->flags ^ tensor->members[0].flags) &
            (LDR_NAMING_TRANSPOSED | LDR_NAMING_INTERLEAVED) ||
        (weight->row->flags ^ first->row->flags) & LDR_WEIGHT_NEVER_CAST ||
        weight->row->last_stage != first->row->last_stage)
        return "differ in their flags";
    if ((weight->split == LDR_SPLIT_COLUMNS) != (first->split == LDR_SPLIT_COLUMNS))
        return "do not join: they are split along different axes";
    if (tensor->interleaved &&
        (weight->groups % fewest_groups != 0 || !weight->split != !first->split || !weight->name ||
         weight->split == LDR_SPLIT_COLUMNS || weight->split == LDR_SPLIT_PADDED))
        return "cannot be interleaved: their groups or their splits do not match";
    if (schema->tied && (weight == schema->embedding || weight == schema->head))
        return "include a tied matrix, which must stand alone";
    return NULL;
}

static ldr_status refuse(const ldr_layout_tensor *tensor, const ldr_weight *weight,
                         const char *problem, ldr_error *error) {
    const ldr_weight *first = ldr_first_weight(tensor);
    ldr_error_set(error, LDR_ERROR_MODEL, "%s: the weights of %s %s (%s is %s",
                  tensor->rule ? tensor->rule->label : "the plugin's tables", tensor->name, problem,
                  first->role, ldr_shape_text(first->shape, first->row->ndim).text);
    if (weight != first)
        ldr_error_append(error, ", and %s is %s", weight->role,
                         ldr_shape_text(weight->shape, weight->row->ndim).text);
    ldr_error_append(error, ")");
    return LDR_ERROR_MODEL;
}

/* A joined bias must have an element for each row of the joined weight, which comes before it. */
static bool lacks_a_bias(const ldr_layout_tensors *layout, const ldr_layout_tensor *tensor) {
    const ldr_weight *first = ldr_first_weight(tensor);
    if (!tensor->rule || !tensor->rule->name || !ldr_ends_with(first->role, LDR_BIAS))
        return false;
    for (const ldr_layout_tensor *other = tensor; other-- > layout->items;) {
        if (ldr_weight_layer(ldr_first_weight(other)) != ldr_weight_layer(first))
            break;
        if (other->rule == tensor->rule)
            return other->count > tensor->count;
    }
    return false;
}

ldr_status ldr_check_joins(const ldr_schema *schema, const ldr_layout_tensors *layout,
                           ldr_error *error) {
    for (size_t i = 0; i < layout->count; i++) {
        const ldr_layout_tensor *tensor = &layout->items[i];
        int64_t fewest = ldr_fewest_groups(tensor);
        if (tensor->count > MAX_MEMBERS)
            return refuse(tensor, ldr_first_weight(tensor), "are too many", error);
        if (lacks_a_bias(layout, tensor))
            return refuse(tensor, ldr_first_weight(tensor), "do not join: only some have a bias",
                          error);
        for (const ldr_member *member = tensor->members; member < tensor->members + tensor->count;
             member++) {
            const char *problem = member_problem(tensor, member);
            if (!problem && tensor->count > 1)
                problem = join_problem(schema, tensor, member, fewest);
            if (problem)
                return refuse(tensor, member->weight, problem, error);
        }
    }
    return LDR_OK;
}

ldr_status ldr_check_whole_takings(const ldr_rules *rules, const ldr_layout_tensors *otherwise,
                                   ldr_error *error) {
    for (size_t i = 0; i < otherwise->count; i++) {
        const ldr_layout_tensor *tensor = &otherwise->items[i];
        const ldr_rule_role *taken = NULL;
        const ldr_weight *left = NULL;
        for (size_t j = 0; j < tensor->count; j++) {
            const ldr_rule_role *place = ldr_rules_find(rules, tensor->members[j].weight);
            taken = place ? place : taken;
            left = place ? left : tensor->members[j].weight;
        }
        if (taken && left)
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s takes only some of the roles that the layout %s joins in %s. Give "
                            "%s an entry too",
                            taken->rule->label, rules->otherwise, tensor->name, left->role);
    }
    return LDR_OK;
}
