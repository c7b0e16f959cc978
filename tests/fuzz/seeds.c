/* Writes valid inputs for the fuzzers into the current folder: files in file/, and folders. */
#include "host/base/error.h"
#include "tests/fuzz/quantised_seeds.h"
#include "tests/support/model.h"
#include "tests/support/pickles.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

static void require(bool succeeded) {
    if (succeeded)
        return;
    perror("cannot write a seed");
    exit(EXIT_FAILURE);
}

static void write_file(const char *path, const char *bytes, size_t size) {
    FILE *file = fopen(path, "wb");
    require(file && fwrite(bytes, size, 1, file) == 1 && fclose(file) == 0);
}

#define WRITE(path, literal) write_file((path), (literal), sizeof(literal) - 1)

static void write_torch(const char *path, int flags) {
    torch_writer writer = {0};
    byte_buffer *out = &writer.object;
    PUT(out, "}q\0(U\5epochK\3U\4selfh\0K\7(Nctorch._utils\n_rebuild_parameter\n");
    pickle_matrix(&writer, 4, 3, NULL);
    PUT(out, "\x89}\x87Rq\1lU\12state_dictccollections\nOrderedDict\n)R(U\1w");
    pickle_view(&writer, (test_view){0, 1, 3, {2, 2, 2}, {1, 4, 2}});
    PUT(out, "U\1xctorch._tensor\n_rebuild_from_type_v2\n(ctorch._utils\n_rebuild_tensor_v3\nN("
             "(U\7storagectorch.storage\nUntypedStorage\nU\0010U\3cpuK\x30(NK\0K\x10ttQ"
             "K\0K\2K\3\x86K\3K\1\x86\x89}ctorch\nfloat4_e2m1fn_x2\nt}tRU\1yh\1uu");
    save_torch(&writer, path, flags);
}

static void write_files(void) {
    static const test_tensor tensors[] = {{"a", LDR_BF16, 2, {2, 3}, NULL},
                                          {"b", LDR_F32, 0, {0}, NULL},
                                          {"c", LDR_F16, 1, {0}, NULL}};
    require(mkdir("file", 0777) == 0);
    require(write_safetensors("file/a.safetensors", tensors, LDR_COUNT(tensors), 1));
    write_torch("file/zip", TORCH_NO_CRC);
    write_torch("file/zip64", TORCH_ZIP64);
    write_torch("file/deflated", TORCH_DEFLATED | TORCH_NO_CRC);
    write_torch("file/legacy", TORCH_LEGACY);
    WRITE("file/protocol0", "(dp0\nVk\\u00e9\np1\n(lI01\naF0.5\naL7L\naS'\\x41'\nag1\naPid\nas.");
    WRITE("file/protocol4",
          "(\x8C\1m\x8C\1C\x93\x94)}\x92}bC\1x\x8F(K\1\x90(\x91G\0\0\0\0\0\0\0\0t.");
}

static void write_adapter(void) {
#define KEY(name) "base_model.model.model." name
    static const test_tensor tensors[] = {
        {KEY("layers.0.self_attn.q_proj.lora_A.weight"), LDR_F32, 2, {2, 4}, NULL},
        {KEY("layers.0.self_attn.q_proj.lora_B.weight"), LDR_F32, 2, {4, 2}, NULL},
        {KEY("layers.0.self_attn.q_proj.lora_magnitude_vector"), LDR_F32, 1, {4}, NULL},
        {KEY("embed_tokens.lora_embedding_A"), LDR_F16, 2, {1, 5}, NULL},
        {KEY("embed_tokens.lora_embedding_B"), LDR_F16, 2, {4, 1}, NULL},
        {KEY("embed_tokens.lora_magnitude_vector"), LDR_F16, 1, {4}, NULL},
        {KEY("norm.weight"), LDR_F16, 1, {4}, NULL},
    };
    require(write_safetensors("adapted/adapter_model.safetensors", tensors, LDR_COUNT(tensors), 1));
    WRITE("adapted/adapter_config.json",
          "{\"peft_type\":\"LORA\",\"r\":2,\"lora_alpha\":3,\"use_dora\":true,\"use_rslora\":false,"
          "\"init_lora_weights\":\"gaussian\",\"bias\":\"all\",\"modules_to_save\":[\"norm\"],"
          "\"target_modules\":[\"q_proj\",\"model.embed_tokens\"],\"exclude_modules\":\".*k_proj\","
          "\"layers_to_transform\":[0],\"layers_pattern\":[\"layers\"],"
          "\"rank_pattern\":{\"embed_.*\":1},\"alpha_pattern\":{\"\\\\d\\\\..*q_proj\":0.5}}");
}

/* Two files that make one, with a tensor of Q8_0 in each. */
static void write_gguf_parts(void) {
#define LONG(byte) byte "\0\0\0\0\0\0\0"
#define PART(number, name)                                                                     \
    "GGUF\3\0\0\0" LONG("\1") LONG("\3")                                                       \
        LONG("\10") "split.no\2\0\0\0" number "\0" LONG("\13") "split.count\2\0\0\0\2\0" LONG( \
            "\23") "split.tensors.count\5\0\0\0\2\0\0\0" LONG("\1") name                       \
        "\1\0\0\0" LONG("\40") "\10\0\0\0" LONG(                                               \
            "\0") "the padding, and then one block of thirty-four bytes, and a few more."
    require(mkdir("parts", 0777) == 0);
    WRITE("parts/m-00001-of-00002.gguf", PART("\0", "a"));
    WRITE("parts/m-00002-of-00002.gguf", PART("\1", "b"));
}

int main(void) {
    test_model model = {2, 4, 2, 2, 2, 6, 5, LDR_F16, false, true, 2, 1};
    write_files();
    require(write_model("sharded", &model));
    model = (test_model){1, 4, 2, 1, 2, 6, 5, LDR_BF16, true, false, 1, 1};
    require(write_model("tied", &model) && write_model("adapted", &model));
    write_adapter();
    write_gguf_parts();
    require(write_quantised_seeds());
    require(mkdir("zero2", 0777) == 0 && mkdir("zero3", 0777) == 0 && mkdir("slices", 0777) == 0);
    save_zero("zero2", 2, 2, TORCH_LEGACY);
    save_zero("zero3", 3, 2, TORCH_LEGACY);
    write_torch("slices/consolidated.00.pth", TORCH_LEGACY);
    write_torch("slices/consolidated.01.pth", TORCH_NO_CRC);
    return EXIT_SUCCESS;
}
