#include "host/formats/peft/adapter.h"

#include "host/base/text.h"
#include "host/formats/json_text.h"
#include "host/formats/limits.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Once tokens are added, peft stores a module of modules_to_save three times: under the name that
 * it loads, as a COPY of that, and as the ORIGINAL that was there before training. */
typedef enum role { FACTOR_A, FACTOR_B, MAGNITUDE, REPLACEMENT, COPY, ORIGINAL, ROLES } role;

typedef struct key_suffix {
    const char *text;
    role role;
    bool of_embedding;
    const char *changes; /* the suffix of the base tensor */
} key_suffix;

/* The first that fits is taken. The forms with "default" are those of a plain state_dict(). */
static const key_suffix suffixes[] = {
    {".lora_A.weight", FACTOR_A, false, "weight"},
    {".lora_B.weight", FACTOR_B, false, "weight"},
    {".lora_A.default.weight", FACTOR_A, false, "weight"},
    {".lora_B.default.weight", FACTOR_B, false, "weight"},
    {".lora_embedding_A", FACTOR_A, true, "weight"},
    {".lora_embedding_B", FACTOR_B, true, "weight"},
    {".lora_embedding_A.default", FACTOR_A, true, "weight"},
    {".lora_embedding_B.default", FACTOR_B, true, "weight"},
    {".lora_magnitude_vector", MAGNITUDE, false, "weight"},
    {".lora_magnitude_vector.weight", MAGNITUDE, false, "weight"},
    {".lora_magnitude_vector.default.weight", MAGNITUDE, false, "weight"},
    {".base_layer.weight", REPLACEMENT, false, "weight"},
    {".base_layer.bias", REPLACEMENT, false, "bias"},
    {".modules_to_save.weight", COPY, false, "weight"},
    {".modules_to_save.bias", COPY, false, "bias"},
    {".modules_to_save.default.weight", COPY, false, "weight"},
    {".modules_to_save.default.bias", COPY, false, "bias"},
    {".original_module.weight", ORIGINAL, false, "weight"},
    {".original_module.bias", ORIGINAL, false, "bias"},
    {".weight", REPLACEMENT, false, "weight"},
    {".bias", REPLACEMENT, false, "bias"},
    {".scale", REPLACEMENT, false, "scale"},
};

typedef struct draft {
    ldr_lora_delta change;
    const char *module;
    const ldr_stored *copy, *original;
    bool a_of_embedding, b_of_embedding;
} draft;

typedef struct adapter_reader {
    ldr_checkpoint *checkpoint;
    const ldr_lora_config *config;
    draft *drafts; /* room for one per tensor, so they never move */
    size_t count;
    ldr_map by_name;
    const char *first_untargeted;
    size_t updates, untargeted;
} adapter_reader;

static ldr_status split_key(const adapter_reader *reader, const ldr_stored *tensor,
                            const char **module, key_suffix *suffix, ldr_error *error) {
    static const char prefix[] = "base_model.model.";
    const char *key = strstr(tensor->name, prefix);
    key = key ? key + strlen(prefix) : tensor->name;
    size_t known = 0;
    while (known < LDR_COUNT(suffixes) && !ldr_ends_with(key, suffixes[known].text))
        known++;
    /* A saved module may have tensors of any name, as a stack of experts does. */
    const char *last = strrchr(key, '.');
    if (last) {
        bool is_known = known < LDR_COUNT(suffixes);
        *suffix = is_known ? suffixes[known] : (key_suffix){last, REPLACEMENT, false, last + 1};
        *module =
            ldr_arena_text(&reader->checkpoint->arena, key, strlen(key) - strlen(suffix->text));
        if (!*module)
            return ldr_out_of_memory(error);
        if (!strstr(*module, ".lora_") &&
            (is_known || ldr_lora_config_saves(reader->config, *module)))
            return LDR_OK;
    }
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s: %s is not supported: it is neither a LoRA factor, a DoRA magnitude nor a "
                    "saved weight. Apply this adapter with peft",
                    tensor->file, tensor->name);
}

