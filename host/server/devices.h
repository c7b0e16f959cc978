/* Which of the server's devices a request means. */
#ifndef LDR_SERVER_DEVICES_H
#define LDR_SERVER_DEVICES_H

#include "host/server/policy.h"

/* A list of devices or budgets, as the options spell them. */
typedef struct device_list {
    char text[SERVER_SLOTS * 32];
} device_list;

/* Adds "0" or "cpu", and then `suffix`, after a comma if the list has items. */
void device_list_add(device_list *list, int slot, const char *suffix);

/* Rewrites "device" and "max_memory" so that exactly one is there and lists the server's devices,
 * and marks their slots. `client_gpus` lists a client's UUIDs by its own ordinals; it is NULL if
 * the options use the server's. */
ldr_status choose_devices(const server_policy *policy, const json_t *client_gpus, json_t *options,
                          bool *slots, ldr_error *error);

/* The slots, in the order of a rewritten "device". Gives their number. */
size_t listed_slots(const char *device, int slots[SERVER_SLOTS]);

#endif
