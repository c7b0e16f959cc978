/* Exports as safetensors files, and what lies beside them. */
#ifndef LDR_FORMATS_SAFETENSORS_WRITER_H
#define LDR_FORMATS_SAFETENSORS_WRITER_H

#include "host/formats/writer.h"

#define LDR_WHOLE_NAME "model.safetensors"
#define LDR_INDEX_NAME "model.safetensors.index.json"
#define LDR_CONFIG_NAME "config.json"

extern const ldr_format_writer ldr_safetensors_writer;

ldr_status ldr_safetensors_classify(ldr_writer *writer, ldr_survey *survey, ldr_error *error);

/* The writer's steps for the tokenizer, the model's code and config.json. */
ldr_status ldr_side_files_lay_out(ldr_writer *writer, ldr_error *error);
ldr_status ldr_side_files_finish(ldr_writer *writer, ldr_error *error);
/* Whether an export could have put a file of that name beside its weights. */
bool ldr_is_side_file(const char *name);

#endif
