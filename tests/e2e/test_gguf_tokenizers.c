/* From a model's tokenizer files to GGUF's keys. tests/peers compares the tokens of real text. */
#include "tests/support/gguf.h"
#include "tests/support/model.h"
#include "tests/support/support.h"

#include <string.h>
#include <unistd.h>

#define KEY "tokenizer.ggml."
#define MARK "\xE2\x96\x81"
#define JSON(members) "{" members ", " BYTE_LEVEL_MODEL "}"
#define WITH_MODEL(members) "{" BYTE_LEVEL_STEP ", \"model\": {" members "}}"

enum { ROWS = 6 };
enum { NORMAL = 1, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE };

static gguf_file keys;

static void write_weights(void) {
    ck_assert(write_model("m", &(test_model){1, 4, 2, 1, 2, 6, ROWS, LDR_F16, true, false, 1, 1}));
}

static command_result try_export(void) {
    unlink("m.gguf");
    return run_command("loader export m --format gguf --out m.gguf");
}

/* Gives the warnings. */
static const char *export(void) {
    command_result result = try_export();
    ck_assert_msg(result.status == 0, "%s", result.err);
    return result.err;
}

static void assert_refused(const char *words) {
    command_result result = try_export();
    assert_contains(result.err, words);
    ck_assert(result.status == 1 && !file_exists("m.gguf"));
}

static void assert_texts(const char *key, size_t count, const char *const *texts) {
    gguf_array(&keys, key, GGUF_STRING, count);
    for (size_t i = 0; i < count; i++)
        gguf_string(&keys.keys, texts[i]);
    assert_gguf_has("m.gguf", &keys);
}

static void assert_numbers(const char *key, int type, const void *values) {
    gguf_array(&keys, key, type, ROWS);
    put_bytes(&keys.keys, values, 4L * ROWS);
    assert_gguf_has("m.gguf", &keys);
}

static void assert_number(const char *key, int type, double value) {
    gguf_number(&keys, key, type, value);
    assert_gguf_has("m.gguf", &keys);
}

static void assert_text(const char *key, const char *text) {
    gguf_text(&keys, key, text);
    assert_gguf_has("m.gguf", &keys);
}

#define assert_tokens(...) assert_texts(KEY "tokens", ROWS, (const char *[]){__VA_ARGS__})
#define assert_types(...) assert_numbers(KEY "token_type", GGUF_I32, (int32_t[]){__VA_ARGS__})
#define assert_scores(...) assert_numbers(KEY "scores", GGUF_F32, (float[]){__VA_ARGS__})

START_TEST(byte_level_in_each_spelling) {
    static const char *const spellings[] = {
        BYTE_LEVEL_TOKENIZER, "\xEF\xBB\xBF" BYTE_LEVEL_TOKENIZER,
        "{\r\n\t\"model\":{\"merges\":[\"\\u0061 b\"],\r\n\"vocab\":{\"a\\u0062\" : 2 ,\"b\":1,"
        "\"a\":0}}," BYTE_LEVEL_STEP ",\"added_tokens\":[{\"content\":\"<|end|>\",\"id\":3}]}"};
    write_text("m/tokenizer.json", spellings[_i]);
    write_text("m/tokenizer_config.json", "{\"eos_token\": {\"content\": \"<|end|>\"}}");
    export();
    assert_text(KEY "model", "gpt2");
    assert_text(KEY "pre", "gpt-2");
    assert_tokens("a", "b", "ab", "<|end|>", "[PAD4]", "[PAD5]");
    assert_types(NORMAL, NORMAL, NORMAL, CONTROL, UNUSED, UNUSED);
    assert_texts(KEY "merges", 1, (const char *[]){"a b"});
    assert_number(KEY "eos_token_id", GGUF_U32, 3);
    assert_number(KEY "add_bos_token", GGUF_BOOL, false);
}
END_TEST

START_TEST(the_post_processor_gives_the_first_token) {
    write_text("m/tokenizer.json",
               JSON(BYTE_LEVEL_STEP ", \"post_processor\": {\"single\": "
                                    "[{\"SpecialToken\": {\"id\": \"b\"}}, {\"Sequence\": {}}]}"));
    export();
    assert_number(KEY "bos_token_id", GGUF_U32, 1);
    assert_number(KEY "add_bos_token", GGUF_BOOL, true);
}
END_TEST

START_TEST(a_text_belongs_to_one_token) {
    write_text("m/tokenizer.json",
               JSON(BYTE_LEVEL_STEP ", \"added_tokens\": [{\"id\": 5, \"content\": \"ab\"}]"));
    export();
    assert_tokens("a", "b", "[PAD2]", "[PAD3]", "[PAD4]", "ab");
}
END_TEST

/* Each piece has its text, perhaps a score, and perhaps a type. */
#define PIECES                       \
    "\x0A\x09\x0A\x05<unk>\x18\x02"  \
    "\x0A\x07\x0A\x03<s>\x18\x03"    \
    "\x0A\x0A\x0A\x06<0x0A>\x18\x06" \
    "\x0A\x0B\x0A\x04" MARK "a\x15\0\0\x20\xC0"
#define TRAINER(algorithm) "\x12\x02\x18" algorithm
#define NORMALISER(adds_space) "\x1A\x04\x18" adds_space "\x20\0"
#define WRITE_PIECES(literal) write_bytes("m/tokenizer.model", (literal), sizeof(literal) - 1)

