/* tokenizer.json. Its tokens and merges are walked in place: as a tree, those of a large
 * vocabulary would take hundreds of megabytes. */
#include "host/base/map.h"
#include "host/base/text.h"
#include "host/formats/gguf/tokenizer.h"
#include "host/formats/json_text.h"
#include "host/formats/limits.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>

/* ---- Walking ---- */

typedef struct walker {
    const char *start, *next, *end;
    ldr_characters text; /* the strings that were read since it was emptied */
    ldr_error *error;
} walker;

static bool take(walker *in, char wanted) {
    in->next += strspn(in->next, " \t\r\n");
    if (*in->next != wanted)
        return false;
    in->next++;
    return true;
}

static ldr_status malformed(const walker *in) {
    return ldr_fail(in->error, LDR_ERROR_MODEL, "is truncated or malformed at byte %zu",
                    (size_t)(in->next - in->start));
}

static ldr_status expect(walker *in, char wanted) {
    return take(in, wanted) ? LDR_OK : malformed(in);
}

/* With a NULL `value`, it only passes over it. */
static ldr_status read_value(walker *in, json_t **value) {
    size_t values;
    in->next += strspn(in->next, " \t\r\n");
    const char *end = *in->next && strchr("\"[{", *in->next)
                          ? ldr_json_value_end(in->next, in->end, &values)
                          : in->next + (values = strcspn(in->next, ",]}"));
    if (value && values > LDR_MAX_JSON_VALUES)
        return malformed(in);
    if (value) {
        errno = 0;
        *value =
            json_loadb(in->next, (size_t)(end - in->next), JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
        /* jansson may go on without a part of a string when an allocation fails. */
        if (errno == ENOMEM) {
            json_decref(*value);
            return ldr_out_of_memory(in->error);
        }
        if (!*value)
            return malformed(in);
    }
    in->next = end;
    return LDR_OK;
}

static ldr_status append_string(walker *in) {
    LDR_TRY(expect(in, '"'));
    const char *text = in->next;
    size_t length = strcspn(text, "\"\\");
    json_t *escaped = NULL;
    if (text[length] == '"') {
        in->next += length + 1;
    } else {
        in->next--;
        LDR_TRY(read_value(in, &escaped));
        text = json_string_value(escaped);
        length = json_string_length(escaped);
    }
    bool added = ldr_characters_add(&in->text, text, length);
    json_decref(escaped);
    return added ? LDR_OK : ldr_out_of_memory(in->error);
}

typedef ldr_status visit_fn(walker *in, void *context);

/* Visits each item of a list, or each value of an object, with its key in in->text. */
static ldr_status walk(walker *in, const char brackets[2], visit_fn *visit, void *context) {
    LDR_TRY(expect(in, brackets[0]));
    if (take(in, brackets[1]))
        return LDR_OK;
    do {
        in->text.count = 0;
        if (brackets[0] == '{') {
            LDR_TRY(append_string(in));
            LDR_TRY(expect(in, ':'));
        }
        LDR_TRY(visit(in, context));
    } while (take(in, ','));
    return expect(in, brackets[1]);
}

static ldr_status walk_file(const char *text, size_t size, visit_fn *visit, void *context,
                            ldr_error *error) {
    walker in = {text, text, text + size, .error = error};
    ldr_status status = walk(&in, "{}", visit, context);
    if (status == LDR_OK)
        status = expect(&in, '\0');
    free(in.text.items);
    return status;
}

/* ---- The outline ---- */

static ldr_status keep_setting(walker *in, void *object) {
    json_t *value;
    if (ldr_equal(in->text.items, "vocab") || ldr_equal(in->text.items, "merges"))
        return read_value(in, NULL);
    LDR_TRY(read_value(in, &value));
    return json_object_set_new_nocheck(object, in->text.items, value) == 0
               ? LDR_OK
               : ldr_out_of_memory(in->error);
}

static ldr_status keep_part(walker *in, void *outline) {
    return ldr_equal(in->text.items, "model")
               ? walk(in, "{}", keep_setting, json_object_get(outline, "model"))
               : keep_setting(in, outline);
}

ldr_status ldr_read_tokenizer_outline(const char *text, size_t size, json_t **outline,
                                      ldr_error *error) {
    *outline = json_pack("{s:{}}", "model");
    return *outline ? walk_file(text, size, keep_part, *outline, error) : ldr_out_of_memory(error);
}

const json_t *ldr_tokenizer_step(const json_t *part, size_t index) {
    static const char *const lists[] = {"normalizers", "pretokenizers", "processors"};
    for (size_t i = 0; i < LDR_COUNT(lists); i++)
        if (json_is_array(json_object_get(part, lists[i])))
            return json_array_get(json_object_get(part, lists[i]), index);
    return index == 0 && json_is_object(part) ? part : NULL;
}

static const char *text_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static bool is_a(const json_t *step, const char *type) {
    return ldr_equal(text_at(step, "type"), type);
}

static bool is_on(const json_t *step, const char *key) {
    return json_is_true(json_object_get(step, key));
}

bool ldr_tokenizer_is_byte_level(const json_t *outline) {
    const json_t *part = json_object_get(outline, "pre_tokenizer"), *step;
    for (size_t i = 0; (step = ldr_tokenizer_step(part, i)); i++)
        if (is_a(step, "ByteLevel"))
            return true;
    return false;
}

/* ---- How text is split before it is merged ---- */

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define WORDS CONTRACTION "|" LEAD "\\p{L}+|"
#define CASED(after) LEAD UPPER "*" LOWER "+" after "|" LEAD UPPER "+" LOWER "*" after "|"
#define REST(after) "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n" after "]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

/* llama.cpp has the patterns built in, and a file names one. */
static const struct splitter {
    const char *name, *pattern;
    bool ignores_merges; /* where a whole word is a token */
} splitters[] = {
    {"llama-bpe", WORDS "\\p{N}{1,3}" REST(""), true},
    {"dbrx", WORDS "\\p{N}{1,3}" REST(""), false},
    {"qwen2", WORDS "\\p{N}" REST(""), false},
    {"tekken", CASED("") "\\p{N}" REST("/"), true},
    {"gpt-4o", CASED(CONTRACTION "?") "\\p{N}{1,3}" REST("/"), false},
};

static bool keeps_matches_apart(const json_t *split) {
    return ldr_equal(text_at(split, "behavior"), is_on(split, "invert") ? "Removed" : "Isolated");
}

static const char *name_splitter(const json_t *steps, bool ignores_merges) {
    const json_t *first = ldr_tokenizer_step(steps, 0), *second = ldr_tokenizer_step(steps, 1);
    const json_t *last = second ? second : first;
    if (ldr_tokenizer_step(steps, 2) || !is_a(last, "ByteLevel") || is_on(last, "add_prefix_space"))
        return NULL;
    if (!json_is_false(json_object_get(last, "use_regex")))
        return ignores_merges                                               ? NULL
               : !second                                                    ? "gpt-2"
               : is_a(first, "Digits") && is_on(first, "individual_digits") ? "smollm"
                                                                            : NULL;
    for (size_t i = 0; i < LDR_COUNT(splitters); i++)
        if (is_a(first, "Split") && keeps_matches_apart(first) &&
            ldr_equal(text_at(json_object_get(first, "pattern"), "Regex"), splitters[i].pattern) &&
            splitters[i].ignores_merges == ignores_merges)
            return splitters[i].name;
    return NULL;
}

static bool is_on_spaces(const json_t *step) {
    return ldr_equal(text_at(json_object_get(step, "pattern"), "String"), " ");
}

/* A converted SentencePiece model marks spaces in its normaliser or in its pre-tokenizer. */
static bool follow_space_marks(const json_t *steps, bool marked, ldr_vocabulary *vocabulary) {
    const json_t *step = ldr_tokenizer_step(steps, 0);
    if (!step || ldr_tokenizer_step(steps, 1))
        return marked && !step;
    if (!is_a(step, "Metaspace"))
        return marked && is_a(step, "Split") && is_on_spaces(step);
    vocabulary->adds_space |= !ldr_equal(text_at(step, "prepend_scheme"), "never") &&
                              !json_is_false(json_object_get(step, "add_prefix_space"));
    return ldr_equal(text_at(step, "replacement"), LDR_SPACE_MARK);
}

static ldr_status follow_outline(const json_t *outline, ldr_vocabulary *vocabulary,
                                 ldr_error *error) {
    const json_t *model = json_object_get(outline, "model"), *step;
    const json_t *steps = json_object_get(outline, "pre_tokenizer");
    bool byte_level = ldr_tokenizer_is_byte_level(outline), marked = false;
    if (!is_a(model, "BPE") && !is_a(model, ""))
        return ldr_fail(error, LDR_ERROR_MODEL, "has a model of the type \"%s\"; expected BPE",
                        text_at(model, "type"));
    if (*text_at(model, "end_of_word_suffix") || *text_at(model, "continuing_subword_prefix"))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "marks the parts of words, which llama.cpp does not");
    if (!byte_level && !is_on(model, "byte_fallback"))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "has neither a ByteLevel pre_tokenizer nor SentencePiece's byte_fallback");
    for (size_t i = 0; (step = ldr_tokenizer_step(json_object_get(outline, "normalizer"), i));
         i++) {
        if (is_a(step, "NFC"))
            vocabulary->normaliser = "NFC";
        else if (!byte_level && is_a(step, "Prepend") &&
                 ldr_equal(text_at(step, "prepend"), LDR_SPACE_MARK))
            vocabulary->adds_space = true;
        else if (!byte_level && is_a(step, "Replace") && is_on_spaces(step) &&
                 ldr_equal(text_at(step, "content"), LDR_SPACE_MARK))
            marked = true;
        else
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "has the normalizer %s, which llama.cpp would not apply",
                            text_at(step, "type"));
    }
    if (byte_level ? !(vocabulary->splitter = name_splitter(steps, is_on(model, "ignore_merges")))
                   : !follow_space_marks(steps, marked, vocabulary))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "has a pre_tokenizer whose name in llama.cpp is not known, so text would "
                        "be split differently there");
    return LDR_OK;
}

