/* Listening sockets, and telling a service manager about them. */
#ifndef LDR_SERVER_LISTEN_H
#define LDR_SERVER_LISTEN_H

#include "host/base/error.h"

#include <sys/stat.h>

/* Replaces a socket that no server answers at, and nothing else. `made` identifies the new file. */
ldr_status listen_unix(const char *path, unsigned mode, int *descriptor, struct stat *made,
                       ldr_error *error);
/* Removes the file, unless it has been replaced. */
void listen_remove(const char *path, const struct stat *made);

/* `address` is HOST:PORT, [HOST]:PORT, or a port of the loopback interface. Port 0 takes a free
 * one, and `port` gets the one in use. */
ldr_status listen_tcp(const char *address, int *descriptor, unsigned *port, ldr_error *error);

/* Sends a state such as "READY=1" to systemd, if that started this process. */
void notify_service_manager(const char *state);

#endif
