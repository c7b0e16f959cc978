#include "host/attach/stream.h"

#include "host/base/checked.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

/* The kernel takes at most 253 descriptors with one message. */
enum { DESCRIPTORS_PER_MESSAGE = 64, RECEIVE_BYTES = 64 << 10 };
#define MAX_LINE_BYTES LDR_GIB

typedef union control_space {
    char bytes[CMSG_SPACE(DESCRIPTORS_PER_MESSAGE * sizeof(int))];
    struct cmsghdr alignment;
} control_space;

ldr_status ldr_wire_address(const char *path, struct sockaddr_un *address, ldr_error *error) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    size_t length = strlen(path);
    if (length == 0 || length >= sizeof address->sun_path)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "%s: a socket's path must have 1 to %zu bytes, and this has %zu", path,
                        sizeof address->sun_path - 1, length);
    memcpy(address->sun_path, path, length);
    return LDR_OK;
}

static ssize_t send_once(int connection, const char *bytes, size_t size, const int *descriptors,
                         size_t count) {
    control_space control = {0};
    struct iovec data = {(void *)bytes, size};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    if (count) {
        message.msg_control = control.bytes;
        message.msg_controllen = CMSG_SPACE(count * sizeof(int));
        struct cmsghdr *header = &control.alignment;
        header->cmsg_level = SOL_SOCKET;
        header->cmsg_type = SCM_RIGHTS;
        header->cmsg_len = CMSG_LEN(count * sizeof(int));
        memcpy(CMSG_DATA(header), descriptors, count * sizeof(int));
    }
    return sendmsg(connection, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* False if the other end has read nothing for as long as the socket allows. */
static bool wait_for_space(int connection) {
    struct timeval limit = {0};
    socklen_t size = sizeof limit;
    getsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &limit, &size);
    long milliseconds = LDR_MIN(limit.tv_sec, INT_MAX / 1000 - 1) * 1000 + limit.tv_usec / 1000;
    struct pollfd watched = {connection, POLLOUT, 0};
    return poll(&watched, 1, milliseconds ? (int)milliseconds : -1) != 0;
}

ldr_status ldr_wire_write(int connection, const char *bytes, size_t size, const int *descriptors,
                          size_t descriptor_count, ldr_error *error) {
    for (size_t passed = 0; size > 0;) {
        size_t batch = LDR_MIN(descriptor_count - passed, (size_t)DESCRIPTORS_PER_MESSAGE);
        ssize_t sent = send_once(connection, bytes, batch ? 1 : size,
                                 batch ? descriptors + passed : NULL, batch);
        if (sent >= 0) {
            bytes += sent;
            size -= (size_t)sent;
            passed += batch;
        } else if (errno != EAGAIN && errno != EINTR) {
            return ldr_fail(error, LDR_ERROR_IO, "cannot send: %s", ldr_errno_text(errno));
        } else if (!wait_for_space(connection)) {
            return ldr_fail(error, LDR_ERROR_IO, "cannot send: the other end stopped reading");
        }
    }
    return LDR_OK;
}

ldr_status ldr_wire_send(int connection, json_t *message, const int *descriptors,
                         size_t descriptor_count, ldr_error *error) {
    char *line = message ? json_dumps(message, JSON_COMPACT) : NULL;
    json_decref(message);
    if (!line)
        return ldr_out_of_memory(error);
    size_t length = strlen(line);
    line[length] = '\n';
    ldr_status status =
        ldr_wire_write(connection, line, length + 1, descriptors, descriptor_count, error);
    free(line);
    return status;
}

const char *ldr_wire_next_line(ldr_wire_reader *reader) {
    char *bytes = reader->bytes.items;
    size_t left = reader->bytes.count - reader->searched;
    char *end = left ? memchr(bytes + reader->searched, '\n', left) : NULL;
    if (!end) {
        reader->searched = reader->bytes.count;
        return NULL;
    }
    char *line = bytes + reader->taken;
    reader->taken = reader->searched = (size_t)(end + 1 - bytes);
    end[end > line && end[-1] == '\r' ? -1 : 0] = '\0';
    return line;
}

static void drop_taken_lines(ldr_wire_reader *reader) {
    if (reader->taken == 0)
        return;
    reader->bytes.count -= reader->taken;
    reader->searched -= reader->taken;
    memmove(reader->bytes.items, reader->bytes.items + reader->taken, reader->bytes.count);
    reader->taken = 0;
}

/* The list has room for them, so that none can be lost. */
static void keep_descriptors(ldr_wire_reader *reader, struct msghdr *message) {
    for (struct cmsghdr *header = CMSG_FIRSTHDR(message); header;
         header = CMSG_NXTHDR(message, header)) {
        if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
            continue;
        size_t size = header->cmsg_len - CMSG_LEN(0);
        memcpy(reader->descriptors.items + reader->descriptors.count, CMSG_DATA(header), size);
        reader->descriptors.count += size / sizeof(int);
    }
}

ldr_status ldr_wire_receive(ldr_wire_reader *reader, ldr_error *error) {
    drop_taken_lines(reader);
    if (reader->bytes.count > MAX_LINE_BYTES)
        return ldr_fail(error, LDR_ERROR_IO, "its answer has no end");
    if (!ldr_list_reserve(&reader->bytes.items, &reader->bytes.capacity,
                          reader->bytes.count + RECEIVE_BYTES, 1) ||
        !ldr_list_reserve(&reader->descriptors.items, &reader->descriptors.capacity,
                          reader->descriptors.count + DESCRIPTORS_PER_MESSAGE, sizeof(int)))
        return ldr_out_of_memory(error);

    control_space control;
    struct iovec data = {reader->bytes.items + reader->bytes.count, RECEIVE_BYTES};
    struct msghdr message = {.msg_iov = &data,
                             .msg_iovlen = 1,
                             .msg_control = control.bytes,
                             .msg_controllen = sizeof control.bytes};
    ssize_t received = recvmsg(reader->connection, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (received < 0 && (errno == EAGAIN || errno == EINTR))
        return LDR_OK;
    if (received <= 0)
        return ldr_fail(error, LDR_ERROR_IO,
                        "it closed the connection before the weights were ready; see its log");
    reader->bytes.count += (size_t)received;
    keep_descriptors(reader, &message);
    if (message.msg_flags & MSG_CTRUNC)
        return ldr_fail(error, LDR_ERROR_IO,
                        "cannot take its descriptors: too many files are open; raise `ulimit -n`");
    return LDR_OK;
}

void ldr_wire_reader_free(ldr_wire_reader *reader) {
    for (size_t i = 0; i < reader->descriptors.count; i++)
        close(reader->descriptors.items[i]);
    free(reader->descriptors.items);
    free(reader->bytes.items);
}
