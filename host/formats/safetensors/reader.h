/* The safetensors format. */
#ifndef LDR_FORMATS_SAFETENSORS_READER_H
#define LDR_FORMATS_SAFETENSORS_READER_H

#include "host/formats/checkpoint.h"
#include "host/formats/identify.h"

/* The format has no dtypes for ggml's blocks. Such a tensor is U8 [rows, bytes of a row], and the
 * metadata has its dtype under this and its name. */
#define LDR_KEY_DTYPE "loader.dtype."

bool ldr_is_safetensors(const ldr_file_head *head);

/* Adds the file's tensors to the checkpoint under `shard`, in the order of their bytes. Unless
 * `metadata` is NULL, it receives the __metadata__ object or NULL, and the caller releases it. */
ldr_status ldr_safetensors_add(ldr_checkpoint *checkpoint, const ldr_source *source, int shard,
                               json_t **metadata, ldr_error *error);

#endif
