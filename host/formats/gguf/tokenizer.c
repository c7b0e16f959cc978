#include "host/formats/gguf/tokenizer.h"

#include "host/base/checked.h"
#include "host/base/map.h"
#include "host/base/text.h"
#include "host/formats/identify.h"
#include "host/formats/json_text.h"
#include "host/formats/limits.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

#define KEY "tokenizer.ggml."
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"
#define WIDE_BAR "\xEF\xBD\x9C"

/* For a folder that cannot be listed. */
static const char *const usual_names[] = {
    "tokenizer.json",          "tokenizer.model",     "tokenizer_config.json", "added_tokens.json",
    "special_tokens_map.json", "chat_template.jinja", "chat_template.json",    NULL};

typedef struct converter {
    const ldr_tokenizer_job *job;
    const char *folder;
    ldr_vocabulary vocabulary;
    ldr_map by_text;
    json_t *outline, *settings, *added, *special, *processor; /* each may be NULL */
    json_t *templates;                                        /* by name */
    ldr_gguf_builder *out;
    ldr_error *error;
} converter;

ldr_status ldr_vocabulary_set(ldr_vocabulary *vocabulary, int64_t id, ldr_token token,
                              ldr_error *error) {
    if (id < 0 || (uint64_t)id >= vocabulary->count)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "has the token %lld, and the model's embedding has %zu rows. Do they "
                        "belong together?",
                        (long long)id, vocabulary->count);
    token.text = ldr_arena_text(&vocabulary->arena, token.text, token.length);
    vocabulary->tokens[id] = token;
    return token.text ? LDR_OK : ldr_out_of_memory(error);
}

/* ---- The files ---- */

/* *path is NULL if the folder has no such file. */
static ldr_status find(converter *self, const char *name, const char **path) {
    *path = ldr_path_join(&self->vocabulary.arena, self->folder, name);
    if (!*path)
        return ldr_out_of_memory(self->error);
    if (!ldr_files_exists(self->job->files, *path))
        *path = NULL;
    return LDR_OK;
}

static ldr_status read_object(converter *self, const char *name, json_t **object) {
    const char *path;
    LDR_TRY(find(self, name, &path));
    return path ? ldr_json_read_object(self->job->files, path, object, self->error) : LDR_OK;
}

static ldr_status blame(const converter *self, const char *path, ldr_status status) {
    if (status == LDR_ERROR_MODEL)
        ldr_error_prepend(self->error, "the tokenizer cannot be written as GGUF: %s ", path);
    return status;
}

/* The caller frees *bytes. */
static ldr_status read_whole(converter *self, const char *path, char **bytes, size_t *size) {
    ldr_source *source;
    LDR_TRY(ldr_files_open(self->job->files, path, &source, self->error));
    if (!ldr_ends_with(path, ".jinja") || source->size == 0) /* a template may start like HTML */
        LDR_TRY(ldr_check_download(source, self->error));
    *size = source->size;
    return ldr_source_read_all(source, LDR_MAX_HEADER_BYTES, bytes, self->error);
}

static ldr_status read_text(converter *self, const char *path, char **text, size_t *size) {
    LDR_TRY(read_whole(self, path, text, size));
    size_t sound = ldr_gguf_sound_text(*text, *size);
    if (sound < *size)
        return ldr_fail(self->error, LDR_ERROR_MODEL,
                        "%s is not UTF-8 at byte %zu. Save it as UTF-8, or download it again", path,
                        sound);
    if (ldr_starts_with(*text, BYTE_ORDER_MARK)) {
        *size -= strlen(BYTE_ORDER_MARK);
        memmove(*text, *text + strlen(BYTE_ORDER_MARK), *size + 1);
    }
    return LDR_OK;
}

/* SentencePiece's own file has the true scores, so it comes before a conversion of it. */
static ldr_status read_vocabulary(converter *self, const char *json, const char *pieces) {
    char *text = NULL;
    size_t size = 0;
    ldr_status status = json ? read_text(self, json, &text, &size) : LDR_OK;
    if (status == LDR_OK && json)
        status =
            blame(self, json, ldr_read_tokenizer_outline(text, size, &self->outline, self->error));
    if (ldr_tokenizer_is_byte_level(self->outline))
        pieces = NULL;
    if (status == LDR_OK && !pieces)
        status = blame(
            self, json,
            ldr_read_tokenizer_json(text, size, self->outline, &self->vocabulary, self->error));
    free(text);
    if (status != LDR_OK || !pieces)
        return status;
    text = NULL;
    status = read_whole(self, pieces, &text, &size);
    if (status == LDR_OK)
        status =
            blame(self, pieces, ldr_read_sentencepiece(text, size, &self->vocabulary, self->error));
    free(text);
    return status;
}