static draft *draft_for(adapter_reader *reader, const char *module, const key_suffix *suffix) {
    const char *name =
        ldr_arena_format(&reader->checkpoint->arena, "%s.%s", module, suffix->changes);
    draft *found = name ? ldr_map_get(&reader->by_name, name, 0) : NULL;
    if (found || !name)
        return found;
    found = &reader->drafts[reader->count++];
    *found = (draft){.change = {.name = name, .sheets = 1}, .module = module};
    return ldr_map_put(&reader->by_name, name, 0, found) ? found : NULL;
}

static ldr_status assign_tensor(adapter_reader *reader, const ldr_stored *tensor,
                                ldr_error *error) {
    const char *module;
    key_suffix found;
    LDR_TRY(split_key(reader, tensor, &module, &found, error));
    const key_suffix *suffix = &found;
    draft *target = draft_for(reader, module, suffix);
    if (!target)
        return ldr_out_of_memory(error);
    ldr_lora_delta *change = &target->change;
    const ldr_stored **slots[ROLES] = {&change->a,           &change->b,    &change->magnitude,
                                       &change->replacement, &target->copy, &target->original};
    if (*slots[suffix->role])
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: %s and %s state the same part of %s twice",
                        tensor->file, (*slots[suffix->role])->name, tensor->name, change->name);
    if (tensor->ndim == 1 && tensor->shape[0] == 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: %s is an empty ZeRO-3 placeholder: the adapter was saved without "
                        "gathering. Save it again with stage3_gather_16bit_weights_on_model_save",
                        tensor->file, tensor->name);
    if (!ldr_dtype_castable(tensor->dtype))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: %s is %s, as if quantised; expected floats of 16 bits or more",
                        tensor->file, tensor->name, ldr_dtype_of(tensor->dtype)->name);
    *slots[suffix->role] = tensor;
    target->a_of_embedding |= suffix->of_embedding && suffix->role == FACTOR_A;
    target->b_of_embedding |= suffix->of_embedding && suffix->role == FACTOR_B;
    if (suffix->role == REPLACEMENT || suffix->role == COPY)
        change->replacement_is_trained =
            ldr_lora_config_saves(reader->config, module) ||
            (reader->config->trains_biases && ldr_equal(suffix->changes, "bias"));
    return LDR_OK;
}

static ldr_status check_magnitude(const ldr_lora_config *config, const draft *update,
                                  ldr_error *error) {
    const ldr_stored *magnitude = update->change.magnitude, *b = update->change.b;
    if (config->decomposed && !magnitude)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s: the lora_magnitude_vector of %s is missing, though use_dora is set",
                        b->file, update->module);
    if (!config->decomposed && magnitude)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s holds %s, though use_dora is not set in %s. The two files may belong "
                        "to different adapters",
                        b->file, magnitude->name, config->path);
    if (magnitude && (magnitude->ndim != 1 || magnitude->shape[0] != b->shape[0]))
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: expected %s to be %s, found %s", b->file,
                        magnitude->name, ldr_shape_text(b->shape, 1).text,
                        ldr_shape_text(magnitude->shape, magnitude->ndim).text);
    return LDR_OK;
}

static ldr_status settle_scale(const ldr_lora_config *config, const char *target,
                               ldr_lora_delta *change, ldr_error *error) {
    const ldr_stored *a = change->a, *b = change->b;
    int64_t rank;
    LDR_TRY(ldr_lora_config_scale(config, target, &rank, &change->scale, error));
    int64_t runs = rank * change->sheets;
    if (a->ndim == 2 && b->ndim == 2 && a->shape[0] == runs && b->shape[1] == runs)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s: %s gives %s the rank %" PRId64 ", so expected lora_A [%" PRId64
                    ", in] and lora_B [out, %" PRId64 "]; found %s and %s",
                    a->file, ldr_path_name(config->path), target, rank, runs, runs,
                    ldr_shape_text(a->shape, a->ndim).text, ldr_shape_text(b->shape, b->ndim).text);
}

