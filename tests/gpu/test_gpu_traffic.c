/* What is sent to each GPU, by the simulated driver's counts. */
#include "tests/gpu/loads.h"

#define EIGHT_GPUS "256MiB,256MiB,256MiB,256MiB,256MiB,256MiB,256MiB,256MiB"

/* The stored type is as wide as the loaded one, so a GPU keeps the bytes of its tensors. */
START_TEST(a_gpu_is_sent_little_more_than_it_keeps) {
    static const char *const loads[] = {"dtype=fp16 tp=1", "dtype=fp16 tp=2", "dtype=fp16 tp=8",
                                        "layout=hf tp=4",  "tp=4 pp=2",       "tp=8 rank=5"};
    simulate_gpus(EIGHT_GPUS);
    ldr_weights *weights = load_as_planned(loads[_i], "");
    check_weights(weights, loads[_i]);
    const ldr_tensors *tensors = ldr_weights_tensors(weights);
    long kept[8] = {0};
    for (size_t i = 0; i < ldr_tensors_count(tensors); i++)
        kept[ldr_tensors_at(tensors, i)->device] += (long)ldr_tensors_at(tensors, i)->bytes;
    for (int gpu = 0; gpu < 8; gpu++)
        ck_assert_int_le(simulated_count(text_of("bytes uploaded@%d", gpu)), kept[gpu] * 11 / 10);
    ck_assert_int_gt(simulated_count("bytes uploaded"), LDR_MIB);
    ck_assert_int_eq(simulated_count("pageable bytes"), 0);
    ldr_weights_free(weights);
}
END_TEST

enum { RANK = 8 };

/* For one matrix that ranks split by outputs and one that they split by inputs, in every layer. */
static void write_adapter(void) {
    test_tensor factors[4 * 12];
    size_t count = 0;
    for (int layer = 0; layer < MODEL.layers; layer++) {
        for (int down = 0; down < 2; down++) {
            const char *name = text_of("base_model.model.model.layers.%d.mlp.%s_proj", layer,
                                       down ? "down" : "up");
            int64_t inputs = down ? MODEL.ffn : MODEL.hidden;
            int64_t outputs = down ? MODEL.hidden : MODEL.ffn;
            factors[count++] =
                (test_tensor){text_of("%s.lora_A.weight", name), LDR_F32, 2, {RANK, inputs}, NULL};
            factors[count++] =
                (test_tensor){text_of("%s.lora_B.weight", name), LDR_F32, 2, {outputs, RANK}, NULL};
        }
    }
    write_text("adapter/adapter_config.json",
               text_of("{\"peft_type\": \"LORA\", \"r\": %d, \"lora_alpha\": 16}", RANK));
    ck_assert(write_safetensors("adapter/adapter_model.safetensors", factors, count, 3));
}

/* 256 threads make the slots small, so that many matrices span two chunks. */
START_TEST(an_adapter_adds_its_factors_once) {
    int tp = _i ? 4 : 1;
    simulate_gpus(_i ? EIGHT_GPUS : "256MiB");
    write_adapter();
    ldr_weights_free(load_as_planned(text_of("tp=%d", tp), "threads=256"));
    long plain = simulated_count("bytes uploaded@0"), uploads = simulated_count("uploads@0");
    devices_of_load(text_of("tp=%d lora=adapter", tp), "threads=256");
    long factors = MODEL.layers * 2 * RANK * (MODEL.hidden + MODEL.ffn / tp) * (long)sizeof(float);
    ck_assert_int_eq(simulated_count("bytes uploaded@0") - 2 * plain, factors);
    ck_assert_int_le(simulated_count("uploads@0") - 2 * uploads, 2);
    ck_assert_int_eq(simulated_count("pageable bytes"), 0);
}
END_TEST

START_TEST(loads_share_one_pinned_ring) {
    simulate_gpus("256MiB,256MiB");
    devices_of_load("layout=hf", "device=cuda:0");
    devices_of_load("layout=hf", "device=cuda:1 threads=2");
    devices_of_load("layout=raw", "device=cuda:1");
    ck_assert_int_eq(simulated_count("cuMemHostRegister"), 1);
    ck_assert_int_eq(simulated_count("pageable bytes"), 0);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, write_checkpoint, NULL);
    add_simulated_loop_test(tests, a_gpu_is_sent_little_more_than_it_keeps, 6);
    add_simulated_loop_test(tests, an_adapter_adds_its_factors_once, 2);
    add_simulated_test(tests, loads_share_one_pinned_ring);
}
