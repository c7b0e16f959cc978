/* The skeleton of a server that embeds the loader: it loads a model once, then answers requests.
 *
 *     weight-server MODEL [KEY VALUE]...
 *
 * A request is a token id on a line of standard input, and its answer is the start of that token's
 * embedding: the first step of a forward pass. Add your own transport and the other steps. */
#include <loader/loader.h>

#include <stdio.h>
#include <stdlib.h>

enum { VALUES_SHOWN = 4 };

static void print_warning(void *context, const char *message) {
    fprintf(context, "warning: %s\n", message);
}

static bool print_progress(void *context, uint64_t done, uint64_t total) {
    fprintf(context, "\rloading: %3.0f%%", total ? 100.0 * (double)done / (double)total : 100.0);
    return true; /* false would cancel the load */
}

/* `settings` is keys and values in turn, up to a NULL. */
static ldr_status set_options(ldr_options *options, const char *const *settings, ldr_error *error) {
    ldr_status status = LDR_OK;
    for (; status == LDR_OK && *settings; settings += 2)
        status = ldr_options_set(options, settings[0], settings[1], error);
    return status;
}

static ldr_status load(const char *path, const char *const *settings, ldr_weights **weights,
                       ldr_error *error) {
    /* What this engine depends on. A setting of the user's that disagrees is an error. */
    static const char *const needs[] = {"layout", "fused", "dtype", "fp32", "device", "cpu",
                                        "tp",     "1",     "pp",    "1",    NULL};
    ldr_options *options = NULL;
    ldr_model *model = NULL;
    ldr_plan *plan = NULL;

    ldr_status status = ldr_options_new(&options, error);
    if (status == LDR_OK) {
        ldr_options_on_warning(options, print_warning, stderr);
        status = set_options(options, needs, error);
    }
    if (status == LDR_OK)
        status = set_options(options, settings, error);
    if (status == LDR_OK)
        status = ldr_open(path, options, &model, error);
    if (status == LDR_OK)
        status = ldr_plan_new(model, &plan, error);
    if (status == LDR_OK)
        status = ldr_load(plan, print_progress, stderr, weights, error);

    /* The weights stand alone. */
    ldr_plan_free(plan);
    ldr_model_free(model);
    ldr_options_free(options);
    return status;
}

static void answer(const ldr_tensor *embedding, const char *request) {
    char *end;
    long token = strtol(request, &end, 10);
    if (end == request || token < 0 || token >= embedding->shape[0]) {
        printf("error: expected a token id below %lld\n", (long long)embedding->shape[0]);
        return;
    }
    const float *row = (const float *)embedding->data + token * embedding->shape[1];
    for (int i = 0; i < VALUES_SHOWN && i < embedding->shape[1]; i++)
        printf("%s%.9g", i ? " " : "", row[i]);
    printf("\n");
}

int main(int argc, char **argv) {
    if (argc % 2) {
        fprintf(stderr, "usage: weight-server MODEL [KEY VALUE]...\n");
        return 2;
    }
    ldr_weights *weights = NULL;
    ldr_error error;
    if (load(argv[1], (const char *const *)argv + 2, &weights, &error) != LDR_OK) {
        fprintf(stderr, "\nerror: %s\n", error.message);
        return 1;
    }
    const ldr_info *info = ldr_weights_info(weights);
    fprintf(stderr, "\nready: %s, %lld layers, in %.2f s\n", ldr_info_text(info, "plugin", ""),
            (long long)ldr_info_int(info, "model.layers", 0), ldr_info_real(info, "seconds", 0));

    const ldr_tensor *embedding =
        ldr_tensors_find(ldr_weights_tensors(weights), LDR_FIRST_RANK, "embedding");
    for (char request[64]; embedding && fgets(request, sizeof request, stdin); fflush(stdout))
        answer(embedding, request);
    ldr_weights_free(weights);
    return 0;
}
