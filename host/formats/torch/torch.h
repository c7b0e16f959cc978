/* The files of torch.save, zip and legacy, read in place. */
#ifndef LDR_FORMATS_TORCH_TORCH_H
#define LDR_FORMATS_TORCH_TORCH_H

#include "host/formats/identify.h"
#include "host/formats/limits.h"
#include "host/formats/torch/pickle.h"
#include "host/formats/torch/zip.h"

#define LDR_TORCH_FORMAT "pytorch"

bool ldr_is_pickle(const ldr_file_head *head);
/* A pickle or a zip. */
bool ldr_is_torch(const ldr_file_head *head);
/* Adds every tensor in the file under `shard`, and sets the checkpoint's weights_prefix. */
ldr_status ldr_torch_add(ldr_checkpoint *checkpoint, const ldr_source *source, int shard,
                         const ldr_warnings *warnings, ldr_error *error);

/* ---- For readers that pick values out of the saved object ---- */

typedef struct ldr_torch_file {
    ldr_checkpoint *checkpoint;
    const ldr_source *source;
    ldr_pickle pickle;
    ldr_pickled *root; /* the saved object */
    ldr_zip zip;
    ldr_map storages; /* from a key to its ldr_zip_member; a legacy file has stand-ins */
} ldr_torch_file;

/* Close it after a failure too. */
ldr_status ldr_torch_open(ldr_checkpoint *checkpoint, const ldr_source *source,
                          ldr_torch_file *file, ldr_error *error);
void ldr_torch_close(ldr_torch_file *file);

/* A persistent id: ("storage", type, key, location, elements[, view]). */
typedef struct ldr_torch_storage {
    const char *key, *type;
    ldr_dtype dtype;       /* NONE if it has no counterpart */
    int64_t element_bytes; /* 0 if the type is unknown */
    uint64_t bytes;
    uint64_t view_start, view_end; /* the bytes that a tensor may use */
} ldr_torch_storage;

bool ldr_torch_storage_read(const ldr_pickled *reference, ldr_torch_storage *storage);

typedef struct ldr_torch_tensor {
    ldr_dtype dtype;
    int ndim;
    int64_t shape[LDR_MAX_AXES], strides[LDR_MAX_AXES];
    const ldr_source *source;
    uint64_t offset, end; /* bytes: its first element, and the end of its storage */
    bool frozen;
} ldr_torch_tensor;

/* True also for kinds, such as sparse tensors, that ldr_torch_tensor_read refuses. */
bool ldr_torch_is_tensor(const ldr_pickled *value);
/* Why a tensor of this kind cannot be loaded, as "a sparse tensor"; NULL if it can. */
const char *ldr_torch_unsupported(const ldr_pickled *value);
/* `name` is for messages. The view is checked against its storage only when it is added. */
ldr_status ldr_torch_tensor_read(ldr_torch_file *file, const ldr_pickled *value, const char *name,
                                 ldr_torch_tensor *tensor, ldr_error *error);
/* `identity` gives the name, the shard and perhaps `frozen`. */
ldr_status ldr_torch_tensor_add(ldr_torch_file *file, const ldr_pickled *value, ldr_stored identity,
                                ldr_error *error);

#endif