/* ---- Added tokens ---- */

/* Many files leave their chat markers unmarked, and llama.cpp would print those. */
static bool looks_special(const char *text) {
    static const char *const patterns[] = {
        "<|*|>",    "<" WIDE_BAR "*" WIDE_BAR ">", "<unused*>", "<pad>", "<mask>", "<2mass>",
        "\\[@BOS@]"};
    for (size_t i = 0; i < LDR_COUNT(patterns); i++)
        if (fnmatch(patterns[i], text, 0) == 0)
            return true;
    return false;
}

/* llama.cpp looks for these in the text as it is written, before spaces are marked. */
static void unmark_spaces(ldr_token *token) {
    char *text = (char *)token->text;
    for (char *mark; (mark = strstr(text, LDR_SPACE_MARK));
         token->length -= strlen(LDR_SPACE_MARK) - 1) {
        *mark = ' ';
        memmove(mark + 1, mark + strlen(LDR_SPACE_MARK), strlen(mark + strlen(LDR_SPACE_MARK)) + 1);
    }
}

static ldr_status add_token(converter *self, int64_t id, const char *text, const json_t *flags,
                            const char **stripping) {
    ldr_vocabulary *vocabulary = &self->vocabulary;
    if (!text)
        return ldr_fail(self->error, LDR_ERROR_MODEL, "has an added token with no content");
    bool special = json_is_true(json_object_get(flags, "special")) || looks_special(text);
    /* A text model may keep the marker for images, and have no row for it. */
    if (special && id >= (int64_t)vocabulary->count && !vocabulary->splitter) {
        ldr_warn(self->job->warnings, "the token %s is left out: the embedding has no row for it",
                 text);
        return LDR_OK;
    }
    if (json_is_true(json_object_get(flags, "lstrip")) ||
        json_is_true(json_object_get(flags, "rstrip")))
        *stripping = text;
    ldr_token token = {text, strlen(text), -1000,
                       special ? LDR_TOKEN_CONTROL : LDR_TOKEN_USER_DEFINED};
    LDR_TRY(ldr_vocabulary_set(vocabulary, id, token, self->error));
    if (!special)
        unmark_spaces(&vocabulary->tokens[id]);
    return LDR_OK;
}

static int64_t id_in(const json_t *value) {
    return json_is_integer(value) ? json_integer_value(value) : -1;
}

static const char *content_of(const json_t *token) {
    return json_string_value(json_is_object(token) ? json_object_get(token, "content") : token);
}

static ldr_status add_tokens(converter *self) {
    const json_t *listed = json_object_get(self->outline, "added_tokens");
    const char *key, *stripping = NULL;
    json_t *value;
    json_object_foreach(self->added, key, value) {
        LDR_TRY(add_token(self, id_in(value), key, NULL, &stripping));
    }
    json_object_foreach(json_object_get(self->settings, "added_tokens_decoder"), key, value) {
        LDR_TRY(
            add_token(self, ldr_numbered_name(key, "", ""), content_of(value), value, &stripping));
    }
    for (size_t i = 0; (value = json_array_get(listed, i)); i++)
        LDR_TRY(add_token(self, id_in(json_object_get(value, "id")), content_of(value), value,
                          &stripping));
    if (stripping)
        ldr_warn(self->job->warnings,
                 "tokens such as %s take in the spaces beside them, which GGUF cannot state",
                 stripping);
    return LDR_OK;
}

/* llama.cpp aborts on a text that two tokens have. The later one is the added one, and wins. */
static ldr_status index_tokens(converter *self) {
    for (size_t id = self->vocabulary.count; id-- > 0;) {
        ldr_token *token = &self->vocabulary.tokens[id];
        if (!token->text || strlen(token->text) < token->length)
            continue;
        if (ldr_map_get(&self->by_text, token->text, 0))
            token->text = NULL;
        else if (!ldr_map_put(&self->by_text, token->text, 0, token))
            return ldr_out_of_memory(self->error);
    }
    return LDR_OK;
}

/* ---- The keys ---- */

static void put_text(ldr_gguf_builder *out, const char *key, const char *text) {
    ldr_gguf_put_key(out, key, LDR_GGUF_STRING);
    ldr_gguf_put_string(out, text, strlen(text));
}

