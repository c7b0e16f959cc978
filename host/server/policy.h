/* What the server may read and use, and so what a client may ask for. */
#ifndef LDR_SERVER_POLICY_H
#define LDR_SERVER_POLICY_H

#include "host/base/error.h"

#include <jansson.h>

enum { SERVER_MAX_GPUS = 128, SERVER_SLOTS = SERVER_MAX_GPUS + 1 };

/* Tables by device have a slot for the host, and then one for each GPU. */
#define SLOT_OF(device) ((device) + 1)
#define DEVICE_OF(slot) ((slot)-1)

typedef struct footprint {
    int64_t bytes[SERVER_SLOTS];
} footprint;

/* The slot of an entry of a report's "devices", or -1. */
int slot_of_report(const json_t *device);

typedef struct server_policy {
    json_t *confinement; /* root and plugin_dir, which every request gets */
    json_t *defaults;    /* options for requests that do not state them */
    bool restricted;     /* the devices were named */
    bool has_budgets;    /* otherwise the memory that is free decides */
    footprint budgets;
    bool allowed[SERVER_SLOTS];
    char uuids[SERVER_SLOTS][48];
} server_policy;

/* Free the policy after a failure too. */
ldr_status policy_read(const ldr_options *options, server_policy *policy, ldr_error *error);
void policy_free(server_policy *policy);

/* Frees the report, and gives it as a tree. */
ldr_status take_report(ldr_info *report, json_t **tree, ldr_error *error);
/* Sets each member of an object as an option; a list sets it several times. */
ldr_status set_options(ldr_options *options, json_t *stated, ldr_error *error);
/* The options that are not at their defaults, each in its one spelling. */
ldr_status stated_options(const ldr_options *options, json_t **stated, ldr_error *error);

#endif
