/* The parameter table. */
#ifndef LDR_PLACEMENT_SUMMARY_H
#define LDR_PLACEMENT_SUMMARY_H

#include "host/plan/bound_outputs.h"

ldr_status ldr_summarise(const ldr_bound_outputs *bound, const ldr_settings *settings,
                         json_t **summary, ldr_error *error);

#endif