static void put_vocabulary(const ldr_vocabulary *vocabulary, ldr_gguf_builder *out) {
    const ldr_token *tokens = vocabulary->tokens;
    put_text(out, KEY "model", vocabulary->splitter ? "gpt2" : "llama");
    put_text(out, KEY "pre", vocabulary->splitter ? vocabulary->splitter : "default");
    ldr_gguf_put_array(out, KEY "tokens", LDR_GGUF_STRING, vocabulary->count);
    for (size_t i = 0; i < vocabulary->count; i++) {
        char filler[32];
        if (tokens[i].text)
            ldr_gguf_put_string(out, tokens[i].text, tokens[i].length);
        else
            ldr_gguf_put_string(out, filler,
                                (size_t)snprintf(filler, sizeof filler, "[PAD%zu]", i));
    }
    ldr_gguf_put_array(out, KEY "token_type", LDR_GGUF_I32, vocabulary->count);
    for (size_t i = 0; i < vocabulary->count; i++)
        ldr_gguf_put_number(out, tokens[i].text ? tokens[i].type : LDR_TOKEN_UNUSED, 4);
    if (vocabulary->splitter) {
        ldr_gguf_put_array(out, KEY "merges", LDR_GGUF_STRING, vocabulary->merge_count);
        ldr_gguf_put_bytes(out, vocabulary->merges.bytes.items, vocabulary->merges.bytes.count);
        out->failed |= vocabulary->merges.failed;
        return;
    }
    ldr_gguf_put_array(out, KEY "scores", LDR_GGUF_F32, vocabulary->count);
    for (size_t i = 0; i < vocabulary->count; i++)
        ldr_gguf_put_real(out, tokens[i].text ? tokens[i].score : -10000);
}

static int64_t id_of(const converter *self, const char *text) {
    const ldr_token *token = text ? ldr_map_get(&self->by_text, text, 0) : NULL;
    return token ? token - self->vocabulary.tokens : -1;
}

/* The id of "bos", "eos" and the like: by the tokenizer's files, or else by config.json. */
static int64_t special_id(const converter *self, const char *kind) {
    const json_t *config = self->job->config;
    char key[32];
    snprintf(key, sizeof key, "%s_token", kind);
    int64_t id = id_of(self, content_of(json_object_get(self->settings, key)));
    if (id < 0)
        id = id_of(self, content_of(json_object_get(self->special, key)));
    snprintf(key, sizeof key, "%s_token_id", kind);
    const json_t *places[] = {config, json_object_get(config, "text_config")};
    for (size_t i = 0; id < 0 && i < LDR_COUNT(places); i++) {
        const json_t *value = json_object_get(places[i], key);
        id = id_in(json_is_array(value) ? json_array_get(value, 0) : value);
    }
    return id < (int64_t)self->vocabulary.count ? id : -1;
}

/* The tokens that the post-processor puts before and after a text; NULL where it puts none. */
static ldr_status find_frame(const converter *self, const char *ends[2]) {
    const json_t *steps = json_object_get(self->outline, "post_processor"), *step, *item;
    for (size_t i = 0; (step = ldr_tokenizer_step(steps, i)); i++) {
        const json_t *single = json_object_get(step, "single");
        bool after = false, plain = !json_object_get(step, "cls");
        for (size_t j = 0; plain && (item = json_array_get(single, j)); j++) {
            const json_t *token = json_object_get(item, "SpecialToken");
            after |= !token;
            plain = !ends[after];
            ends[after] = json_string_value(json_object_get(token, "id"));
        }
        if (!plain)
            return ldr_fail(self->error, LDR_ERROR_MODEL,
                            "has a post_processor that adds more than a first and a last token");
    }
    return LDR_OK;
}

static ldr_status put_special_tokens(const converter *self) {
    static const struct {
        const char *kind, *key, *switch_name, *switch_key;
    } specials[] = {{"bos", KEY "bos_token_id", "add_bos_token", KEY "add_bos_token"},
                    {"eos", KEY "eos_token_id", "add_eos_token", KEY "add_eos_token"},
                    {"unk", KEY "unknown_token_id", NULL, NULL},
                    {"sep", KEY "seperator_token_id", NULL, NULL},
                    {"pad", KEY "padding_token_id", NULL, NULL},
                    {"mask", KEY "mask_token_id", NULL, NULL}};
    const char *ends[LDR_COUNT(specials)] = {0};
    LDR_TRY(find_frame(self, ends));
    for (size_t i = 0; i < LDR_COUNT(specials); i++) {
        int64_t id = ends[i] ? id_of(self, ends[i]) : special_id(self, specials[i].kind);
        if (id >= 0) {
            ldr_gguf_put_key(self->out, specials[i].key, LDR_GGUF_U32);
            ldr_gguf_put_number(self->out, (uint64_t)id, 4);
        }
        if (!specials[i].switch_name)
            continue;
        /* Unless told, llama.cpp adds a first token for some tokenizers, and never a last one. */
        const json_t *stated = json_object_get(self->settings, specials[i].switch_name);
        bool adds =
            ends[i] || (json_is_boolean(stated) ? json_is_true(stated) : i == 0 && !self->outline);
        if (i == 0 || adds || json_is_boolean(stated))
            ldr_gguf_put_value(self->out, specials[i].switch_key, json_boolean(adds && id >= 0));
    }
    return LDR_OK;
}

