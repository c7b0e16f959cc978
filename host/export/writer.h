/* What the parts of an export share. One runs in this order: a format lays out its files, the
 * folder is checked, the tensors are streamed, the format adds its headers, and all is published.
 */
#ifndef LDR_EXPORT_WRITER_H
#define LDR_EXPORT_WRITER_H

#include "host/export/export.h"
#include "host/export/staging.h"

#define LDR_WHOLE_NAME "model.safetensors"
#define LDR_INDEX_NAME "model.safetensors.index.json"
#define LDR_CONFIG_NAME "config.json"

/* Where one output goes. */
typedef struct ldr_file_entry {
    const ldr_output *output;
    const char *stored_name;
    size_t file;
    uint64_t offset;
    uint64_t checksum; /* once it is streamed */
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
    const ldr_export_job *job;
    ldr_staging staging; /* its arena serves the whole export */
    const char *prefix;  /* of Paddle's files; else NULL */
    const char *pending; /* the name of the pending folder */
    const char *kept;    /* and of the one that keeps an earlier export while ranks replace it */

    ldr_file_entry *slots;
    size_t slot_count;
    LDR_LIST(ldr_group) groups;
    /* A slot also goes to the files at these distances after its own. */
    size_t replicas, replica_stride;

    ldr_files side_file_sources;
    LDR_LIST(ldr_side_file) side_files;
    json_t *side_file_names; /* NULL if nothing goes beside the weights */
} ldr_writer;

/* Each lays out the files, given one group per rank; and later writes all but the tensors. */
ldr_status ldr_safetensors_lay_out(ldr_writer *writer, ldr_error *error);
ldr_status ldr_safetensors_finish(ldr_writer *writer, ldr_error *error);
ldr_status ldr_paddle_lay_out(ldr_writer *writer, ldr_error *error);
ldr_status ldr_paddle_finish(ldr_writer *writer, ldr_error *error);

/* Gives each slot the name that Paddle would, such as "linear_3.w_0". */
ldr_status ldr_paddle_name_slots(ldr_writer *writer, ldr_error *error);

/* The same two steps for the tokenizer, the model's code and config.json. */
ldr_status ldr_side_files_lay_out(ldr_writer *writer, ldr_error *error);
ldr_status ldr_side_files_finish(ldr_writer *writer, ldr_error *error);
/* Whether an export could have put a file of that name beside its weights. */
bool ldr_is_side_file(const char *name);

/* Writes every slot, and sets its checksum. */
ldr_status ldr_stream_slots(ldr_writer *writer, ldr_error *error);

/* A group's record, as an object of strings. Its size does not depend on the checksums. NULL when
 * memory runs out. */
json_t *ldr_group_record(const ldr_writer *writer, const ldr_group *group);
/* Takes over `value`, which may be NULL, and writes it to a file as indented JSON. */
ldr_status ldr_write_json_file(ldr_writer *writer, size_t file, json_t *value, ldr_error *error);

typedef LDR_LIST(const char *) ldr_name_list;

typedef enum ldr_reach { LDR_OWN_RANKS, LDR_EVERY_RANK } ldr_reach;

/* Lists what is in the folder and must go, in the order to remove it. Fails if anything must go
 * without `force`, or if it belongs to the source. The caller frees the list. */
ldr_status ldr_find_earlier(ldr_writer *writer, ldr_reach reach, ldr_name_list *earlier,
                            ldr_error *error);
/* For a process that writes one rank: before it changes `folder`, and after. */
ldr_status ldr_keep_earlier(ldr_writer *writer, int folder, ldr_error *error);
void ldr_release_earlier(ldr_writer *writer, int folder);
/* Puts the flushed files in the place of the earlier ones. */
ldr_status ldr_publish(ldr_writer *writer, ldr_error *error);

#endif
