#include "host/checkpoint/usual_names.h"

#include "host/formats/export_record.h"
#include "host/formats/paddle/paddle.h"

#include <string.h>

#define ADAPTER_NAMES "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"

const char *const ldr_usual_adapter_names[] = {ADAPTER_NAMES, NULL};

static const char *const model_names[] = {
    "config.json",
    "generation_config.json",
    "params.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.gguf",
    "consolidated.safetensors",
    "consolidated.##.pth",
    "rank-#####.safetensors",
    LDR_PENDING_FOLDER,
    "latest",
    "mp_rank_00_model_states.pt",
    "zero_pp_rank_#_mp_rank_00_optim_states.pt",
    "bf16_zero_pp_rank_#_mp_rank_00_optim_states.pt",
    ADAPTER_NAMES,
};

const char *const *ldr_usual_model_names(ldr_arena *arena, const char *url) {
    static const char *const endings[] = {LDR_PADDLE_PARAMETERS, LDR_PADDLE_ATTRIBUTES,
                                          LDR_PADDLE_MAP};
    const char **names =
        LDR_NEW(arena, const char *, LDR_COUNT(model_names) + 2 * LDR_COUNT(endings) + 1);
    const char *path = ldr_arena_text(arena, url, strcspn(url, "?#"));
    if (!names || !path)
        return NULL;
    /* A set of Paddle's is named by its files' prefix, by one of them, or by its folder. */
    const char *name = ldr_path_name(path), *mark = strstr(name, "_dist");
    int length = mark ? (int)(mark - name) : (int)strlen(name);
    if (name < path + ldr_url_base_length(path))
        length = 0;
    const char **next = mempcpy(names, model_names, sizeof model_names);
    for (size_t i = 0; i < LDR_COUNT(endings); i++)
        if (!(*next++ =
                  ldr_arena_format(arena, LDR_PADDLE_DEFAULT_PREFIX "_dist#%s", endings[i])) ||
            (length &&
             !(*next++ = ldr_arena_format(arena, "%.*s_dist#%s", length, name, endings[i]))))
            return NULL;
    return names;
}
