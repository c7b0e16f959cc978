/* What each file of an export says about itself, as strings under these keys. Every release must
 * read what any earlier one wrote; docs/exports.md is the specification. */
#ifndef LDR_FORMATS_EXPORT_RECORD_H
#define LDR_FORMATS_EXPORT_RECORD_H

#include "host/formats/checkpoint.h"

#define LDR_EXPORT_VERSION 1

#define LDR_KEY_VERSION "loader.version"
#define LDR_KEY_FINGERPRINT "loader.fingerprint"
#define LDR_KEY_LAYOUT "loader.layout"
#define LDR_KEY_TP "loader.tp"
#define LDR_KEY_PP "loader.pp"
#define LDR_KEY_RANK "loader.rank"
#define LDR_KEY_SHARD "loader.shard"
#define LDR_KEY_SHARDS "loader.shards"
#define LDR_KEY_PLUGIN "loader.plugin"
#define LDR_KEY_CONFIG "loader.config"
#define LDR_KEY_PROBES "loader.probes"
#define LDR_KEY_FILES "loader.files"
#define LDR_KEY_SHAPES "loader.shapes"
#define LDR_KEY_CHECKSUM "loader.xxh3." /* and the tensor's name */

/* While an export replaces another, this folder inside theirs holds all of the new one. For
 * Paddle's files, a dash and their prefix follow. */
#define LDR_PENDING_FOLDER ".loader-pending"

#define LDR_PADDLE_DEFAULT_PREFIX "saved_parameters"
#define LDR_PADDLE_MAP_SUFFIX ".loader.json"

/* LDR_KEY_SHAPES is the sum of this over a file's tensors, so their order does not matter. */
uint64_t ldr_shape_digest(const char *name, const int64_t *shape, int ndim);

#endif