START_TEST(sentencepiece_s_own_file) {
    WRITE_PIECES(PIECES TRAINER("\2") NORMALISER("\0"));
    write_text("m/added_tokens.json", "{\"" MARK MARK "\": 4, \"<|image|>\": 6}");
    write_text("m/special_tokens_map.json", "{\"bos_token\": \"<s>\", \"unk_token\": \"<unk>\"}");
    assert_contains(export(), "<|image|> is left out");
    assert_text(KEY "model", "llama");
    assert_tokens("<unk>", "<s>", "<0x0A>", (MARK "a"), "  ", "[PAD5]");
    assert_types(UNKNOWN, CONTROL, BYTE, NORMAL, USER_DEFINED, UNUSED);
    assert_scores(0, 0, 0, -2.5F, -1000, -10000);
    assert_number(KEY "add_space_prefix", GGUF_BOOL, false);
    assert_number(KEY "bos_token_id", GGUF_U32, 1);
    assert_number(KEY "unknown_token_id", GGUF_U32, 0);
    assert_number(KEY "add_bos_token", GGUF_BOOL, true);
}
END_TEST

START_TEST(a_converted_sentencepiece_gets_scores_from_its_merges) {
    write_text("m/tokenizer.json",
               "{\"pre_tokenizer\": {\"type\": \"Metaspace\", \"replacement\": \"" MARK "\"},"
               "\"model\": {\"type\": \"BPE\", \"byte_fallback\": true, \"unk_token\": \"?\","
               "\"vocab\": {\"?\": 0, \"<0x0A>\": 1, \"a\": 2, \"b\": 3, \"ab\": 4, \"ba\": 5},"
               "\"merges\": [\"x y\", \"b a\", \"a b\"]}}");
    export();
    assert_types(UNKNOWN, BYTE, NORMAL, NORMAL, NORMAL, NORMAL);
    assert_scores(-1e9F, -1e9F, -1e9F, -1e9F, -2, -1);
    assert_number(KEY "add_space_prefix", GGUF_BOOL, true);
}
END_TEST

START_TEST(chat_templates_from_each_place) {
    write_text("m/tokenizer.json", BYTE_LEVEL_TOKENIZER);
    write_text("m/tokenizer_config.json", "{\"chat_template\": \"one\"}");
    export();
    assert_text("tokenizer.chat_template", "one");
    write_text("m/tokenizer_config.json",
               "{\"chat_template\": [{\"name\": \"rag\", \"template\": \"two\"},"
               "{\"name\": \"default\", \"template\": \"three\"}]}");
    export();
    assert_text("tokenizer.chat_template", "three");
    assert_text("tokenizer.chat_template.rag", "two");
    assert_texts("tokenizer.chat_templates", 1, (const char *[]){"rag"});
    write_text("m/chat_template.jinja", "\xEF\xBB\xBF<s>\r\nfour\r");
    write_text("m/additional_chat_templates/tool_use.jinja", "five");
    export();
    assert_text("tokenizer.chat_template", "<s>\nfour\n");
    assert_text("tokenizer.chat_template.tool_use", "five");
    write_bytes("m/chat_template.jinja", "<\0s\0", 4);
    assert_refused("chat_template.jinja is not UTF-8 at byte 1");
    write_text("m/chat_template.jinja", "");
    assert_refused("chat_template.jinja is empty");
}
END_TEST

START_TEST(what_would_split_text_differently_is_refused) {
    static const char *const cases[][2] = {
        {JSON("\"pre_tokenizer\": {\"type\": \"ByteLevel\", \"add_prefix_space\": true}"),
         "pre_tokenizer whose name in llama.cpp is not known"},
        {JSON("\"pre_tokenizer\": {\"pretokenizers\": [{\"type\": \"Split\", \"behavior\": "
              "\"Isolated\", \"pattern\": {\"Regex\": \"x\"}}, {\"type\": \"ByteLevel\", "
              "\"use_regex\": false}]}"),
         "pre_tokenizer whose name in llama.cpp is not known"},
        {JSON(BYTE_LEVEL_STEP ", \"normalizer\": {\"type\": \"Lowercase\"}"), "Lowercase"},
        {JSON(BYTE_LEVEL_STEP ", \"post_processor\": {\"cls\": []}"), "post_processor"},
        {WITH_MODEL("\"type\": \"WordPiece\""), "WordPiece"},
        {"{" BYTE_LEVEL_MODEL "}", "neither a ByteLevel pre_tokenizer"},
        {WITH_MODEL("\"vocab\": {\"a\": 6}"), "the token 6, and the model's embedding has 6 rows"},
        {WITH_MODEL("\"vocab\": {\"a\": 0}"), "no merges"},
        {WITH_MODEL("\"vocab\": {\"a\": 0}, \"merges\": [\"a\"]"), "malformed"},
        {WITH_MODEL("\"vocab\": {\"\xE9\": 0}"), "not UTF-8"},
        {"{" BYTE_LEVEL_STEP ", \"model\": {\"vocab\": {\"a", "truncated"},
        {BYTE_LEVEL_TOKENIZER "}", "malformed"},
        {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
    };
    assert_refused("the tokenizer is missing");
    WRITE_PIECES(PIECES TRAINER("\1"));
    assert_refused("tokenizer.model is a unigram model");
    WRITE_PIECES(PIECES);
    assert_refused("tokenizer.model is truncated");
    ck_assert(unlink("m/tokenizer.model") == 0);
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        write_text("m/tokenizer.json", cases[i][0]);
        assert_refused(cases[i][1]);
    }
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, write_weights, NULL);
    tcase_add_loop_test(tests, byte_level_in_each_spelling, 0, 3);
    tcase_add_test(tests, the_post_processor_gives_the_first_token);
    tcase_add_test(tests, a_text_belongs_to_one_token);
    tcase_add_test(tests, sentencepiece_s_own_file);
    tcase_add_test(tests, a_converted_sentencepiece_gets_scores_from_its_merges);
    tcase_add_test(tests, chat_templates_from_each_place);
    tcase_add_test(tests, what_would_split_text_differently_is_refused);
}
