/* Exports as Paddle's files. */
#ifndef LDR_FORMATS_PADDLE_WRITER_H
#define LDR_FORMATS_PADDLE_WRITER_H

#include "host/formats/writer.h"

extern const ldr_format_writer ldr_paddle_writer;

/* Gives each slot the name that Paddle would, such as "linear_3.w_0". */
ldr_status ldr_paddle_name_slots(ldr_writer *writer, ldr_error *error);

#endif
