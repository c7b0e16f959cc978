/* Where an export of weights in memory takes its tokenizer from. Weights outlive their files, so
 * their path may by now lead to another model, with another tokenizer. */
#ifndef LDR_API_TOKENIZER_SOURCE_H
#define LDR_API_TOKENIZER_SOURCE_H

#include "host/export/export.h"

/* Zero it. */
typedef struct ldr_tokenizer_source {
    ldr_files files;
    ldr_outputs outputs; /* the job's, with metadata that names the files that were checked */
} ldr_tokenizer_source;

/* Opens the model at `path` and its adapter again, and points the job at them if they still have
 * the weights that were loaded. If not, a GGUF export fails, and another goes without a tokenizer.
 * Close `self` after the job, and after a failure too. */
ldr_status ldr_tokenizer_source_pin(ldr_tokenizer_source *self, const char *path,
                                    ldr_export_job *job, ldr_error *error);
void ldr_tokenizer_source_close(ldr_tokenizer_source *self);

#endif
