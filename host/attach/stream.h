/* The attach protocol's framing. A client posts its request to LDR_WIRE_ROUTE and the connection is
 * upgraded. The server then sends lines of JSON, each an object with one key:
 *
 *     {"progress": [done, total]}    ten times a second
 *     {"warning": text}
 *     {"error": {"status": an ldr_status, "message": text}}    last, or
 *     {"server": {...}} and {"weights": {...}}                 last, with the descriptors
 *
 * In protocol 1, "weights" lists the tensors in its "manifest" and "places". In protocol 2 it has
 * "table" instead: the size of a block that lists them (table.h), whose descriptor comes last.
 *
 * Old clients must attach to new servers. So a reader skips keys and trailing list items that it
 * does not know, and a change that it may not skip needs a new protocol. */
#ifndef LDR_ATTACH_STREAM_H
#define LDR_ATTACH_STREAM_H

#include "host/base/error.h"
#include "host/base/list.h"

#include <jansson.h>
#include <sys/un.h>

#define LDR_WIRE_ROUTE "/v1/attach"
#define LDR_WIRE_PROTOCOL "loader-attach/" /* and its number */
#define LDR_WIRE_OFFER LDR_WIRE_PROTOCOL "2, " LDR_WIRE_PROTOCOL "1"
enum { LDR_WIRE_NEWEST = 2 };

ldr_status ldr_wire_address(const char *path, struct sockaddr_un *address, ldr_error *error);

/* Sends all of `bytes`, of which there must be at least as many as descriptors. It waits up to the
 * socket's SO_SNDTIMEO, also if the socket is non-blocking, and never raises SIGPIPE. */
ldr_status ldr_wire_write(int connection, const char *bytes, size_t size, const int *descriptors,
                          size_t descriptor_count, ldr_error *error);
/* Sends a message as one line, and drops the reference to it. NULL is out of memory. */
ldr_status ldr_wire_send(int connection, json_t *message, const int *descriptors,
                         size_t descriptor_count, ldr_error *error);

/* Zero it, and set the connection, which it borrows. */
typedef struct ldr_wire_reader {
    int connection;
    LDR_LIST(char) bytes;
    size_t taken, searched; /* bytes that were given out, and that hold no further line's end */
    LDR_LIST(int) descriptors;
} ldr_wire_reader;

/* The next whole line that has arrived, without its end, or NULL. It lasts until the next call. */
const char *ldr_wire_next_line(ldr_wire_reader *reader);
/* Takes in what has arrived, without waiting. The stream's end is an error. */
ldr_status ldr_wire_receive(ldr_wire_reader *reader, ldr_error *error);
/* Closes the descriptors that arrived. */
void ldr_wire_reader_free(ldr_wire_reader *reader);

#endif