static ldr_status finish_update(const ldr_lora_config *config, draft *update, ldr_error *error) {
    ldr_lora_delta *change = &update->change;
    const ldr_stored *a = change->a, *b = change->b;
    const ldr_stored *any = a ? a : b ? b : change->magnitude;
    if (!any)
        return LDR_OK;
    if (!a || !b || update->a_of_embedding != update->b_of_embedding)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s holds %s, but its lora_%s is missing",
                        any->file, any->name, a ? "B" : "A");
    if (change->of_parameter && (config->decomposed || change->magnitude))
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: peft has no DoRA for target_parameters",
                        config->path);
    if (change->of_parameter)
        return LDR_OK;
    LDR_TRY(settle_scale(config, update->module, change, error));
    change->embedding = update->a_of_embedding;
    change->transposed = update->a_of_embedding || config->fan_in_fan_out;
    return check_magnitude(config, update, error);
}

static ldr_status choose_replacement(draft *update, ldr_error *error) {
    if (!update->change.replacement)
        update->change.replacement = update->copy;
    if (update->change.replacement || !update->original)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL, "%s holds %s, but the trained copy of it is missing",
                    update->original->file, update->original->name);
}

static ldr_status drop_if_untargeted(adapter_reader *reader, const ldr_targets *targets,
                                     draft *update, ldr_error *error) {
    ldr_lora_delta *change = &update->change;
    ldr_targeting verdict;
    if (!change->a && !change->b && !change->magnitude)
        return LDR_OK;
    reader->updates++;
    LDR_TRY(ldr_targets_judge(targets, update->module, &verdict, error));
    change->of_parameter = targets->parameters.names.count > 0 && verdict != LDR_TARGETED;
    if (verdict != LDR_NOT_TARGETED || change->of_parameter)
        return LDR_OK;
    change->a = change->b = change->magnitude = NULL;
    if (reader->untargeted++ == 0)
        reader->first_untargeted = update->module;
    return LDR_OK;
}

static ldr_status report_untargeted(const adapter_reader *reader, const ldr_adapter *adapter,
                                    const ldr_warnings *warnings, ldr_error *error) {
    if (reader->untargeted == 0)
        return LDR_OK;
    ldr_error text;
    ldr_error_set(&text, LDR_OK,
                  "%s: target_modules, exclude_modules, layers_to_transform or modules_to_save "
                  "leaves out %zu of the %zu modules that have factors, such as %s",
                  reader->config->path, reader->untargeted, reader->updates,
                  reader->first_untargeted);
    if (adapter->changes.count == 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s. So the adapter would change nothing: its two files may not belong "
                        "together",
                        text.message);
    ldr_warn(warnings, "%s. As in peft, those are not merged", text.message);
    return LDR_OK;
}

static ldr_status collect_changes(adapter_reader *reader, ldr_adapter *adapter,
                                  const ldr_warnings *warnings, ldr_error *error) {
    ldr_checkpoint *checkpoint = reader->checkpoint;
    if (checkpoint->tensors.count == 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is an empty adapter: it holds no tensors, so it would change nothing. "
                        "Save it again, or use one of the trainer's checkpoints",
                        checkpoint->path);
    reader->drafts = LDR_NEW(&checkpoint->arena, draft, checkpoint->tensors.count);
    if (!reader->drafts)
        return ldr_out_of_memory(error);
    for (size_t i = 0; i < checkpoint->tensors.count; i++)
        LDR_TRY(assign_tensor(reader, &checkpoint->tensors.items[i], error));
    for (size_t i = 0; i < reader->count; i++) {
        draft *update = &reader->drafts[i];
        LDR_TRY(choose_replacement(update, error));
        LDR_TRY(drop_if_untargeted(reader, &adapter->targets, update, error));
        LDR_TRY(finish_update(reader->config, update, error));
        bool changes = update->change.a || update->change.replacement;
        if (changes && !LDR_PUSH(&adapter->changes, update->change))
            return ldr_out_of_memory(error);
    }
    return report_untargeted(reader, adapter, warnings, error);
}

