/* Loads of the folder "model" onto GPUs. The right bits are those of the same load into host
 * memory. `what` holds the settings that decide the tensors, and `where` those that place them, as
 * in "dtype=fp16 tp=2". */
#ifndef TESTS_GPU_LOADS_H
#define TESTS_GPU_LOADS_H

#include "host/base/checked.h"
#include "host/device/device.h"
#include "tests/support/gpus.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

/* 14.5 MiB, of which a layer is 1.1 MiB. */
#define MODEL ((test_model){12, 256, 8, 4, 32, 512, 1001, LDR_BF16, false, true, 2, 1})

enum { ON_HOST = 1 << 0, ON_GPU_0 = 1 << 1, ON_GPU_1 = 1 << 2, ON_GPU_2 = 1 << 3 };

void write_checkpoint(void);
ldr_options *options_from(const char *pairs);
/* Fails unless the bytes really lie on that device. */
void assert_holds(int device, const void *data, const ldr_tensor *expected);
/* Gives the devices that hold any of the weights. */
int check_weights(const ldr_weights *weights, const char *what);
ldr_weights *load_as_planned(const char *what, const char *where);
/* Loads, checks and frees. */
int devices_of_load(const char *what, const char *where);
uint64_t free_on(int device);

#endif
