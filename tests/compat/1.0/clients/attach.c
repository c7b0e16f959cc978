/* attach SOCKET REQUEST
 *
 * Attaches to weights in host memory by protocol 1, without the library. It insists on all that the
 * library of release 1.0 insists on, and prints, as JSON, what it was sent. */
#include "digest.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { HOST = -1, MAX_DESCRIPTORS = 64, MAX_AXES = 8, ALIGNMENT = 256, FINGERPRINT_DIGITS = 32 };

#define NEED(condition) need((condition), #condition)

static void need(bool holds, const char *condition) {
    if (!holds) {
        fprintf(stderr, "protocol 1 needs %s\n", condition);
        exit(1);
    }
}

static int connection, descriptors[MAX_DESCRIPTORS];
static size_t descriptor_count;

static void send_request(const char *socket_path, const char *body) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", socket_path);
    connection = socket(AF_UNIX, SOCK_STREAM, 0);
    NEED(connection >= 0 && connect(connection, (struct sockaddr *)&address, sizeof address) == 0);
    NEED(dprintf(connection,
                 "POST /v1/attach HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\n"
                 "Upgrade: loader-attach/1\r\nContent-Type: application/json\r\n"
                 "Content-Length: %zu\r\n\r\n%s",
                 strlen(body), body) > 0);
}

/* Keeps the descriptors that come with the byte. */
static char receive_byte(void) {
    union {
        char bytes[CMSG_SPACE(sizeof descriptors)];
        struct cmsghdr alignment;
    } control;
    char byte;
    struct iovec data = {&byte, 1};
    struct msghdr message = {.msg_iov = &data,
                             .msg_iovlen = 1,
                             .msg_control = control.bytes,
                             .msg_controllen = sizeof control.bytes};
    NEED(recvmsg(connection, &message, 0) == 1);
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_type == SCM_RIGHTS) {
        size_t count = (header->cmsg_len - CMSG_LEN(0)) / sizeof(int);
        NEED(descriptor_count + count <= MAX_DESCRIPTORS);
        memcpy(descriptors + descriptor_count, CMSG_DATA(header), count * sizeof(int));
        descriptor_count += count;
    }
    return byte;
}

static const char *receive_line(void) {
    static char line[1 << 20];
    size_t length = 0;
    for (char byte; (byte = receive_byte()) != '\n';) {
        NEED(length + 1 < sizeof line);
        if (byte != '\r')
            line[length++] = byte;
    }
    line[length] = '\0';
    return line;
}

/* The header's status does not matter: the body of a refusal is an "error" line too. Gives the
 * messages up to "weights" or "error", merged into one object. */
static json_t *receive_answer(void) {
    NEED(strncmp(receive_line(), "HTTP/1.", strlen("HTTP/1.")) == 0);
    while (*receive_line()) {
    }
    json_t *answer = json_object();
    while (!json_object_get(answer, "weights") && !json_object_get(answer, "error"))
        NEED(json_object_update_new(answer, json_loads(receive_line(), 0, NULL)) == 0);
    return answer;
}

static const char *name_at(const json_t *outputs, json_int_t index) {
    const char *name = json_string_value(json_array_get(json_array_get(outputs, (size_t)index), 0));
    NEED(index < 0 || name);
    return index < 0 ? "" : name;
}

/* All that an export from attached weights goes by. Tensors are keyed by rank and name. */
static json_t *describe(json_t *manifest) {
    const char *layout, *plugin = NULL, *name, *dtype;
    int tp, pp, rank, holder, split_axis, linear, tied_copy;
    json_int_t layer, alias;
    json_t *outputs, *output, *shape, *tensors = json_object();
    size_t i;
    NEED(json_unpack(manifest, "{so ss si si si s?s}", "outputs", &outputs, "layout", &layout, "tp",
                     &tp, "pp", &pp, "rank", &rank, "plugin", &plugin) == 0);
    json_array_foreach(outputs, i, output) {
        NEED(json_unpack(output, "[ssoiIibIb]", &name, &dtype, &shape, &holder, &layer, &split_axis,
                         &linear, &alias, &tied_copy) == 0);
        char key[512];
        snprintf(key, sizeof key, "%d %s", holder, name);
        json_object_set_new(tensors, key,
                            json_pack("[sOIibsb]", dtype, shape, layer, split_axis, linear,
                                      name_at(outputs, alias), tied_copy));
    }
    json_t *all_ranks = json_object_get(manifest, "all_ranks");
    return json_pack("{ss si si si ss? sO? sO? so so*}", "layout", layout, "tp", tp, "pp", pp,
                     "rank", rank, "plugin", plugin, "config", json_object_get(manifest, "config"),
                     "probes", json_object_get(manifest, "probes"), "tensors", tensors, "all_ranks",
                     json_is_object(all_ranks) ? describe(all_ranks) : NULL);
}