static ldr_status add_tensors(ldr_checkpoint *checkpoint, ldr_add_file_fn *add_file,
                              const ldr_warnings *warnings, ldr_error *error) {
    static const char *const names[] = {"adapter_model.safetensors", "adapter_model.bin"};
    if (checkpoint->folder != checkpoint->path)
        return add_file(checkpoint, checkpoint->path, 0, warnings, error);
    for (size_t i = 0; i < LDR_COUNT(names); i++) {
        const char *path = ldr_path_join(&checkpoint->arena, checkpoint->folder, names[i]);
        if (!path || ldr_files_exists(checkpoint->files, path))
            return add_file(checkpoint, path, 0, warnings, error);
    }
    return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                    "%s: adapter_model.safetensors (or adapter_model.bin) is missing",
                    checkpoint->folder);
}

static ldr_status read_config(ldr_checkpoint *checkpoint, ldr_error *error) {
    ldr_arena *arena = &checkpoint->arena;
    const char *path = checkpoint->path;
    checkpoint->folder =
        ldr_files_is_folder(checkpoint->files, path) ? path : ldr_path_parent(arena, path);
    if (checkpoint->folder)
        checkpoint->config_path = ldr_path_join(arena, checkpoint->folder, "adapter_config.json");
    if (!checkpoint->config_path)
        return ldr_out_of_memory(error);
    return ldr_json_read_object(checkpoint->files, checkpoint->config_path, &checkpoint->config,
                                error);
}

ldr_status ldr_refuse_adapter(ldr_checkpoint *checkpoint, const ldr_folder *folder,
                              const ldr_warnings *warnings, ldr_error *error) {
    (void)checkpoint, (void)warnings;
    if (!ldr_folder_has(folder, "adapter_config.json"))
        return LDR_OK;
    return ldr_fail(
        error, LDR_ERROR_MODEL,
        "%s holds a PEFT adapter, not a whole model. Load its base model with --lora %s",
        folder->path, folder->path);
}

ldr_status ldr_adapter_read(ldr_adapter *adapter, ldr_add_file_fn *add_file,
                            const ldr_warnings *warnings, ldr_error *error) {
    ldr_checkpoint *checkpoint = &adapter->checkpoint;
    LDR_TRY(read_config(checkpoint, error));
    adapter_reader reader = {.checkpoint = checkpoint, .config = &adapter->config};
    ldr_status status =
        ldr_lora_config_read(checkpoint->config_path, checkpoint->config, &adapter->config, error);
    if (status == LDR_OK)
        status = add_tensors(checkpoint, add_file, warnings, error);
    if (status == LDR_OK)
        status = ldr_targets_read(checkpoint->config, warnings, &adapter->targets, error);
    if (status == LDR_OK)
        status = collect_changes(&reader, adapter, warnings, error);
    ldr_map_free(&reader.by_name);
    return status;
}

ldr_status ldr_adapter_promises(const ldr_adapter *adapter, const char *name, bool *promised,
                                ldr_error *error) {
    char module[LDR_MAX_STORED_NAME_BYTES + 1];
    ldr_targeting verdict = LDR_TARGET_UNKNOWN;
    if (ldr_ends_with(name, ".weight")) {
        snprintf(module, sizeof module, "%.*s", (int)(strlen(name) - strlen(".weight")), name);
        LDR_TRY(ldr_targets_judge(&adapter->targets, module, &verdict, error));
    }
    *promised = verdict == LDR_TARGETED;
    return LDR_OK;
}

ldr_status ldr_adapter_settle(const ldr_adapter *adapter, const char *parameter, int64_t sheets,
                              ldr_lora_delta *delta, ldr_error *error) {
    delta->name = parameter;
    delta->sheets = sheets;
    return settle_scale(&adapter->config, parameter, delta, error);
}

void ldr_adapter_close(ldr_adapter *adapter) {
    ldr_targets_free(&adapter->targets);
    ldr_lora_config_free(&adapter->config);
    ldr_checkpoint_close(&adapter->checkpoint);
    free(adapter->changes.items);
    *adapter = (ldr_adapter){0};
}
