/* Where a zip archive's members lie, so that they can be read in place. */
#ifndef LDR_FORMATS_TORCH_ZIP_H
#define LDR_FORMATS_TORCH_ZIP_H

#include "host/formats/checkpoint.h"

/* The end of a message about such files. */
#define LDR_TORCH_DCP                                                     \
    "a torch.distributed checkpoint. Convert its folder with `python -m " \
    "torch.distributed.checkpoint.format_utils dcp_to_torch`"

typedef struct ldr_zip_member {
    const char *name;
    const ldr_source *source; /* the archive; or memory, once a compressed member is inflated */
    uint64_t offset, length;
    uint64_t compressed_length;
    uint32_t crc;
    int method; /* 0 if the bytes at `offset` are the member's own */
} ldr_zip_member;

typedef struct ldr_zip {
    const ldr_source *source;
    ldr_zip_member *members; /* in the directory's order */
    size_t count;
    ldr_map by_name;
    ldr_arena arena;
} ldr_zip;

/* Reads the directory, and lists the members' CRCs in the checkpoint. Close it after a failure. */
ldr_status ldr_zip_open(ldr_checkpoint *checkpoint, const ldr_source *source, ldr_zip *zip,
                        ldr_error *error);
void ldr_zip_close(ldr_zip *zip);

/* NULL if it is absent. */
ldr_zip_member *ldr_zip_find(const ldr_zip *zip, const char *name);
/* Makes a member's source, offset and length those of its own bytes. */
ldr_status ldr_zip_unpack(ldr_checkpoint *checkpoint, ldr_zip_member *member, ldr_error *error);
/* Reads an unpacked member and compares its CRC, if it has one. */
ldr_status ldr_zip_check(const ldr_zip_member *member, ldr_error *error);

#endif