/* ---- Chat templates ---- */

/* Takes over `text`. */
static ldr_status set_template(converter *self, const char *name, json_t *text) {
    return json_object_set_new(self->templates, name, text) == 0 ? LDR_OK
                                                                 : ldr_out_of_memory(self->error);
}

static ldr_status read_template(converter *self, const char *name, const char *file) {
    const char *path;
    char *text = NULL;
    size_t size = 0, kept = 0;
    LDR_TRY(find(self, file, &path));
    ldr_status status = path ? read_text(self, path, &text, &size) : LDR_OK;
    /* transformers reads it as text, which makes every line end in \n. */
    for (size_t at = 0; status == LDR_OK && at < size; at++)
        if (!ldr_starts_with(text + at, "\r\n"))
            text[kept++] = (char)(text[at] == '\r' ? '\n' : text[at]);
    if (status == LDR_OK && path)
        status = set_template(self, name, json_stringn(text, kept));
    free(text);
    return status;
}

/* Templates are in files of their own, or else under a key: one text, or a list with names. */
static ldr_status gather_templates(converter *self) {
    LDR_TRY(read_template(self, "default", "chat_template.jinja"));
    if (json_object_size(self->templates) > 0) /* llama.cpp uses no other name than this one */
        return read_template(self, "tool_use", "additional_chat_templates/tool_use.jinja");
    LDR_TRY(read_object(self, "chat_template.json", &self->processor));
    json_t *found =
        json_object_get(self->processor ? self->processor : self->settings, "chat_template");
    const json_t *item;
    for (size_t i = 0; (item = json_array_get(found, i)); i++) {
        const char *name = ldr_json_plain_string(json_object_get(item, "name"));
        json_t *text = json_object_get(item, "template");
        if (!name || !json_is_string(text))
            return ldr_fail(self->error, LDR_ERROR_MODEL,
                            "%s: item %zu of chat_template needs a name and a template",
                            self->folder, i);
        LDR_TRY(set_template(self, name, json_incref(text)));
    }
    return json_is_string(found) ? set_template(self, "default", json_incref(found)) : LDR_OK;
}

static ldr_status put_chat_templates(converter *self) {
    if (!(self->templates = json_object()))
        return ldr_out_of_memory(self->error);
    LDR_TRY(gather_templates(self));
    const char *name;
    json_t *text = json_object_get(self->templates, "default");
    if (text)
        ldr_gguf_put_value(self->out, "tokenizer.chat_template", text);
    json_object_del(self->templates, "default");
    if (json_object_size(self->templates) > 0)
        ldr_gguf_put_array(self->out, "tokenizer.chat_templates", LDR_GGUF_STRING,
                           json_object_size(self->templates));
    json_object_foreach(self->templates, name, text) {
        ldr_gguf_put_string(self->out, name, strlen(name));
    }
    json_object_foreach(self->templates, name, text) {
        const char *key =
            ldr_arena_format(&self->vocabulary.arena, "tokenizer.chat_template.%s", name);
        if (!key)
            return ldr_out_of_memory(self->error);
        ldr_gguf_put_value(self->out, key, text);
    }
    return LDR_OK;
}

/* ---- From a folder ---- */

