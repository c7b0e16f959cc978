/* An engine of release 1.0: client MODEL PLUGIN. It prints what it reads through every public
 * struct and callback. Like the headers that it is built against, it is never edited. */
#include <loader/loader.h>

#include <stdio.h>

static bool note_progress(void *context, uint64_t done, uint64_t total) {
    *(bool *)context = done == total;
    return true;
}

static void print_tensor(const ldr_tensor *tensor) {
    printf("%s %s rank %d, %d axes, %lld by %lld, %llu bytes on %d, alias of %s:", tensor->name,
           tensor->dtype, tensor->rank, tensor->ndim, (long long)tensor->shape[0],
           (long long)tensor->shape[1], (unsigned long long)tensor->bytes, tensor->device,
           tensor->alias_of ? tensor->alias_of->name : "none");
    for (size_t i = 0; i < tensor->bytes / sizeof(float); i++)
        printf(" %g", ((const float *)tensor->data)[i]);
    printf("\n");
}

static ldr_status read_one(const ldr_model *model, ldr_error *error) {
    float gains[2];
    const ldr_tensor *tensor = ldr_tensors_find(ldr_model_tensors(model), 0, "layers.0.gains.1");
    ldr_destination destination = {tensor, gains, sizeof gains, LDR_HOST};
    ldr_status status = ldr_load_into(model, &destination, 1, NULL, NULL, NULL, error);
    if (status == LDR_OK)
        printf("gains: %g %g\n", gains[0], gains[1]);
    return status;
}

int main(int argc, char **argv) {
    ldr_error error = {LDR_ERROR_USAGE, "usage: client MODEL PLUGIN"};
    ldr_options *options = NULL;
    ldr_model *model = NULL;
    ldr_plan *plan = NULL;
    ldr_weights *weights = NULL;
    bool finished = false;
    bool failed = argc != 3 || ldr_options_new(&options, &error) ||
                  ldr_options_set(options, "plugin", argv[2], &error) ||
                  ldr_options_set(options, "device", "cpu", &error) ||
                  ldr_options_set(options, "tp", "2", &error) ||
                  ldr_open(argv[1], options, &model, &error) || read_one(model, &error) ||
                  ldr_plan_new(model, &plan, &error) ||
                  ldr_load(plan, note_progress, &finished, &weights, &error);
    if (failed) {
        printf("status %d: %s\n", (int)error.status, error.message);
    } else {
        const ldr_tensors *tensors = ldr_weights_tensors(weights);
        const ldr_info *info = ldr_weights_info(weights);
        printf("%s, %zu tensors, vocabulary %lld, finished %d\n", ldr_info_text(info, "plugin", ""),
               ldr_tensors_count(tensors), (long long)ldr_info_int(info, "model.vocab", 0),
               finished);
        print_tensor(ldr_tensors_find(tensors, 1, "layers.0.pair"));
        print_tensor(ldr_tensors_find(tensors, 1, "lm_head"));
    }
    ldr_weights_free(weights);
    ldr_plan_free(plan);
    ldr_model_free(model);
    ldr_options_free(options);
    return failed;
}
