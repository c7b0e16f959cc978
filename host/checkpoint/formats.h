/* The table of formats, for reading and writing. A format is a folder of host/formats and a row. */
#ifndef LDR_CHECKPOINT_FORMATS_H
#define LDR_CHECKPOINT_FORMATS_H

#include "host/formats/checkpoint.h"
#include "host/formats/identify.h"
#include "host/formats/writer.h"

/* A row leaves out what its format has no use for. */
typedef struct ldr_format {
    const char *name; /* as in ldr_checkpoint.format */

    /* One file: whether its first bytes show this format, and adding its tensors under `shard`. */
    bool (*recognises)(const ldr_file_head *head);
    ldr_status (*add_file)(ldr_checkpoint *checkpoint, const ldr_source *source, int shard,
                           const ldr_warnings *warnings, ldr_error *error);
    /* A folder's only file with one of these endings is its model. */
    const char *endings[4];

    /* A set of files that the format names in its own way. Each sets checkpoint->format if it
     * finds one. The first is asked about MODEL before anything else is, since that need not be
     * a path; the second, about a folder without Hugging Face's or Meta's files. */
    ldr_status (*open_set)(ldr_checkpoint *checkpoint, const char *path,
                           const ldr_warnings *warnings, ldr_error *error);
    ldr_status (*find_set)(ldr_checkpoint *checkpoint, const ldr_folder *folder,
                           const ldr_warnings *warnings, ldr_error *error);

    bool ignores_config_file; /* a config.json beside its files does not describe them */
    const ldr_format_writer *writer;
} ldr_format;

/* The first row that fits is taken. A row without a name ends the table. */
extern const ldr_format ldr_formats[];

/* That last row, for NULL or an unknown name. */
const ldr_format *ldr_format_named(const char *name);
/* Every value of --format has one. */
const ldr_format_writer *ldr_writer_for(ldr_export_format option);

#endif