static uint64_t hash_output(json_t *outputs, size_t index, json_t *place, const char *block,
                            json_int_t block_bytes) {
    const char *name, *dtype;
    int rank, device;
    json_int_t offset, alias;
    json_t *sizes, *output = json_array_get(outputs, index);
    NEED(json_unpack(output, "[ssoi]", &name, &dtype, &sizes, &rank) == 0);
    NEED(json_unpack(place, "[iI]", &device, &offset) == 0 && device == HOST);
    alias = json_integer_value(json_array_get(output, 7));
    int64_t shape[MAX_AXES], bytes = strtol(dtype + strcspn(dtype, "0123456789"), NULL, 10) / 8;
    size_t ndim = json_array_size(sizes);
    NEED(ndim <= MAX_AXES);
    for (size_t axis = 0; axis < ndim; axis++)
        bytes *= shape[axis] = json_integer_value(json_array_get(sizes, axis));
    NEED(offset >= 0 && offset % ALIGNMENT == 0 && offset + bytes <= block_bytes);
    return hash_tensor(rank, name, dtype, shape, ndim, name_at(outputs, alias), block + offset,
                       (size_t)bytes);
}

static json_t *digest_of(json_t *weights) {
    int device;
    json_int_t bytes;
    json_t *outputs, *places;
    NEED(json_unpack(weights, "{s{so} so s[[iI]!]}", "manifest", "outputs", &outputs, "places",
                     &places, "blocks", &device, &bytes) == 0);
    NEED(device == HOST && descriptor_count == 1);
    char *block = mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE, descriptors[0], 0);
    NEED(block != MAP_FAILED);
    uint64_t sum = 0;
    for (size_t i = 0; i < json_array_size(outputs); i++)
        sum += hash_output(outputs, i, json_array_get(places, i), block, bytes);
    return json_sprintf("%016" PRIx64, sum);
}

static json_t *describe_weights(json_t *answer) {
    json_t *weights, *manifest, *sources, *source, *model;
    const char *fingerprint, *folder;
    int shared;
    json_int_t bytes, number;
    size_t i;
    NEED(json_unpack(answer, "{s{sb} so}", "server", "shared", &shared, "weights", &weights) == 0);
    NEED(json_unpack(weights, "{so ss ss so s{sI so}}", "manifest", &manifest, "fingerprint",
                     &fingerprint, "folder", &folder, "sources", &sources, "report", "bytes",
                     &bytes, "model", &model) == 0);
    NEED(strlen(fingerprint) == FINGERPRINT_DIGITS);
    json_array_foreach(sources, i, source) {
        NEED(json_unpack(source, "[IIII]", &number, &number, &number, &number) == 0);
    }
    return json_pack("{so sI sO so}", "digest", digest_of(weights), "bytes", bytes, "model", model,
                     "manifest", describe(manifest));
}

static json_t *describe_error(json_t *error) {
    int status;
    const char *message;
    NEED(json_unpack(error, "{si ss}", "status", &status, "message", &message) == 0);
    return json_pack("{si}", "status", status);
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    send_request(argv[1], argv[2]);
    json_t *answer = receive_answer(), *error = json_object_get(answer, "error");
    json_t *seen = error ? describe_error(error) : describe_weights(answer);
    int failed = json_dumpf(seen, stdout, JSON_COMPACT | JSON_REAL_PRECISION(15));
    json_decref(seen);
    json_decref(answer);
    return failed != 0;
}
