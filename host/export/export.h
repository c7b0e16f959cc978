/* Writes what outputs hold, in bounded bands. */
#ifndef LDR_EXPORT_EXPORT_H
#define LDR_EXPORT_EXPORT_H

#include "host/base/progress.h"
#include "host/formats/outputs.h"
#include "host/formats/peft/adapter.h"
#include "host/load/bands.h"

/* Fills the bands, and adds their bytes to the progress. */
typedef ldr_status (*ldr_fill_fn)(void *context, const ldr_band *bands, size_t count,
                                  ldr_progress *progress, ldr_error *error);

typedef struct ldr_fingerprint {
    char text[33];
} ldr_fingerprint;

/* Equal for every rank of one export, on any machine. `adapter` may be NULL. */
ldr_status ldr_fingerprint_of(const ldr_checkpoint *checkpoint, const ldr_adapter *adapter,
                              const ldr_outputs *outputs, const ldr_settings *settings,
                              ldr_fingerprint *fingerprint, ldr_error *error);

typedef struct ldr_export_job {
    const ldr_outputs *outputs;
    const ldr_settings *settings; /* format, force, max_shard_size and dp */
    const char *out;
    ldr_fingerprint fingerprint;
    const char *source_folder;        /* with the tokenizer and the model's code */
    const ldr_files *files;           /* those that it was opened with; may be NULL */
    const ldr_file_identity *sources; /* files that must not be replaced or removed */
    size_t source_count;
    ldr_fill_fn fill;
    /* After the last fill, and before anything is published: fails if the bands were wrong. May
     * be NULL. */
    ldr_status (*confirm)(void *context, ldr_progress *progress, ldr_error *error);
    void *fill_context;
    ldr_progress *progress; /* the writer sets its total */
} ldr_export_job;

/* On success *written is a new JSON list of the files' paths. */
ldr_status ldr_export_write(const ldr_export_job *job, json_t **written, ldr_error *error);

#endif
