/* every-call MODEL SOCKET PLUGIN
 *
 * Calls every function of loader.h, and prints what it gets. MODEL is the LLaMA fixture, a server
 * listens at SOCKET, and PLUGIN is a file that fits MODEL. It exports into the current folder. */
#include "digest.h"

#include <loader/loader.h>

#include <inttypes.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static ldr_error error;

#define MUST(call) must((call), #call)

static void must(ldr_status status, const char *call) {
    if (status != LDR_OK) {
        printf("%s: status %d: %s\n", call, (int)status, error.message);
        exit(1);
    }
}

static bool note_progress(void *context, uint64_t done, uint64_t total) {
    *(bool *)context = total > 0 && done == total;
    return true;
}

static bool cancel(void *context, uint64_t done, uint64_t total) {
    (void)context, (void)done, (void)total;
    return false;
}

static void count_warning(void *context, const char *message) {
    *(int *)context += message[0] != '\0';
}

static ldr_options *options_with(const char *key, const char *value) {
    ldr_options *options;
    MUST(ldr_options_new(&options, &error));
    MUST(ldr_options_set(options, "device", "cpu", &error));
    MUST(ldr_options_set(options, "tp", "2", &error));
    MUST(ldr_options_set(options, key, value, &error));
    return options;
}

static void print_weights(const char *label, const ldr_weights *weights) {
    const ldr_tensors *tensors = ldr_weights_tensors(weights);
    uint64_t sum = 0, misplaced = 0;
    for (size_t i = 0; i < ldr_tensors_count(tensors); i++) {
        const ldr_tensor *at = ldr_tensors_at(tensors, i);
        sum += hash_tensor(at->rank, at->name, at->dtype, at->shape, (size_t)at->ndim,
                           at->alias_of ? at->alias_of->name : "", at->data, at->bytes);
        misplaced += (uintptr_t)at->data % 256 != 0 || at->device != LDR_HOST;
    }
    const ldr_info *info = ldr_weights_info(weights);
    printf("%s: %016" PRIx64 ", %" PRIu64 " misplaced, %" PRId64 " bytes, timed %d\n", label, sum,
           misplaced, ldr_info_int(info, "bytes", -1), ldr_info_real(info, "seconds", -1) > 0);
}

static void use_options(void) {
    const char *both = "{bf16: {enabled: true}, fp16: {enabled: true}}";
    ldr_options *options = options_with("config", both);
    int warnings = 0;
    ldr_info *report;
    ldr_options_on_warning(options, count_warning, &warnings);
    printf("a second tp: status %d\n", (int)ldr_options_set(options, "tp", "4", &error));
    printf("an unknown key: status %d\n", (int)ldr_options_set(options, "no-such-key", "1", NULL));
    MUST(ldr_options_report(options, &report, &error));
    printf("options: tp %" PRId64 ", %s, %d warnings\n", ldr_info_int(report, "tp", -1),
           ldr_info_text(report, "dtype", "?"), warnings);
    ldr_info_free(report);
    MUST(ldr_devices(options, &report, &error));
    printf("devices: %s, with a budget %d\n", ldr_info_text(report, "devices.0.id", "?"),
           ldr_info_int(report, "devices.0.budget", -1) > 0);
    ldr_info_free(report);
    ldr_options_free(options);
}

static void use_model(const ldr_model *model) {
    const ldr_info *info = ldr_model_info(model);
    printf("model: %s, %s, %" PRId64 " tensors, epsilon %g, tied %" PRId64 ", %s, starts with %c\n",
           ldr_info_text(info, "plugin", "?"), ldr_info_text(info, "layout", "?"),
           ldr_info_int(info, "tensors", -1), ldr_info_real(info, "model.norm_eps", -1),
           ldr_info_int(info, "model.tied", -1), ldr_info_text(info, "model.layers", "no text"),
           ldr_info_json(info)[0]);

    const ldr_tensors *tensors = ldr_model_tensors(model);
    const ldr_tensor *tensor =
        ldr_tensors_find(tensors, LDR_FIRST_RANK, "layers.1.attn.qkv.weight");
    printf("tensors: rank %d, data %d, past the end %d, unknown %d\n", tensor->rank,
           tensor->data != NULL, ldr_tensors_at(tensors, ldr_tensors_count(tensors)) != NULL,
           ldr_tensors_find(tensors, 0, "unknown") != NULL);

    ldr_info *report;
    bool finished = false;
    const ldr_tensor *other = ldr_tensors_find(tensors, 1, "lm_head");
    const ldr_destination destinations[] = {
        {tensor, malloc(tensor->bytes), tensor->bytes, LDR_HOST},
        {other, malloc(other->bytes), other->bytes, LDR_HOST},
    };
    MUST(ldr_load_into(model, destinations, 2, note_progress, &finished, &report, &error));
    for (int i = 0; i < 2; i++) {
        printf("filled: %016" PRIx64 "\n",
               (uint64_t)XXH64(destinations[i].data, destinations[i].bytes, 0));
        free(destinations[i].data);
    }
    printf("filled: finished %d, read %d\n", finished, ldr_info_int(report, "bytes_read", -1) > 0);
    ldr_info_free(report);

    MUST(ldr_summary(model, &report, &error));
    printf("summary: %" PRId64 " parameters, first %s\n", ldr_info_int(report, "total_params", -1),
           ldr_info_text(report, "rows.0.name", "?"));
    ldr_info_free(report);
}

