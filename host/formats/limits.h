/* What the readers refuse, well above real files. docs/checkpoints.md lists the same figures. */
#ifndef LDR_FORMATS_LIMITS_H
#define LDR_FORMATS_LIMITS_H

enum {
    LDR_MAX_TENSORS = 1000000,
    LDR_MAX_AXES = 64,
    LDR_MAX_STORED_NAME_BYTES = 4096,
    LDR_MAX_ALL_NAME_BYTES = 128 << 20,
    LDR_MAX_PIECES = 4000000,
    LDR_MAX_SHARDS = 100000,
    LDR_MAX_HEADER_BYTES = 100000000, /* of safetensors, GGUF, a JSON file or a zip's directory */
    LDR_MAX_JSON_VALUES = 1100000,    /* held at once: an index of LDR_MAX_TENSORS fits */
    LDR_MAX_GGUF_KEYS = 16384,
    LDR_MAX_GGUF_NESTING = 8,
    LDR_MAX_INFLATED_BYTES = 64 << 20,
    LDR_MAX_PICKLE_MEMORY = 256 << 20,
    LDR_MAX_PICKLE_STEPS = 32000000,
    LDR_MAX_PICKLE_STACK = 2100000, /* a dictionary of LDR_MAX_TENSORS fits */
    LDR_MAX_PICKLE_NESTING = 100,
    /* Views may repeat bytes: this many times the file, beyond a first GiB. */
    LDR_MAX_VIEW_EXPANSION = 256
};

#endif
