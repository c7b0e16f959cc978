/* What the machine hands over: a plugin's file, /proc and cgroups, a launcher's variables, and a
 * server's answer. Each is a file of the input's folder. */
#include "host/attach/stream.h"
#include "host/attach/table.h"
#include "host/base/checked.h"
#include "host/device/host_limits.h"
#include "host/plugin/elf_check.h"
#include "tests/fuzz/harness.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum { BLOCK_BYTES = 4096 };

static char text[1 << 15];

/* Into `text`. Gives its length, or 0 if there is no such file. */
static size_t read_text(const char *name) {
    int file = open(name, O_RDONLY);
    ssize_t length = file >= 0 ? read(file, text, sizeof text - 1) : 0;
    REQUIRE(length >= 0 && (file < 0 || close(file) == 0));
    text[length] = '\0';
    return (size_t)length;
}

/* Such a path could lead out of the folder. */
static bool names_a_parent(const char *name) {
    return memmem(text, read_text(name), "..", 2) != NULL;
}

static void read_limits(void) {
    if (!names_a_parent("mountinfo") && !names_a_parent("cgroup") && symlink(".", "proc") == 0 &&
        symlink(".", "self") == 0)
        ldr_host_limits_under("./");
}

static void read_launcher(void) {
    char *variables[16] = {0}, **usual = environ, *rest = text;
    for (size_t i = 0; rest && i + 1 < LDR_COUNT(variables); i++)
        variables[i] = strsep(&rest, "\n");
    ldr_options *options;
    ldr_arena arena = {0};
    ldr_settings settings;
    REQUIRE(ldr_options_new(&options, NULL) == LDR_OK);
    REQUIRE(ldr_options_set(options, "tp", "2", NULL) == LDR_OK);
    environ = variables;
    if (ldr_settings_resolve(options, NULL, &arena, &settings, NULL) == LDR_OK)
        REQUIRE(settings.rank >= -1);
    environ = usual;
    ldr_arena_free(&arena);
    ldr_options_free(options);
}

/* Sends `text` and a block of shared memory to the first client. */
static void *answer(void *listener) {
    int connection = accept(*(int *)listener, NULL, NULL);
    int block = memfd_create("block", MFD_ALLOW_SEALING);
    REQUIRE(connection >= 0 && ftruncate(block, BLOCK_BYTES) == 0);
    REQUIRE(fcntl(block, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW) == 0);
    ldr_wire_write(connection, text, strlen(text), &block, 1, NULL);
    close(block);
    close(connection);
    return NULL;
}

static void touch_tensors(const ldr_tensors *tensors) {
    for (size_t i = 0; i < ldr_tensors_count(tensors); i++) {
        const ldr_tensor *tensor = ldr_tensors_at(tensors, i);
        const volatile char *bytes = tensor->data;
        REQUIRE(!tensor->bytes || (bytes[0] == 0 && bytes[tensor->bytes - 1] == 0));
    }
}

static void attach(void) {
    const struct sockaddr_un address = {AF_UNIX, "socket"};
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    pthread_t server;
    ldr_options *options;
    ldr_weights *weights;
    unlink(address.sun_path);
    REQUIRE(bind(listener, (const struct sockaddr *)&address, sizeof address) == 0);
    REQUIRE(listen(listener, 1) == 0 && pthread_create(&server, NULL, answer, &listener) == 0);
    REQUIRE(ldr_options_new(&options, NULL) == LDR_OK);
    REQUIRE(ldr_options_set(options, "server", address.sun_path, NULL) == LDR_OK);
    ldr_error error;
    if (ldr_attach(".", options, NULL, NULL, &weights, &error) == LDR_OK)
        touch_tensors(ldr_weights_tensors(weights));
    REQUIRE(pthread_join(server, NULL) == 0 && close(listener) == 0);
    ldr_weights_free(weights);
    ldr_options_free(options);
}

/* The whole input, as a server's table of tensors. */
static void read_table(const uint8_t *data, size_t size) {
    static char memory[BLOCK_BYTES];
    const ldr_block block = {.data = memory, .bytes = sizeof memory, .device = LDR_HOST};
    ldr_block table = {.data = malloc(size + 1), .bytes = size};
    ldr_listing listing = {.blocks = &block, .block_count = 1};
    REQUIRE(table.data);
    memcpy(table.data, data, size);
    if (ldr_table_check(&table, &listing.count, NULL) == LDR_OK) {
        REQUIRE((listing.tensors = calloc(listing.count + 1, sizeof(ldr_tensor))));
        bool read = ldr_table_read(&table, &listing, NULL) == LDR_OK;
        for (size_t i = 0; read && i < listing.count; i++) {
            const ldr_tensor *tensor = &listing.tensors[i];
            REQUIRE(strlen(tensor->name) < size && strlen(tensor->dtype) < size);
            REQUIRE((const char *)(tensor->shape + tensor->ndim) <= (char *)table.data + size);
            REQUIRE(!tensor->bytes || ((char *)tensor->data)[tensor->bytes - 1] == 0);
        }
        free(listing.tensors);
    }
    free(table.data);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    int start = open(".", O_PATH);
    ldr_file_identity identity;
    ldr_error error;
    REQUIRE(chdir(folder_from_input(data, size)) == 0);
    ldr_check_plugin_file("plugin.so", &identity, &error);
    read_limits();
    read_table(data, size);
    if (read_text("variables"))
        read_launcher();
    if (read_text("answer"))
        attach();
    REQUIRE(fchdir(start) == 0 && close(start) == 0);
    return 0;
}
