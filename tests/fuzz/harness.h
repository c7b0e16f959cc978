/* What the libFuzzer targets share. */
#ifndef TESTS_FUZZ_HARNESS_H
#define TESTS_FUZZ_HARNESS_H

#include "host/formats/checkpoint.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Ends the run as a finding unless the condition holds. */
#define REQUIRE(condition) ((condition) ? (void)0 : report_finding(#condition, __FILE__, __LINE__))
_Noreturn void report_finding(const char *condition, const char *file, int line);

/* A copy with a NUL added, which the caller frees. If it starts with "AUTOSIZE", those bytes become
 * the length of the JSON after them, so that a mutation can grow a safetensors header. */
char *file_from_input(const uint8_t *data, size_t size);

/* Makes a private folder hold just the input's files, each of which follows a line "==> NAME <==",
 * and gives its path. */
const char *folder_from_input(const uint8_t *data, size_t size);

/* Checks what readers guarantee of a checkpoint that opened, or of the error if it did not. */
void check_outcome(ldr_status status, const ldr_checkpoint *checkpoint, const ldr_error *error);

#endif
