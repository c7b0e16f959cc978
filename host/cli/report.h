/* The library's reports, as JSON or for people. */
#ifndef LOADER_CLI_REPORT_H
#define LOADER_CLI_REPORT_H

#include "terminal.h"

#include <jansson.h>

/* Prints a report for people, and gives the exit status. */
typedef int (*cli_printer)(const cli_run *run, json_t *report);

/* Prints the report as JSON under --json, and otherwise through `print`. */
int cli_report(const cli_run *run, const ldr_info *info, cli_printer print);
/* The report as a tree that the caller owns. NULL when memory runs out. */
json_t *cli_tree(const ldr_info *info);

/* An object's member; 0 or "" if it is absent or null. */
int64_t cli_int_at(const json_t *object, const char *key);
double cli_real_at(const json_t *object, const char *key);
const char *cli_text_at(const json_t *object, const char *key);

/* Adds the rows that describe the model and its tensors to a table of two columns. */
void cli_describe_model(const json_t *report, cli_table *table);
/* "bf16, fp32", or with the numbers of tensors. */
cli_text cli_dtypes(const json_t *report, bool counted);
/* For an entry of a plan's "devices": "cuda:0", and "layers 0-23, embedding and head". */
cli_text cli_device_name(const json_t *device);
cli_text cli_device_contents(const json_t *report, const json_t *device);

/* The printers of a load's and an export's report. */
int cli_print_load(const cli_run *run, json_t *report);
int cli_print_export(const cli_run *run, json_t *report);

#endif