/* ---- Tokens and merges ---- */

typedef struct model_reader {
    ldr_vocabulary *vocabulary;
    const char *unknown, *wanted; /* the unknown token, and the member that this pass reads */
    ldr_map by_text;
    size_t tokens;
} model_reader;

static ldr_status add_token(walker *in, void *context) {
    model_reader *self = context;
    ldr_vocabulary *vocabulary = self->vocabulary;
    char *end;
    long long id = strtoll(in->next, &end, 10);
    if (end == in->next)
        return malformed(in);
    in->next = end;
    self->tokens++;
    ldr_token token = {in->text.items, in->text.count, -1e9F, LDR_TOKEN_NORMAL};
    if (!vocabulary->splitter && fnmatch("<0x[0-9A-F][0-9A-F]>", token.text, 0) == 0)
        token.type = LDR_TOKEN_BYTE;
    else if (!vocabulary->splitter && ldr_equal(token.text, self->unknown))
        token.type = LDR_TOKEN_UNKNOWN;
    LDR_TRY(ldr_vocabulary_set(vocabulary, id, token, in->error));
    ldr_token *kept = &vocabulary->tokens[id];
    return vocabulary->splitter || ldr_map_put(&self->by_text, kept->text, 0, kept)
               ? LDR_OK
               : ldr_out_of_memory(in->error);
}