static void verify(const char *path) {
    ldr_info *report;
    bool finished = false;
    MUST(ldr_verify(path, NULL, note_progress, &finished, &report, &error));
    printf("%s: ok %" PRId64 ", checksums %d, finished %d\n", path, ldr_info_int(report, "ok", -1),
           ldr_info_int(report, "checksums", -1) > 0, finished);
    ldr_info_free(report);
}

static sem_t loaded;

static void take_weights(void *context, ldr_weights *weights, const ldr_error *failure) {
    if (!weights)
        printf("asynchronous: %s\n", failure->message);
    *(ldr_weights **)context = weights;
    sem_post(&loaded);
}

static void use_plan(const ldr_plan *plan) {
    printf("plan: %zu tensors on %s\n", ldr_tensors_count(ldr_plan_tensors(plan)),
           ldr_info_text(ldr_plan_info(plan), "devices.0.id", "?"));
    ldr_weights *weights;
    ldr_status status = ldr_load(plan, cancel, NULL, &weights, &error);
    printf("cancelled: status %d, weights %d\n", (int)status, weights != NULL);

    sem_init(&loaded, 0, 0);
    MUST(ldr_load_async(plan, NULL, take_weights, &weights, &error));
    sem_wait(&loaded);
    print_weights("asynchronous", weights);
    ldr_weights_free(weights);

    MUST(ldr_load(plan, NULL, NULL, &weights, &error));
    print_weights("loaded", weights);
    int ends[2];
    char first = '?';
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0)
        exit(1);
    MUST(ldr_weights_share(weights, ends[0], &error));
    printf("shared: %d\n", read(ends[1], &first, 1) == 1 && first == '{');
    close(ends[0]);
    close(ends[1]);
    ldr_weights_free(weights);
}

static void use_server(const char *path, const char *socket_path) {
    ldr_options *options = options_with("server", socket_path);
    ldr_weights *weights;
    ldr_info *report;
    bool finished = false;
    MUST(ldr_attach(path, options, note_progress, &finished, &weights, &error));
    ldr_options_free(options);
    print_weights("attached", weights);
    printf("attached: finished %d, shared %" PRId64 "\n", finished,
           ldr_info_int(ldr_weights_info(weights), "server.shared", -1));
    MUST(ldr_weights_export(weights, NULL, "from-weights", NULL, NULL, &report, &error));
    ldr_info_free(report);
    ldr_weights_free(weights);
    verify("from-weights");
}

static void use_plugins(const char *path, const char *plugin) {
    ldr_info *report;
    MUST(ldr_plugins(NULL, &report, &error));
    printf("plugins: named %d\n", ldr_info_text(report, "plugins.0.name", NULL) != NULL);
    ldr_info_free(report);
    MUST(ldr_plugin_check(plugin, path, NULL, &report, &error));
    printf("check: ok %" PRId64 ", first %s\n", ldr_info_int(report, "ok", -1),
           ldr_info_text(report, "checks.0.name", "?"));
    ldr_info_free(report);
}

int main(int argc, char **argv) {
    if (argc != 4)
        return 2;
    printf("version: %d\n", strspn(ldr_version(), "0123456789.") >= strlen("0.1.0"));
    use_options();

    ldr_model *model;
    ldr_plan *plan;
    ldr_options *options = options_with("shareable", "true");
    ldr_status status = ldr_open("absent", options, &model, &error);
    printf("absent: status %d and %d, model %d\n", (int)status, (int)error.status, model != NULL);
    MUST(ldr_open(argv[1], options, &model, &error));
    ldr_options_free(options);
    use_model(model);
    MUST(ldr_export(model, "from-model", NULL, NULL, NULL, &error));
    verify("from-model");
    MUST(ldr_plan_new(model, &plan, &error));
    ldr_model_free(model);
    use_plan(plan);
    ldr_plan_free(plan);

    use_server(argv[1], argv[2]);
    use_plugins(argv[1], argv[3]);
    return 0;
}
