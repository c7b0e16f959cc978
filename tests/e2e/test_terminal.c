/* The command as a person sees it, on a pseudo-terminal: the bar, folding and Ctrl-C. */
#include "host/base/checked.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

static int keyboard; /* the terminal's other end */
static pid_t child;
static char screen[1 << 18];
static size_t screen_length;

static void start(const char *arguments, unsigned short columns) {
    keyboard = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    ck_assert(keyboard >= 0 && grantpt(keyboard) == 0 && unlockpt(keyboard) == 0);
    ck_assert(ioctl(keyboard, TIOCSWINSZ, &(struct winsize){.ws_row = 24, .ws_col = columns}) == 0);
    int terminal = open(ptsname(keyboard), O_RDWR | O_NOCTTY | O_CLOEXEC);
    ck_assert_int_ge(terminal, 0);
    const char *command = text_of("LC_ALL=C exec '%s' %s", built("bin/loader"), arguments);
    child = fork();
    if (child == 0) {
        setsid();
        ioctl(terminal, TIOCSCTTY, 0);
        for (int stream = 0; stream <= STDERR_FILENO; stream++)
            dup2(terminal, stream);
        execl("/bin/sh", "sh", "-c", command, (char *)NULL);
        _exit(127);
    }
    ck_assert_int_gt(child, 0);
    close(terminal);
}

static bool read_more(void) {
    ssize_t length = read(keyboard, screen + screen_length, sizeof screen - 1 - screen_length);
    screen_length += length > 0 ? (size_t)length : 0;
    return length > 0;
}

static void finish(int expected) {
    int status = 0;
    while (read_more())
        continue;
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    ck_assert_msg(WIFEXITED(status) && WEXITSTATUS(status) == expected, "status %#x: %.1500s",
                  status, screen);
}

START_TEST(a_load_shows_a_bar_and_then_a_report) {
    ck_assert(write_model("model", &SMALL_MODEL));
    start("model --device cpu", 80);
    finish(0);
    assert_contains(screen, "\rLoading ########");
    assert_contains(screen, "# 100% of ");
    assert_contains(screen, "B/s  0:00 left");
    assert_contains(screen, "    \rLoaded model: ");
}
END_TEST

START_TEST(the_bar_never_wraps) {
    static const unsigned short widths[] = {20, 50, 60, 80, 200};
    ck_assert(write_model("model", &SMALL_MODEL));
    start("model --device cpu >/dev/null", widths[_i]);
    finish(0);
    assert_contains(screen, "100%");
    for (char *rest = screen, *frame; (frame = strsep(&rest, "\r"));)
        ck_assert_uint_lt(strlen(frame), widths[_i]);
}
END_TEST

START_TEST(identical_layers_fold_into_one_line) {
    ck_assert(write_model_config("model", &SMALL_MODEL));
    start("summary model --depth 4", 80);
    finish(0);
    assert_contains(screen, "\nmodel.layers.0-2 ");
    assert_contains(screen, "3 x LlamaDecoderLayer");
    assert_contains(screen, "\nmodel.layers.0-2.mlp ");
    assert_contains(screen, "\nmodel.norm ");
    ck_assert_ptr_null(strstr(screen, "model.layers.1"));
    assert_contains(run_command("loader summary model").out, "\nmodel.layers.1 ");
}
END_TEST

/* Holes take no space, yet long enough to load that a signal arrives on the way. */
static void write_sparse_model(void) {
    const uint64_t bytes = 4 * LDR_GIB;
    const char *header = text_of("{\"w\":{\"dtype\":\"BF16\",\"shape\":[%" PRIu64
                                 "],\"data_offsets\":[0,%" PRIu64 "]}}",
                                 bytes / 2, bytes);
    uint64_t length = strlen(header);
    char *file = text_of("12345678%s", header);
    memcpy(file, &length, sizeof length);
    write_bytes("sparse.safetensors", file, sizeof length + length);
    ck_assert_int_eq(truncate("sparse.safetensors", (off_t)(sizeof length + length + bytes)), 0);
}

static const struct {
    const char *command;
    int signal; /* 0 to type Ctrl-C */
    const char *name;
} interruptions[] = {
    {"load --device cpu --max-memory cpu=5GiB", 0, "Ctrl-C"},
    {"export --out out", 0, "Ctrl-C"},
    {"export --out out", SIGTERM, "SIGTERM"},
    {"verify", SIGTERM, "SIGTERM"},
};

START_TEST(a_signal_cancels_and_leaves_no_file) {
    write_sparse_model();
    start(text_of("%s sparse.safetensors --layout raw --threads 1", interruptions[_i].command), 80);
    while (!strstr(screen, "B/s")) /* until bytes are moving */
        ck_assert_msg(read_more(), "ended early: %.1500s", screen);
    if (interruptions[_i].signal)
        ck_assert_int_eq(kill(child, interruptions[_i].signal), 0);
    else
        ck_assert_int_eq(write(keyboard, "\3", 1), 1);
    finish(1);
    assert_contains(screen,
                    text_of("\rloader: cancelled: interrupted by %s", interruptions[_i].name));
    ck_assert_ptr_null(strstr(screen, "100%"));
    ck_assert_str_eq(run_command("find out -type f").out, "");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, a_load_shows_a_bar_and_then_a_report);
    tcase_add_loop_test(tests, the_bar_never_wraps, 0, 5);
    tcase_add_test(tests, identical_layers_fold_into_one_line);
    tcase_add_loop_test(tests, a_signal_cancels_and_leaves_no_file, 0, LDR_COUNT(interruptions));
}
