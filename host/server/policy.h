/* What the server may read and use, and so what a client may ask for. */
#ifndef LDR_SERVER_POLICY_H
#define LDR_SERVER_POLICY_H

#include "host/base/error.h"

#include <jansson.h>
#include <pthread.h>
#include <stdatomic.h>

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
    /* Only GPUs that are found late change a policy. A UUID is there before its slot is allowed. */
    atomic_bool allowed[SERVER_SLOTS];
    char uuids[SERVER_SLOTS][48];
    pthread_mutex_t finding;
} server_policy;

/* Free the policy after a failure too. */
ldr_status policy_read(const ldr_options *options, server_policy *policy, ldr_error *error);
/* A server may start before the driver. One that names no devices and has found no GPU looks again,
 * and adds to the list of `warnings` if a driver is there but fails. May block. */
ldr_status policy_find_gpus(server_policy *policy, json_t *warnings, ldr_error *error);
void policy_free(server_policy *policy);

/* Adds a text to a list that lacks it. Has the form of an ldr_warning_fn. */
void add_warning(void *warnings, const char *message);
/* Frees the report, and gives it as a tree. */
ldr_status take_report(ldr_info *report, json_t **tree, ldr_error *error);
/* Sets each member of an object as an option; a list sets it several times. */
ldr_status set_options(ldr_options *options, json_t *stated, ldr_error *error);
/* The options that are not at their defaults, each in its one spelling. */
ldr_status stated_options(const ldr_options *options, json_t **stated, ldr_error *error);

#endif
