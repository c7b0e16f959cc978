/* What each file of an export says about itself, as strings under these keys. Every release must
 * read what any earlier one wrote; docs/exports.md is the specification. */
#ifndef LDR_FORMATS_EXPORT_RECORD_H
#define LDR_FORMATS_EXPORT_RECORD_H

#include "host/formats/checkpoint.h"

/* The newest that is read. An export is written as version 1 unless it needs --ep or a newer
 * layout. */
#define LDR_EXPORT_VERSION 2
#define LDR_CRC_DIGITS 8

#define LDR_KEY_VERSION "loader.version"
#define LDR_KEY_FINGERPRINT "loader.fingerprint"
#define LDR_KEY_LAYOUT "loader.layout"
#define LDR_KEY_TP "loader.tp"
#define LDR_KEY_PP "loader.pp"
#define LDR_KEY_EP "loader.ep"
#define LDR_KEY_RANK "loader.rank"
#define LDR_KEY_SHARD "loader.shard"
#define LDR_KEY_SHARDS "loader.shards"
#define LDR_KEY_PLUGIN "loader.plugin"
#define LDR_KEY_CONFIG "loader.config"
#define LDR_KEY_PROBES "loader.probes"
#define LDR_KEY_RULES "loader.rules"
#define LDR_KEY_FILES "loader.files"
#define LDR_KEY_SHAPES "loader.shapes"
#define LDR_KEY_CHECKSUM "loader.xxh3." /* and the tensor's name */
/* These three may be absent. */
#define LDR_KEY_BLOCKS "loader.crc32"
#define LDR_KEY_SET "loader.set"
#define LDR_KEY_HEADER "loader.header"

/* While an export replaces another, this folder inside theirs holds all of the new one. For
 * Paddle's files, a dash and their prefix follow. */
#define LDR_PENDING_FOLDER ".loader-pending"
/* While separate ranks replace an export, this one holds all of the earlier export. Likewise. */
#define LDR_KEPT_FOLDER ".loader-earlier"

/* LDR_KEY_SHAPES is the sum of this over a file's tensors, so their order does not matter. */
uint64_t ldr_shape_digest(const char *name, const int64_t *shape, int ndim);
/* LDR_KEY_HEADER is the sum of the first, and of the second over a file's tensors. The first
 * covers every key that starts with "loader.", known or not, but LDR_KEY_HEADER itself. */
uint64_t ldr_keys_digest(const json_t *metadata);
uint64_t ldr_dtype_digest(const char *name, ldr_dtype dtype);
/* LDR_KEY_SET is the sum of this over the tensors of all files, but for replicas. */
uint64_t ldr_content_digest(const char *name, int rank, uint64_t checksum);
uint64_t ldr_set_digest(const ldr_checkpoint *checkpoint);

/* What places one file in its set. */
typedef struct ldr_record {
    struct ldr_record *next;
    const char *file;
    bool intact; /* the file has a record, and the tensors that it describes; else all is zero */
    char fingerprint[33];
    ldr_layout layout;
    int tp, pp, ep;
    int rank;          /* -1 in a whole model */
    int shard, shards; /* from 1; both 0 in a rank */
    bool knows_set;    /* one process wrote all of the set, whose LDR_KEY_SET follows */
    uint64_t set_digest;
} ldr_record;

/* Reads the record of the file that added the checkpoint's tensors from `first` on. `metadata` may
 * be NULL. It sets those tensors' checksums, adds their digests, and prepends the record to
 * exported.records. The first intact record also gives the rest of `exported`, and the
 * configuration. */
ldr_status ldr_record_read(ldr_checkpoint *checkpoint, const char *file, const json_t *metadata,
                           size_t first, const ldr_warnings *warnings, ldr_error *error);
/* Fails unless all intact records are of one export. */
ldr_status ldr_records_agree(const ldr_checkpoint *checkpoint, ldr_error *error);
/* For a set that is complete: fails if a file knows of other tensors in the rest of it. */
ldr_status ldr_records_match_set(const ldr_checkpoint *checkpoint, ldr_error *error);
/* Fails if a file's header does not match its checksum. */
ldr_status ldr_records_check_headers(const ldr_checkpoint *checkpoint, ldr_error *error);
/* Makes it a checkpoint like any other, but for its checksums. */
void ldr_records_forget(ldr_checkpoint *checkpoint);

#endif
