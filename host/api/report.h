/* The report of one public call while it is being put together. */
#ifndef LDR_API_REPORT_H
#define LDR_API_REPORT_H

#include "host/api/model.h"

typedef struct ldr_report {
    json_t *root;
    bool out_of_memory;
    ldr_warnings warnings; /* go to the report and on to the caller; the report may not move */
    ldr_warnings caller;
    double started;
} ldr_report;

double ldr_seconds_now(void);

/* Starts from a copy of `base`, which may be NULL. Always end it with ldr_report_finish. */
void ldr_report_start(ldr_report *report, const ldr_info *base, ldr_warnings caller);
/* Takes over `value`. Running out of memory shows at the end. */
void ldr_report_set(ldr_report *report, const char *key, json_t *value);
void ldr_report_add_model(ldr_report *report, const ldr_model *model);

typedef struct ldr_phase_times {
    double open, plan, allocate;
} ldr_phase_times;

/* Adds "bytes_read", "seconds", "overflowed" and "profile". */
void ldr_report_add_run(ldr_report *report, const ldr_fill *fill, ldr_phase_times times);
/* If `status` is LDR_OK, gives the report to `info`, which may be NULL. Returns the outcome. */
ldr_status ldr_report_finish(ldr_report *report, ldr_status status, ldr_info **info,
                             ldr_error *error);

#endif
