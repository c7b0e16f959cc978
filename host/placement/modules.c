#include "host/placement/modules.h"

#include "host/base/text.h"

ldr_status ldr_live_tensors(const ldr_binding *binding, ldr_arena *arena, ldr_layout_tensors *live,
                            ldr_error *error) {
    *live = binding->hf;
    if (binding->tables.modules.count > 0)
        return LDR_OK;
    ldr_layout_choice choice = {.name = ldr_layout_name(LDR_LAYOUT_TRANSFORMERS)};
    return ldr_layout_build(&binding->schema, &choice, arena, live, error);
}

static bool is_number(const char *segment) {
    size_t digits = strspn(segment, "0123456789");
    return digits > 0 && segment[digits] == '.';
}

/* The module that holds the weight itself. */
static ldr_derived_module innermost(const ldr_weight *weight, ldr_derived_module module) {
    const ldr_weight_row *row = weight->row;
    bool linear = row->flags & LDR_WEIGHT_LINEAR, embeds = ldr_equal(weight->role, "embedding");
    module.type = row->is_whole_block ? row->block_type
                  : linear            ? "Linear"
                  : row->ndim == 1    ? "Norm"
                  : row->ndim == 2    ? "Embedding"
                                      : "Convolution";
    if (weight->joined || row->ndim == 0 || row->ndim > 2)
        return module;
    module.width_in = embeds ? 0 : row->ndim == 1 ? weight->rows : weight->columns;
    module.width_out = embeds ? weight->columns : weight->rows;
    return module;
}

ldr_derived_module ldr_derive_module(const ldr_weight *weight, const char *name, size_t length) {
    ldr_derived_module module = {"Module", -1, -1, -1};
    if (!weight || !weight->row->block_type)
        return module;
    const char *last = name, *rest = name + length + 1;
    for (const char *dot; (dot = strchr(last, '.')) < rest - 1; last = dot + 1)
        module.layer = is_number(last) ? ldr_weight_layer(weight) : module.layer;
    module.layer = is_number(last) ? ldr_weight_layer(weight) : module.layer;
    const char *dot = strchr(rest, '.');
    bool in_own_module = ldr_ends_with(name, ".weight") || ldr_ends_with(name, ".bias");
    if (in_own_module && !dot)
        return innermost(weight, module);
    bool holds_it = in_own_module ? !strchr(dot + 1, '.') : !dot;
    if (is_number(rest))
        module.type = "ModuleList";
    else if (is_number(last))
        module.type = "Layer";
    else if (holds_it && !weight->row->is_whole_block)
        module.type = weight->row->block_type;
    return module;
}

size_t ldr_unit_module(const ldr_layout_tensor *tensor, const ldr_layout_tensor *layered) {
    const char *name = tensor->name, *index = strstr(tensor->pattern, "{layer}");
    size_t length = 0;
    if (index)
        length = (size_t)(index - tensor->pattern);
    while (!index && name[length] && name[length] == layered->name[length])
        length++;
    return length + strcspn(name + length, ".");
}
