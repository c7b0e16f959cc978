/* Short ways through loader.h. `settings` is "key=value key=value", and may be empty. Errors go to
 * test_error. */
#ifndef TESTS_SUPPORT_LOADING_H
#define TESTS_SUPPORT_LOADING_H

#include <loader/loader.h>

ldr_status try_open(const char *path, const char *settings, ldr_model **model);
ldr_status try_plan(const char *path, const char *settings, ldr_plan **plan);
/* Into host memory. */
ldr_status try_load(const char *path, const char *settings, ldr_weights **weights);

/* These assert success. */
ldr_weights *load_on_host(const char *path, const char *settings);
void export_to(const char *path, const char *settings, const char *out);
const ldr_tensor *tensor_of(const ldr_weights *weights, const char *name);
/* The same names, dtypes, shapes and bits. It frees both. */
void assert_same_weights(ldr_weights *expected, ldr_weights *found);

#endif
