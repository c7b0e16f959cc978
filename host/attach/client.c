#include "host/attach/client.h"

#include "host/attach/outputs.h"
#include "host/base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

/* A working server is never silent: it reports progress while a request waits. */
enum { TICK_MILLISECONDS = 50, PATIENCE_SECONDS = 60 };
enum { PATIENCE_TICKS = PATIENCE_SECONDS * 1000 / TICK_MILLISECONDS };

typedef struct conversation {
    const char *socket_path;
    ldr_progress *progress;
    ldr_wire_answer *answer;
    ldr_error *error;
} conversation;

static ldr_status name_server(const conversation *talk, ldr_status status) {
    if (status == LDR_ERROR_IO)
        ldr_error_prepend(talk->error, "the server at %s: ", talk->socket_path);
    return status;
}

static ldr_status fail_silent(const conversation *talk) {
    return ldr_fail(talk->error, LDR_ERROR_IO, "the server at %s has not answered for %d s",
                    talk->socket_path, PATIENCE_SECONDS);
}

/* Keeps clear of the standard streams, which the program may have closed and may yet write to. */
static int new_socket(void) {
    int first = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (first < 0 || first > STDERR_FILENO)
        return first;
    int moved = fcntl(first, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(first);
    return moved;
}

static ldr_status connect_to_server(conversation *talk) {
    struct sockaddr_un address;
    LDR_TRY(ldr_wire_address(talk->socket_path, &address, talk->error));
    int connection = new_socket();
    if (connection < 0)
        return ldr_fail(talk->error, LDR_ERROR_IO, "cannot make a socket: %s",
                        ldr_errno_text(errno));
    talk->answer->reader.connection = connection;
    struct timeval patience = {PATIENCE_SECONDS, 0};
    setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    for (int tick = 0; tick < PATIENCE_TICKS; tick++) {
        LDR_TRY(ldr_progress_add(talk->progress, 0, talk->error));
        if (connect(connection, (struct sockaddr *)&address, sizeof address) == 0)
            return LDR_OK;
        if (errno != EAGAIN && errno != EINTR)
            return ldr_fail(talk->error, LDR_ERROR_IO, "cannot reach a server at %s: %s; %s",
                            talk->socket_path, ldr_errno_text(errno),
                            errno == EACCES ? "run as its user, or see its --socket-mode"
                                            : "start one with `loader serve`");
        poll(NULL, 0, TICK_MILLISECONDS);
    }
    return fail_silent(talk);
}

/* `request` may be NULL. */
static ldr_status send_request(conversation *talk, const char *method, const char *target,
                               const char *headers, const json_t *request) {
    char *body = request ? json_dumps(request, JSON_COMPACT) : strdup(""), *text = NULL;
    int length = body ? asprintf(&text,
                                 "%s %s HTTP/1.1\r\nHost: localhost\r\n%s"
                                 "Content-Type: application/json\r\nContent-Length: %zu\r\n\r\n%s",
                                 method, target, headers, strlen(body), body)
                      : -1;
    free(body);
    if (length < 0)
        return ldr_out_of_memory(talk->error);
    /* A server that refuses a request early stops reading it, and its answer says why. */
    ldr_wire_write(talk->answer->reader.connection, text, (size_t)length, NULL, 0, NULL);
    free(text);
    return LDR_OK;
}

static ldr_status read_line(conversation *talk, const char **line) {
    ldr_wire_reader *reader = &talk->answer->reader;
    for (int silent_ticks = 0; !(*line = ldr_wire_next_line(reader));) {
        LDR_TRY(ldr_progress_add(talk->progress, 0, talk->error));
        struct pollfd watched = {reader->connection, POLLIN, 0};
        int ready = poll(&watched, 1, TICK_MILLISECONDS);
        if (ready > 0)
            LDR_TRY(name_server(talk, ldr_wire_receive(reader, talk->error)));
        if (ready == 0 && ++silent_ticks == PATIENCE_TICKS)
            return fail_silent(talk);
    }
    return LDR_OK;
}

/* The body of a refusal is an "error" line too, so the status code is not needed. */
static ldr_status skip_http_header(conversation *talk) {
    const char *line;
    LDR_TRY(read_line(talk, &line));
    if (!ldr_starts_with(line, "HTTP/1."))
        return ldr_wire_malformed(talk->error, "answer");
    while (*line)
        LDR_TRY(read_line(talk, &line));
    return LDR_OK;
}

static ldr_status take_error(json_t *failure, ldr_error *error) {
    int status;
    const char *message;
    if (json_unpack(failure, "{si ss}", "status", &status, "message", &message) != 0 || status <= 0)
        return ldr_wire_malformed(error, "error");
    return ldr_fail(error, (ldr_status)status, "%s", message);
}

static ldr_status take_message(conversation *talk, json_t *message) {
    ldr_wire_answer *answer = talk->answer;
    json_t *value;
    json_int_t done, total;
    if (talk->progress && json_unpack(message, "{s[II]}", "progress", &done, &total) == 0) {
        talk->progress->done = (uint64_t)done;
        talk->progress->total = (uint64_t)total;
    }
    if (json_is_string(value = json_object_get(message, "warning")) &&
        json_array_append(answer->warnings, value) != 0)
        return ldr_out_of_memory(talk->error);
    if ((value = json_object_get(message, "error")))
        return take_error(value, talk->error);
    if (!answer->server)
        answer->server = json_incref(json_object_get(message, "server"));
    answer->weights = json_incref(json_object_get(message, "weights"));
    return LDR_OK;
}

ldr_status ldr_wire_parse(const char *line, size_t length, json_t **message, ldr_error *error) {
    errno = 0;
    *message = json_loadb(line, length, JSON_ALLOW_NUL, NULL);
    /* jansson can drop characters of a string, and go on, when an allocation fails. */
    if (errno == ENOMEM)
        return ldr_out_of_memory(error);
    return *message ? LDR_OK : ldr_wire_malformed(error, "answer");
}

/* Drop *message after a failure too. */
static ldr_status read_message(conversation *talk, json_t **message) {
    const char *line;
    *message = NULL;
    LDR_TRY(read_line(talk, &line));
    LDR_TRY(ldr_wire_parse(line, strlen(line), message, talk->error));
    return take_message(talk, *message);
}

static ldr_status begin(conversation *talk, const char *method, const char *target,
                        const char *headers, const json_t *request) {
    *talk->answer = (ldr_wire_answer){.warnings = json_array()};
    if (!talk->answer->warnings)
        return ldr_out_of_memory(talk->error);
    LDR_TRY(connect_to_server(talk));
    LDR_TRY(send_request(talk, method, target, headers, request));
    return skip_http_header(talk);
}

ldr_status ldr_wire_ask(const char *socket_path, const json_t *request, ldr_progress *progress,
                        ldr_wire_answer *answer, ldr_error *error) {
    conversation talk = {socket_path, progress, answer, error};
    ldr_status status = begin(&talk, "POST", LDR_WIRE_ROUTE,
                              "Connection: Upgrade\r\nUpgrade: " LDR_WIRE_OFFER "\r\n", request);
    while (status == LDR_OK && !answer->weights) {
        json_t *message;
        status = read_message(&talk, &message);
        json_decref(message);
    }
    return status;
}

ldr_status ldr_wire_call(const char *socket_path, const char *method, const char *target,
                         json_t **result, ldr_error *error) {
    ldr_wire_answer answer;
    conversation talk = {socket_path, NULL, &answer, error};
    *result = NULL;
    ldr_status status = begin(&talk, method, target, "Connection: close\r\n", NULL);
    if (status == LDR_OK)
        status = read_message(&talk, result);
    ldr_wire_answer_free(&answer);
    return status;
}

void ldr_wire_answer_free(ldr_wire_answer *answer) {
    ldr_wire_reader_free(&answer->reader);
    if (answer->reader.connection)
        close(answer->reader.connection);
    json_decref(answer->warnings);
    json_decref(answer->server);
    json_decref(answer->weights);
}
