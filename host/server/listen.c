#include "host/server/listen.h"

#include "host/attach/stream.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <unistd.h>

enum { STREAM = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, LOCK_TRIES = 100 };

static ldr_status cannot_listen(const char *where, ldr_error *error) {
    return ldr_fail(error, LDR_ERROR_IO, "cannot listen on %s: %s", where, ldr_errno_text(errno));
}

static ldr_status remove_stale_socket(const struct sockaddr_un *address, ldr_error *error) {
    const char *path = address->sun_path;
    struct stat found;
    if (lstat(path, &found) != 0)
        return LDR_OK;
    if (!S_ISSOCK(found.st_mode))
        return ldr_fail(error, LDR_ERROR_IO,
                        "%s exists and is not a socket; remove it or choose another path", path);
    int probe = socket(AF_UNIX, STREAM, 0);
    if (probe < 0)
        return cannot_listen(path, error);
    int cause = connect(probe, (const struct sockaddr *)address, sizeof *address) == 0 ? 0 : errno;
    close(probe);
    if (cause == 0 || cause == EAGAIN)
        return ldr_fail(error, LDR_ERROR_IO,
                        "a server is already running at %s; stop it or choose another path", path);
    errno = cause;
    return cause == ECONNREFUSED && unlink(path) == 0 ? LDR_OK : cannot_listen(path, error);
}

/* Two servers that start at once would each take the other's socket, bound but not yet listening,
 * for a stale one. Where the folder cannot be locked, they go without. */
static int lock_folder_of(struct sockaddr_un address) {
    int folder = open(dirname(address.sun_path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    for (int i = 0; folder >= 0 && i < LOCK_TRIES; i++) {
        if (flock(folder, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
            break;
        usleep(10000);
    }
    return folder;
}

static ldr_status bind_unix(int descriptor, const struct sockaddr_un *address, unsigned mode,
                            struct stat *made, ldr_error *error) {
    LDR_TRY(remove_stale_socket(address, error));
    /* No one can connect before listen(), so the mode is set in time. */
    if (bind(descriptor, (const struct sockaddr *)address, sizeof *address) != 0 ||
        chmod(address->sun_path, mode) != 0 || lstat(address->sun_path, made) != 0 ||
        listen(descriptor, SOMAXCONN) != 0)
        return cannot_listen(address->sun_path, error);
    return LDR_OK;
}

ldr_status listen_unix(const char *path, unsigned mode, int *descriptor, struct stat *made,
                       ldr_error *error) {
    struct sockaddr_un address;
    LDR_TRY(ldr_wire_address(path, &address, error));
    *descriptor = socket(AF_UNIX, STREAM, 0);
    if (*descriptor < 0)
        return cannot_listen(path, error);
    int lock = lock_folder_of(address);
    ldr_status status = bind_unix(*descriptor, &address, mode, made, error);
    if (lock >= 0)
        close(lock);
    if (status != LDR_OK)
        close(*descriptor);
    return status;
}

void listen_remove(const char *path, const struct stat *made) {
    struct stat found;
    if (made->st_ino && lstat(path, &found) == 0 && found.st_dev == made->st_dev &&
        found.st_ino == made->st_ino)
        unlink(path);
}

static ldr_status resolve(const char *address, struct addrinfo **found, ldr_error *error) {
    char host[NI_MAXHOST] = "127.0.0.1";
    const char *colon = strrchr(address, ':'), *port = colon ? colon + 1 : address;
    if (colon && colon > address) {
        int brackets = address[0] == '[' && colon[-1] == ']';
        snprintf(host, sizeof host, "%.*s", (int)(colon - address) - 2 * brackets,
                 address + brackets);
    }
    struct addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    bool is_port = *port && !port[strspn(port, "0123456789")] && strtoul(port, NULL, 10) <= 65535;
    int failure = is_port ? getaddrinfo(host, port, &hints, found) : 0;
    if (!is_port || failure)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "--metrics-listen %s: %s; expected PORT or HOST:PORT", address,
                        is_port ? gai_strerror(failure) : "no port from 0 to 65535");
    return LDR_OK;
}

ldr_status listen_tcp(const char *address, int *descriptor, unsigned *port, ldr_error *error) {
    struct addrinfo *found;
    LDR_TRY(resolve(address, &found, error));
    ldr_status status = LDR_OK;
    const int on = 1;
    char service[NI_MAXSERV] = "0";
    *descriptor = socket(found->ai_family, STREAM, 0);
    if (*descriptor < 0 || setsockopt(*descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        bind(*descriptor, found->ai_addr, found->ai_addrlen) != 0 ||
        listen(*descriptor, SOMAXCONN) != 0 ||
        getsockname(*descriptor, found->ai_addr, &found->ai_addrlen) != 0)
        status = cannot_listen(address, error);
    getnameinfo(found->ai_addr, found->ai_addrlen, NULL, 0, service, sizeof service,
                NI_NUMERICSERV);
    *port = (unsigned)strtoul(service, NULL, 10);
    freeaddrinfo(found);
    if (status != LDR_OK && *descriptor >= 0)
        close(*descriptor);
    return status;
}

void notify_service_manager(const char *state) {
    const char *path = getenv("NOTIFY_SOCKET");
    struct sockaddr_un address;
    if (!path || ldr_wire_address(path, &address, NULL) != LDR_OK)
        return;
    if (path[0] == '@')
        address.sun_path[0] = '\0';
    int descriptor = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (descriptor < 0)
        return;
    sendto(descriptor, state, strlen(state), MSG_DONTWAIT, (const struct sockaddr *)&address,
           (socklen_t)(offsetof(struct sockaddr_un, sun_path) + strlen(path)));
    close(descriptor);
}
