/* Measures a server with models in host memory: bench-server LOADER [MODEL]. Without a model, it
 * measures only attaching to generated ones. Exits with 1 if a target is missed. */
#include "tests/bench/experts.h"

#include <ftw.h>
#include <loader/loader.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { LOADS = 3, ATTACHES = 100, READERS = 8, MAX_PROBES = 100000 };
static const double attach_target = 0.010, health_target = 0.020, readers_target = 0.05;
static const double many_tensors_target = 10;

static struct sockaddr_un address = {AF_UNIX, ""};
static char folder[] = "/tmp/loader-bench-XXXXXX";
static const char *model_path;
static ldr_options *options;
static ldr_error error;

static void require(bool condition, const char *what) {
    if (condition)
        return;
    fprintf(stderr, "bench-server: cannot %s. %s\n", what, error.message);
    _exit(2);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static int by_value(const void *a, const void *b) {
    double first = *(const double *)a, second = *(const double *)b;
    return (first > second) - (first < second);
}

static double percentile(double *samples, size_t count, size_t percent) {
    qsort(samples, count, sizeof *samples, by_value);
    return samples[(count * percent + 99) / 100 - 1];
}

/* One request on a connection of its own. True if it succeeds. */
static bool ask(const char *method, const char *target, const char *name) {
    char text[4096];
    int length =
        snprintf(text, sizeof text, "%s %s%s HTTP/1.1\r\nHost: bench\r\nConnection: close\r\n\r\n",
                 method, target, name);
    int connection = socket(AF_UNIX, SOCK_STREAM, 0);
    bool done = connect(connection, (struct sockaddr *)&address, sizeof address) == 0 &&
                send(connection, text, (size_t)length, MSG_NOSIGNAL) == length &&
                recv(connection, text, sizeof text, MSG_WAITALL) > 12 &&
                memcmp(text, "HTTP/1.1 200", 12) == 0;
    close(connection);
    return done;
}

static pid_t start_process(void) {
    fflush(stdout);
    pid_t child = fork();
    require(child >= 0, "start a process");
    if (child == 0)
        prctl(PR_SET_PDEATHSIG, SIGTERM);
    return child;
}

static pid_t start_server(const char *loader) {
    unsetenv("NOTIFY_SOCKET");
    pid_t server = start_process();
    if (server == 0) {
        require(freopen("/dev/null", "w", stderr), "silence the server");
        execl(loader, loader, "serve", "--socket", address.sun_path, "--root", folder, "--root",
              model_path ? model_path : folder, "--device", "cpu", (char *)NULL);
        _exit(127);
    }
    while (!ask("GET", "/healthz", "")) {
        require(waitpid(server, NULL, WNOHANG) == 0, "start the server");
        usleep(10000);
    }
    return server;
}

static ldr_weights *attach(void) {
    ldr_weights *weights;
    require(ldr_attach(model_path, options, NULL, NULL, &weights, &error) == LDR_OK, "attach");
    return weights;
}

/* Gives the time that the server took to load them. */
static double unload(ldr_weights *weights) {
    const ldr_info *info = ldr_weights_info(weights);
    double seconds = ldr_info_real(info, "server.seconds", 0);
    require(ask("DELETE", "/v1/models/", ldr_info_text(info, "server.name", "")), "unload");
    ldr_weights_free(weights);
    usleep(100000);
    return seconds;
}

static double load_without_server(void) {
    ldr_model *model;
    ldr_plan *plan = NULL;
    ldr_weights *weights = NULL;
    require(ldr_open(model_path, options, &model, &error) == LDR_OK &&
                ldr_plan_new(model, &plan, &error) == LDR_OK &&
                ldr_load(plan, NULL, NULL, &weights, &error) == LDR_OK,
            "load");
    double seconds = ldr_info_real(ldr_weights_info(weights), "seconds", 0);
    ldr_weights_free(weights);
    ldr_plan_free(plan);
    ldr_model_free(model);
    return seconds;
}

/* Reads a word of every cache line, and gives the time taken. */
static double pass_over(const ldr_weights *weights) {
    const ldr_tensors *tensors = ldr_weights_tensors(weights);
    double start = now();
    for (size_t i = 0; i < ldr_tensors_count(tensors); i++) {
        const ldr_tensor *tensor = ldr_tensors_at(tensors, i);
        const volatile uint64_t *words = tensor->data;
        for (uint64_t word = 0; word < tensor->bytes / 8; word += 8)
            (void)words[word];
    }
    return now() - start;
}

static bool verdict(bool met) {
    printf(met ? "  met\n" : "  MISSED\n");
    return met;
}

static void measure_loads(void) {
    double alone[LOADS], served[LOADS];
    load_without_server();
    for (int i = 0; i < LOADS; i++)
        alone[i] = load_without_server();
    for (int i = 0; i < LOADS; i++)
        served[i] = unload(attach());
    double reference = percentile(alone, LOADS, 50), seconds = percentile(served, LOADS, 50);
    printf("the server's load   %.2f s, %.1f times a load into private memory (%.2f s)\n", seconds,
           seconds / reference, reference);
}

static bool measure_health(void) {
    static double probes[MAX_PROBES];
    size_t count = 0;
    for (int i = 0; i < LOADS; i++) {
        int status = 0;
        pid_t client = start_process();
        if (client == 0) {
            unload(attach());
            _exit(0);
        }
        while (waitpid(client, &status, WNOHANG) == 0) {
            double start = now();
            require(ask("GET", "/healthz", ""), "ask for /healthz");
            if (count < MAX_PROBES)
                probes[count++] = now() - start;
            usleep(1000);
        }
        require(status == 0 && count > 0, "load while probing");
    }
    double slow = percentile(probes, count, 99);
    printf(
        "/healthz in loads   %.1f ms at the 99th percentile of %zu, worst %.1f ms; target %.0f ms",
        slow * 1e3, count, probes[count - 1] * 1e3, health_target * 1e3);
    return verdict(slow < health_target);
}

static bool measure_attaching(void) {
    double times[ATTACHES];
    for (int i = 0; i < ATTACHES; i++) {
        double start = now();
        ldr_weights *weights = attach();
        times[i] = now() - start;
        ldr_weights_free(weights);
    }
    ldr_weights *weights = attach();
    double first = pass_over(weights), second = pass_over(weights);
    ldr_weights_free(weights);
    printf("first pass          %.2f s, and a second %.2f s\n", first, second);
    double median = percentile(times, ATTACHES, 50);
    printf("attaching           %.1f ms at the median of %d, worst %.1f ms; target %.0f ms",
           median * 1e3, ATTACHES, times[ATTACHES - 1] * 1e3, attach_target * 1e3);
    return verdict(median < attach_target);
}

/* What processes hold on the whole machine. Free memory would lag, by the kernel's page caches. */
static double memory_in_use(void) {
    static const char *const kinds[] = {
        "AnonPages:", "Shmem:", "PageTables:", "SUnreclaim:", "KernelStack:"};
    FILE *file = fopen("/proc/meminfo", "r");
    require(file, "read /proc/meminfo");
    double bytes = 0;
    for (char line[256]; fgets(line, sizeof line, file);)
        for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
            if (strncmp(line, kinds[i], strlen(kinds[i])) == 0)
                bytes += strtod(line + strlen(kinds[i]), NULL) * 1024;
    fclose(file);
    return bytes;
}

static bool measure_readers(double model_bytes) {
    pid_t readers[READERS];
    double before = memory_in_use();
    for (int i = 0; i < READERS; i++) {
        if ((readers[i] = start_process()) == 0) {
            pass_over(attach());
            raise(SIGSTOP);
            _exit(0);
        }
        int status = 0;
        waitpid(readers[i], &status, WUNTRACED);
        require(WIFSTOPPED(status), "start a reader");
    }
    double added = memory_in_use() - before;
    for (int i = 0; i < READERS; i++) {
        kill(readers[i], SIGKILL);
        waitpid(readers[i], NULL, 0);
    }
    printf("%d readers           add %.0f MB, %.1f%% of the model; target %.0f%%", READERS,
           added / 1e6, 100 * added / model_bytes, 100 * readers_target);
    return verdict(added < readers_target * model_bytes);
}

static void choose_options(const char *layout) {
    ldr_options_free(options);
    require(ldr_options_new(&options, &error) == LDR_OK &&
                ldr_options_set(options, "device", "cpu", &error) == LDR_OK &&
                ldr_options_set(options, "io", "buffered", &error) == LDR_OK &&
                ldr_options_set(options, "layout", layout, &error) == LDR_OK &&
                ldr_options_set(options, "server", address.sun_path, &error) == LDR_OK,
            "set the options");
}

/* In a new process, as an engine that restarts is, so that no memory is left from the last time. */
static double attach_afresh(const char *path) {
    double *seconds =
        mmap(NULL, sizeof *seconds, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(seconds != MAP_FAILED, "map a page");
    model_path = path;
    pid_t client = start_process();
    if (client == 0) {
        double start = now();
        attach();
        *seconds = now() - start;
        _exit(0);
    }
    int status = 0;
    require(waitpid(client, &status, 0) == client && status == 0, "attach");
    double result = *seconds;
    munmap(seconds, sizeof *seconds);
    return result;
}

static bool measure_many_tensors(const char *layout) {
    double small[ATTACHES], large[ATTACHES], ratios[ATTACHES];
    choose_options(layout);
    attach_afresh("many");
    attach_afresh("few");
    for (int i = 0; i < ATTACHES; i++) {
        small[i] = attach_afresh("few");
        large[i] = attach_afresh("many");
        ratios[i] = large[i] / small[i];
    }
    double ratio = percentile(ratios, ATTACHES, 50);
    printf("%-19s %.2f ms, %.1f (%.1f-%.1f) times the small model's %.2f ms; target %.0f", layout,
           percentile(large, ATTACHES, 50) * 1e3, ratio, ratios[0], ratios[ATTACHES - 1],
           percentile(small, ATTACHES, 50) * 1e3, many_tensors_target);
    return verdict(ratio <= many_tensors_target);
}

static bool measure_generated(void) {
    static const char *const layouts[] = {"raw", "vllm"};
    /* Apart, or this process's heap would lend its pages to the clients. */
    require(chdir(folder) == 0, "enter its folder");
    pid_t writer = start_process();
    if (writer == 0)
        _exit(!write_experts("few", 2, 4) || !write_experts("many", 87, 384));
    int status = 0;
    require(waitpid(writer, &status, 0) == writer && status == 0, "write the models");
    printf("Attaching to 100,836 stored tensors in 87 files, beside 41 in 2; medians of %d\n",
           ATTACHES);
    bool met = true;
    for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++)
        met &= measure_many_tensors(layouts[i]);
    return met;
}

static bool measure_model(void) {
    printf("A server with %s in host memory, files cached\n", model_path);
    choose_options("auto");
    measure_loads();
    bool met = measure_health();
    ldr_weights *weights = attach();
    double bytes = (double)ldr_info_int(ldr_weights_info(weights), "bytes", 0);
    ldr_weights_free(weights);
    met &= measure_attaching();
    met &= measure_readers(bytes);
    return met;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *where) {
    (void)facts, (void)kind, (void)where;
    return remove(path);
}

int main(int count, char **arguments) {
    require(count == 2 || count == 3, "run without arguments: LOADER [MODEL]");
    model_path = arguments[2];
    require(mkdtemp(folder), "make a folder");
    snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", folder);
    pid_t server = start_server(arguments[1]);
    bool met = !model_path || measure_model();
    met &= measure_generated();

    kill(server, SIGTERM);
    waitpid(server, NULL, 0);
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    ldr_options_free(options);
    return met ? EXIT_SUCCESS : EXIT_FAILURE;
}
