/* What a format's writer works with. An export runs in this order: the format lays out its files,
 * the folder is checked, the tensors are streamed, the format adds its headers, and all is
 * published. */
#ifndef LDR_FORMATS_WRITER_H
#define LDR_FORMATS_WRITER_H

#include "host/formats/outputs.h"
#include "host/storage/source.h"
#include "host/storage/staging.h"

/* Where one output goes. */
typedef struct ldr_file_entry {
    const ldr_output *output;
    const char *stored_name;
    size_t file;
    uint64_t offset;
    /* Once it is streamed; zeros before. */
    uint64_t checksum;
    uint32_t *block_crcs;
} ldr_file_entry;

/* The tensors of one rank or shard. */
typedef struct ldr_group {
    ldr_file_entry *slots;
    size_t count;
    int rank;          /* -1 in a whole model */
    int shard, shards; /* from 1; both 0 in a rank */
    size_t file;
} ldr_group;

/* A file that is copied beside the weights. */
typedef struct ldr_side_file {
    const ldr_source *source;
    size_t file;
} ldr_side_file;

typedef struct ldr_writer {
    const struct ldr_format_writer *format;
    const ldr_outputs *outputs;
    const ldr_settings *settings;
    const char *out, *fingerprint;
    const char *source_folder;        /* with the tokenizer and the model's code; may be NULL */
    const ldr_file_identity *sources; /* files that must not be replaced or removed */
    size_t source_count;

    /* A format whose --out is not a folder changes these as it lays out its files. */
    ldr_staging staging; /* its arena serves the whole export */
    const char *prefix;  /* what names the export within staging.folder; NULL if that does */
    const char *pending; /* the name of the pending folder */
    const char *kept;    /* and of the one that keeps an earlier export while ranks replace it */

    ldr_file_entry *slots;
    size_t slot_count;
    LDR_LIST(ldr_group) groups;
    uint64_t set_digest; /* for LDR_KEY_SET, once all slots are streamed */
    /* A slot also goes to the files at these distances after its own. */
    size_t replicas, replica_stride;

    ldr_characters header; /* of a format that makes it as it lays out its files */
    ldr_files side_file_sources;
    LDR_LIST(ldr_side_file) side_files;
    json_t *side_file_names; /* NULL if nothing goes beside the weights */
} ldr_writer;

/* ---- What the output folder already holds ---- */

typedef enum ldr_found_kind {
    LDR_FOUND_FOREIGN,    /* no export of this format and prefix wrote it */
    LDR_FOUND_EARLIER,    /* it belongs to an earlier export */
    LDR_FOUND_RANK,       /* a rank's file, which that rank's process will replace */
    LDR_FOUND_EXTRA_RANK, /* the file of a rank that the new export does not have */
} ldr_found_kind;

typedef struct ldr_found_file {
    const char *name;
    ldr_found_kind kind;
    int removal_step; /* first goes what makes other programs take the folder for a model */
} ldr_found_file;

typedef struct ldr_survey {
    int folder; /* a descriptor */
    LDR_LIST(ldr_found_file) files;
} ldr_survey;

/* ---- A format's part in an export ---- */

typedef struct ldr_format_writer {
    ldr_export_format option; /* the value of --format that chooses it */
    bool omits_tied_copies;   /* a last stage does not write its own copy of a tied head */
    /* Given one group per rank: declares the files, and gives each slot its file and offset. */
    ldr_status (*lay_out)(ldr_writer *writer, ldr_error *error);
    /* Sets the kind and the removal step of each file, which start as zeros. */
    ldr_status (*classify)(ldr_writer *writer, ldr_survey *survey, ldr_error *error);
    /* Writes all but the tensors. */
    ldr_status (*finish)(ldr_writer *writer, ldr_error *error);
} ldr_format_writer;

/* Adds a group's record to `record`, as strings, and gives it back. Their size does not depend on
 * the checksums. When memory runs out, or `record` is NULL, it releases that and gives NULL. */
json_t *ldr_group_record(const ldr_writer *writer, const ldr_group *group, json_t *record);
/* Takes over `value`, which may be NULL, and writes it to a file as indented JSON. */
ldr_status ldr_write_json_file(ldr_writer *writer, size_t file, json_t *value, ldr_error *error);

#endif