/* A merge is "a b" or ["a", "b"]. SentencePiece has none: it joins first the pair whose token has
 * the highest score. So a token's score is minus the rank of the first merge that makes it. */
static ldr_status add_merge(walker *in, void *context) {
    model_reader *self = context;
    ldr_vocabulary *vocabulary = self->vocabulary;
    bool is_pair = take(in, '[');
    LDR_TRY(append_string(in));
    if (is_pair) {
        if (!ldr_characters_add(&in->text, " ", 1))
            return ldr_out_of_memory(in->error);
        LDR_TRY(expect(in, ','));
        LDR_TRY(append_string(in));
        LDR_TRY(expect(in, ']'));
    }
    char *space = strchr(in->text.items, ' ');
    float score = -(float)vocabulary->merge_count++;
    if (vocabulary->splitter && (!space || strchr(space + 1, ' ')))
        return malformed(in);
    if (vocabulary->splitter) {
        ldr_gguf_put_string(&vocabulary->merges, in->text.items, in->text.count);
    } else if (space) {
        memmove(space, space + 1, strlen(space));
        ldr_token *made = ldr_map_get(&self->by_text, in->text.items, 0);
        if (made && made->score < score)
            made->score = score;
    }
    return LDR_OK;
}

static ldr_status read_member(walker *in, void *context) {
    const model_reader *self = context;
    if (!ldr_equal(in->text.items, self->wanted))
        return read_value(in, NULL);
    return ldr_equal(self->wanted, "vocab") ? walk(in, "{}", add_token, context)
                                            : walk(in, "[]", add_merge, context);
}

static ldr_status read_model(walker *in, void *context) {
    return ldr_equal(in->text.items, "model") ? walk(in, "{}", read_member, context)
                                              : read_value(in, NULL);
}

ldr_status ldr_read_tokenizer_json(const char *text, size_t size, const json_t *outline,
                                   ldr_vocabulary *vocabulary, ldr_error *error) {
    LDR_TRY(follow_outline(outline, vocabulary, error));
    model_reader self = {vocabulary, text_at(json_object_get(outline, "model"), "unk_token"),
                         .wanted = "vocab"};
    ldr_status status = walk_file(text, size, read_model, &self, error);
    self.wanted = "merges";
    if (status == LDR_OK)
        status = walk_file(text, size, read_model, &self, error);
    ldr_map_free(&self.by_text);
    if (status == LDR_OK &&
        (self.tokens == 0 || (vocabulary->splitter && !vocabulary->merge_count)))
        return ldr_fail(error, LDR_ERROR_MODEL, "has no tokens or no merges");
    return status;
}
