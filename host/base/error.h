/* Filling a caller's error, and collecting warnings. */
#ifndef LDR_BASE_ERROR_H
#define LDR_BASE_ERROR_H

#include <loader/loader.h>

#define LDR_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

/* Returns from the caller unless `call` succeeds. Not for functions with something to clean up. */
#define LDR_TRY(call)                     \
    do {                                  \
        ldr_status tried_status = (call); \
        if (tried_status != LDR_OK)       \
            return tried_status;          \
    } while (0)

#define LDR_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Every function here accepts a NULL error. A message comes out as one line of valid UTF-8 without
 * control characters, whatever names a file holds. So a format holds no newline either. */
void ldr_error_set(ldr_error *error, ldr_status status, const char *format, ...) LDR_PRINTF(3);
void ldr_error_append(ldr_error *error, const char *format, ...) LDR_PRINTF(2);
void ldr_error_prepend(ldr_error *error, const char *format, ...) LDR_PRINTF(2);

/* Fills the error and yields its status: `return ldr_fail(error, LDR_ERROR_MODEL, "...")`. A macro,
 * so that static analysis sees which status comes back. */
#define ldr_fail(error, status, ...) (ldr_error_set((error), (status), __VA_ARGS__), (status))
#define ldr_out_of_memory(error) ldr_fail((error), LDR_ERROR_MEMORY, "out of host memory")

/* strerror, safe in threads. The text lasts until this thread's next call. */
const char *ldr_errno_text(int number);

/* Where warnings go. */
typedef struct ldr_warnings {
    ldr_warning_fn emit;
    void *context;
} ldr_warnings;

/* `warnings` may be NULL. */
void ldr_warn(const ldr_warnings *warnings, const char *format, ...) LDR_PRINTF(2);

#endif
