/* `loader serve`: keeps models resident, and hands them to other processes without a copy. */
#ifndef LDR_SERVER_SERVER_H
#define LDR_SERVER_SERVER_H

#include <jansson.h>
#include <loader/loader.h>

/* Serves until SIGTERM or SIGINT, and logs to stderr. `stated` holds the server's own settings. Of
 * `options`, it uses the roots, the plugin folders, the devices and their budgets, and how to
 * read. */
ldr_status server_run(const ldr_options *options, json_t *stated, ldr_error *error);

/* These ask the server that runs at `socket`. Drop *answer after a failure too. */
ldr_status server_list(const char *socket, json_t **answer, ldr_error *error);
ldr_status server_unload(const char *socket, const char *name, json_t **answer, ldr_error *error);

#endif
