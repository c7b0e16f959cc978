/* The settings in force: options, configuration and launcher, checked and typed. */
#ifndef LDR_OPTIONS_SETTINGS_H
#define LDR_OPTIONS_SETTINGS_H

#include "host/base/arena.h"
#include "host/base/dtype.h"
#include "kernels/encode.h"

#include <jansson.h>

typedef enum ldr_layout {
    LDR_LAYOUT_UNSET, /* the model's default */
    LDR_LAYOUT_FUSED,
    LDR_LAYOUT_HF,
    LDR_LAYOUT_RAW,
    LDR_LAYOUT_PARTS, /* not an option: each weight alone, linear ones [in, out], for Paddle */
    /* Exports in the layouts from here on need version 2 of their format. */
    LDR_LAYOUT_VLLM,
    LDR_LAYOUT_TRANSFORMERS,
    LDR_LAYOUT_GGUF,
    LDR_LAYOUT_CUSTOM /* not an option: that of `layout_file`, or one that an export records */
} ldr_layout;

/* LDR_LAYOUT_UNSET if there is none of that name. */
ldr_layout ldr_layout_named(const char *name);
const char *ldr_layout_name(ldr_layout layout);

typedef enum ldr_io_mode { LDR_IO_AUTO, LDR_IO_DIRECT, LDR_IO_BUFFERED } ldr_io_mode;
typedef enum ldr_checksum_mode {
    LDR_CHECKSUMS_AUTO,
    LDR_CHECKSUMS_ALL,
    LDR_CHECKSUMS_NONE
} ldr_checksum_mode;
typedef enum ldr_device_kind { LDR_DEVICE_AUTO, LDR_DEVICE_CPU, LDR_DEVICE_CUDA } ldr_device_kind;
typedef enum ldr_export_format {
    LDR_FORMAT_SAFETENSORS,
    LDR_FORMAT_PADDLE,
    LDR_FORMAT_GGUF
} ldr_export_format;

typedef struct ldr_memory_limit {
    int device; /* a CUDA ordinal, or LDR_HOST */
    uint64_t bytes;
} ldr_memory_limit;

enum { LDR_MAX_RANKS = 65536, LDR_MAX_DEVICES = 1024 };

typedef struct ldr_settings {
    /* What to load */
    const char *plugin; /* a name, a path, or NULL */
    const char *const *plugin_dirs;
    size_t plugin_dir_count;
    const char *layout_file; /* in place of `layout`; or NULL */
    ldr_layout layout;
    ldr_dtype dtype; /* NONE for auto */
    ldr_encoder quantize;
    const char *lora;
    bool dequantize, allow_unused, allow_overflow;
    const char *const *roots;
    size_t root_count;

    /* Ranks */
    int tp, pp, dp; /* at least 1 */
    int ep;         /* divides tp */
    int rank;       /* from `rank` or a launcher; -1 for all ranks in this process */
    int local_rank; /* from a launcher; else -1 */

    /* Where to put it */
    ldr_device_kind device;
    const int *gpus; /* from cuda:0,2, in that order; none for every GPU */
    size_t gpu_count;
    bool local_gpu; /* `local`: of those, only the one of the launcher's local rank */
    bool shareable; /* memory that other processes can attach to */
    const ldr_memory_limit *max_memory; /* in the order given */
    size_t max_memory_count;
    int64_t reserve;        /* bytes; -1 if unset */
    int64_t context, batch; /* context is 0 if unset; batch is at least 1 */
    const char *server;
    const char *name; /* of a model on that server, in place of a path */

    /* How to read it */
    ldr_io_mode io;
    bool cache;
    ldr_checksum_mode checksums;
    int threads; /* 0 for automatic */

    /* Exports */
    uint64_t max_shard_size;
    ldr_export_format format;
    bool force;

    /* Reports */
    bool peft;
    int depth;              /* -1 for all */
    int64_t zero3;          /* 0 if unset */
    int64_t input_shape[2]; /* zeros if unset */

    ldr_warnings warnings;
} ldr_settings;

/* Whether packed weights become floats, if only to be quantised again. */
static inline bool ldr_decodes(const ldr_settings *settings) {
    return settings->dequantize || settings->quantize;
}

/* Checks the options against each other and reads the launcher's variables. NULL options give the
 * defaults. All that the settings point to is in `arena`. Warnings of the configuration are
 * emitted here, to `warnings`; settings->warnings is the options' own callback. */
ldr_status ldr_settings_resolve(const ldr_options *options, const ldr_warnings *warnings,
                                ldr_arena *arena, ldr_settings *settings, ldr_error *error);

/* The content options that are not at their defaults, as key: value. A path is only `true`: what
 * counts is in the file. NULL when memory runs out. */
json_t *ldr_settings_content(const ldr_settings *settings);

/* The options' warning callback; empty for NULL options. */
ldr_warnings ldr_options_warnings(const ldr_options *options);
/* Every stated option as key: value (a list for a repeatable key), with `config` expanded, such
 * that ldr_options_set of each gives the same options. Values are strings, and `serve` is left
 * out. NULL when memory runs out. */
json_t *ldr_options_stated(const ldr_options *options);

#endif
