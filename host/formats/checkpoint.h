/* What a folder or a file holds: an index of stored tensors, and the model's configuration. */
#ifndef LDR_FORMATS_CHECKPOINT_H
#define LDR_FORMATS_CHECKPOINT_H

#include "host/base/dtype.h"
#include "host/base/map.h"
#include "host/options/settings.h"
#include "host/storage/source.h"

#include <jansson.h>

/* A rectangle of a tensor's matrix (see ldr_matrix_extent). Its element (i, j) is at byte
 * offset + (i * strides.row + j * strides.column) * element size of the source. */
typedef struct ldr_piece {
    const ldr_source *source;
    uint64_t offset;
    int64_t row, column, rows, columns;
    ldr_strides strides;
} ldr_piece;

/* Readers guarantee that ldr_shape_bytes accepts the shape, that the pieces lie inside their
 * sources and tile the matrix, and that the name is UTF-8 and unique within its shard. */
typedef struct ldr_stored {
    const char *name; /* as the raw layout gives it */
    const char *file; /* for messages */
    ldr_dtype dtype;
    int ndim;
    const int64_t *shape;
    const ldr_piece *pieces;
    size_t piece_count;
    int shard; /* see ldr_sharding */
    bool frozen;
    bool has_checksum;
    uint64_t checksum; /* XXH3-64 of its bytes, in an export */
    /* Only in an unpacked view (quant/unpack.h): the matrix that decodes to this tensor. */
    const struct ldr_packed *packed;
} ldr_stored;

typedef enum ldr_sharding {
    LDR_WHOLE,       /* every tensor is whole, in shard 0, however many files there are */
    LDR_EVEN_SLICES, /* each shard has every name: a slice along an unstated axis, or a repeat */
    LDR_RANKS        /* shard r is rank r of an export, for r below tp * pp */
} ldr_sharding;

/* What an export says about itself. */
typedef struct ldr_export_header {
    ldr_layout layout; /* UNSET if the checkpoint is no export of ours */
    int tp, pp, ep;
    const char *plugin;     /* NULL for raw */
    json_t *probes, *rules; /* see ldr_outputs; owned; each may be NULL */
    /* The tensors of ranks that repeat another, which only a verification reads. */
    const ldr_stored *replicas;
    size_t replica_count;
    const char *damaged_header; /* the first file whose header fails its checksum, or NULL */
    struct ldr_record *records; /* the readers' own: one per file, the latest first */
} ldr_export_header;

typedef struct ldr_checkpoint {
    ldr_arena arena;
    ldr_files *files;   /* borrowed */
    const char *path;   /* the folder or file, once a hub name is resolved */
    const char *folder; /* where the configuration and the tokenizer are */
    const char *format; /* "safetensors", "pytorch", "zero", ...; NULL with no weights */
    json_t *config;     /* config.json, params.json or an export's own; NULL if there is none */
    json_t *metadata;   /* the keys of a GGUF file, which a family turns into that; else NULL */
    const char *config_path;
    /* Why the file at config_path could not be read; else NULL. Only a raw load can go on. */
    const char *config_error;
    json_t *generation_config; /* read only from a URL; may be NULL */
    /* Why weights that the folder promises cannot be had; else NULL. Only a plan can go on. */
    const ldr_error *weights_error;
    bool beside_adapter; /* the folder that was named holds an adapter too */

    LDR_LIST(ldr_stored) tensors; /* shard by shard, in file order */
    /* Where a trainer nested the weights, as "state_dict."; else "". Other names lie beside. */
    const char *weights_prefix;
    ldr_sharding sharding;
    int shard_count; /* at least 1 */
    int zero3_ranks; /* the ranks that a ZeRO stage 3 checkpoint was partitioned over; else 0 */
    ldr_export_header exported;
    LDR_LIST(ldr_digest) digests; /* once it is open, their sources have them too */

    /* The readers' own: where each name is, and what has been spent against limits.h. */
    ldr_map positions;
    uint64_t name_bytes, piece_count, inflated_bytes;
} ldr_checkpoint;

/* Finds the model at `path` (a folder, a file, or a name in the Hugging Face cache) and reads its
 * headers. A folder with a configuration and no weights opens with a NULL format. Close the
 * checkpoint after a failure too. */
ldr_status ldr_checkpoint_open(ldr_files *files, const char *path, const ldr_warnings *warnings,
                               ldr_checkpoint *checkpoint, ldr_error *error);
void ldr_checkpoint_close(ldr_checkpoint *checkpoint);
/* Fails, with the cause, if it has only a configuration. */
ldr_status ldr_checkpoint_need_weights(const ldr_checkpoint *checkpoint, ldr_error *error);

/* The tensor of that stored name in that shard, or NULL. */
const ldr_stored *ldr_checkpoint_find(const ldr_checkpoint *checkpoint, const char *name,
                                      int shard);

#endif
