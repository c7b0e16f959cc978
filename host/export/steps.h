/* The steps of an export that are the same for every format. */
#ifndef LDR_EXPORT_STEPS_H
#define LDR_EXPORT_STEPS_H

#include "host/export/export.h"
#include "host/formats/writer.h"

/* Writes every slot, and sets its checksum. */
ldr_status ldr_stream_slots(ldr_writer *writer, const ldr_export_job *job, ldr_error *error);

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
