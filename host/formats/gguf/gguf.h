/* GGUF, llama.cpp's format: its row in the table of formats. */
#ifndef LDR_FORMATS_GGUF_GGUF_H
#define LDR_FORMATS_GGUF_GGUF_H

#include "host/formats/checkpoint.h"
#include "host/formats/identify.h"
#include "host/formats/writer.h"

#define LDR_GGUF_ARCHITECTURE "general.architecture"

/* Vectors that belong to the configuration. Metadata has their values, under these names. */
#define LDR_GGUF_ROPE_DIVISORS "rope_freqs.weight"
#define LDR_GGUF_ROPE_LONG "rope_factors_long.weight"
#define LDR_GGUF_ROPE_SHORT "rope_factors_short.weight"

bool ldr_is_gguf(const ldr_file_head *head);
/* Whether a folder's file of that name stands for a model: of a split one, only the first part. */
bool ldr_gguf_names_a_model(const char *name);
/* Adds the file, with the other parts if it is one of several, and sets checkpoint->metadata. */
ldr_status ldr_gguf_add(ldr_checkpoint *checkpoint, const ldr_source *source, int shard,
                        const ldr_warnings *warnings, ldr_error *error);

/* It writes ldr_outputs.metadata, an object with:
 *
 *     keys       the model's keys, and as lists the vectors above
 *     vocab      the rows of the embedding
 *     source     the GGUF file whose tokenizer is kept, if the model came from one
 *     adapter    the adapter's folder, whose tokenizer comes first if it has one */
extern const ldr_format_writer ldr_gguf_writer;

#endif