/* *found is false if the folder has no tokenizer. */
static ldr_status convert(converter *self, const char *folder, bool *found) {
    ldr_vocabulary *vocabulary = &self->vocabulary;
    const char *json, *pieces;
    self->folder = folder;
    LDR_TRY(find(self, "tokenizer.json", &json));
    LDR_TRY(find(self, "tokenizer.model", &pieces));
    if (!(*found = json || pieces))
        return LDR_OK;
    vocabulary->count = self->job->vocab;
    if (!(vocabulary->tokens = LDR_NEW(&vocabulary->arena, ldr_token, vocabulary->count)))
        return ldr_out_of_memory(self->error);
    LDR_TRY(read_vocabulary(self, json, pieces));
    LDR_TRY(read_object(self, "tokenizer_config.json", &self->settings));
    LDR_TRY(read_object(self, "special_tokens_map.json", &self->special));
    if (!json)
        LDR_TRY(read_object(self, "added_tokens.json", &self->added));
    LDR_TRY(blame(self, folder, add_tokens(self)));
    LDR_TRY(index_tokens(self));
    if (vocabulary->normaliser)
        ldr_warn(self->job->warnings,
                 "the tokenizer normalises text (%s), and llama.cpp takes it as it is written",
                 vocabulary->normaliser);
    put_vocabulary(vocabulary, self->out);
    const json_t *space = json_object_get(self->settings, "add_prefix_space");
    if (vocabulary->splitter || !json_is_boolean(space))
        space = json_boolean(vocabulary->adds_space);
    ldr_gguf_put_value(self->out, KEY "add_space_prefix", space);
    const json_t *cleans = json_object_get(self->settings, "clean_up_tokenization_spaces");
    if (json_is_boolean(cleans))
        ldr_gguf_put_value(self->out, KEY "clean_spaces", cleans);
    LDR_TRY(blame(self, folder, put_special_tokens(self)));
    return put_chat_templates(self);
}

/* ---- From a GGUF file ---- */

static ldr_status copy_keys(const ldr_tokenizer_job *job, ldr_gguf_parser *parser,
                            ldr_gguf_builder *out, bool *found, ldr_error *error) {
    ldr_source *source;
    LDR_TRY(ldr_files_open(job->files, job->gguf_file, &source, error));
    LDR_TRY(ldr_gguf_start(parser, source, error));
    for (uint64_t i = 0; i < parser->key_count; i++) {
        uint64_t start = parser->cursor.position, length, tokens;
        json_t *value;
        LDR_TRY(ldr_gguf_read_key(parser, &value, error));
        json_decref(value);
        const char *name = parser->name.items;
        if (!ldr_starts_with(name, "tokenizer.") && !ldr_equal(name, "general.name"))
            continue;
        length = parser->cursor.position - start;
        if (!ldr_list_reserve(&out->bytes.items, &out->bytes.capacity,
                              out->bytes.count + length + 1, 1))
            return ldr_out_of_memory(error);
        char *copy = out->bytes.items + out->bytes.count;
        LDR_TRY(ldr_source_read(source, start, copy, length, error));
        out->bytes.count += length;
        out->key_count++;
        /* Past the name and the two types lies the count. */
        size_t count_at = 8 + parser->name.count + 8;
        if (!ldr_equal(name, KEY "tokens") || length < count_at + sizeof tokens)
            continue;
        memcpy(&tokens, copy + count_at, sizeof tokens);
        if (!(*found = tokens == job->vocab))
            return ldr_fail(error, LDR_ERROR_MODEL,
                            "%s has %llu tokens, and the embedding has %zu rows. Is the adapter's "
                            "tokenizer missing?",
                            job->gguf_file, (unsigned long long)tokens, job->vocab);
    }
    return LDR_OK;
}

ldr_status ldr_gguf_put_tokenizer(const ldr_tokenizer_job *job, ldr_gguf_builder *out,
                                  ldr_error *error) {
    converter self = {.job = job, .out = out, .error = error};
    ldr_gguf_parser parser = {0};
    bool found = false;
    job->files->usual_names = usual_names;
    ldr_status status = job->adapter_folder ? convert(&self, job->adapter_folder, &found) : LDR_OK;
    if (status == LDR_OK && !found && job->gguf_file)
        status = copy_keys(job, &parser, out, &found, error);
    else if (status == LDR_OK && !found && job->folder)
        status = convert(&self, job->folder, &found);
    json_t *trees[] = {self.outline, self.settings,  self.added,
                       self.special, self.processor, self.templates};
    for (size_t i = 0; i < LDR_COUNT(trees); i++)
        json_decref(trees[i]);
    free(parser.name.items);
    ldr_map_free(&self.by_text);
    free(self.vocabulary.merges.bytes.items);
    ldr_arena_free(&self.vocabulary.arena);
    if (status != LDR_OK || found)
        return status;
    if (job->gguf_file)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s has no tokenizer, and llama.cpp needs one",
                        job->gguf_file);
    return ldr_fail(error, LDR_ERROR_NOT_FOUND,
                    "the tokenizer is missing from %s, and llama.cpp needs it. Put tokenizer.json "
                    "or tokenizer.model there, with tokenizer_config.json",
                    job->folder ? job->folder : "the model's folder");
}
