/* Checks stored checksums, and looks for NaN and infinity. */
#ifndef LDR_CHECK_VERIFY_H
#define LDR_CHECK_VERIFY_H

#include "host/base/progress.h"
#include "host/formats/checkpoint.h"

/* On success *report is a new object of ok, tensors, bytes, bytes_checked, checksums and findings.
 */
ldr_status ldr_verify_checkpoint(const ldr_checkpoint *checkpoint, const ldr_settings *settings,
                                 const ldr_warnings *warnings, ldr_progress *progress,
                                 json_t **report, ldr_error *error);

#endif
