/* SentencePiece's model file, a protocol buffer. These fields count:
 *
 *     1 piece       1 text, 2 score, 3 type
 *     2 trainer     3 algorithm, 24 white space as a suffix
 *     3 normaliser  2 table of characters, 3 adds a space, 4 drops extra white space */
#include "host/formats/gguf/tokenizer.h"

#include <string.h>

enum { VARINT, FIXED64, BYTES, FIXED32 = 5 };
enum { UNIGRAM = 1, BPE };

typedef struct message {
    const unsigned char *next, *end;
    bool broken;
} message;

typedef struct field {
    uint64_t number, value;
    message bytes;
} field;

static uint64_t read_varint(message *in) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && in->next < in->end; shift += 7) {
        value |= (uint64_t)(*in->next & 0x7F) << shift;
        if (*in->next++ < 0x80)
            return value;
    }
    in->broken = true;
    return 0;
}

static bool next_field(message *in, field *found) {
    if (in->broken || in->next == in->end)
        return false;
    uint64_t tag = read_varint(in), kind = tag & 7;
    *found = (field){tag >> 3, kind == VARINT || kind == BYTES ? read_varint(in) : 0, {0}};
    uint64_t length = kind == BYTES ? found->value : kind == FIXED32 ? 4 : kind == FIXED64 ? 8 : 0;
    in->broken |= (kind > BYTES && kind != FIXED32) || length > (uint64_t)(in->end - in->next);
    if (in->broken)
        return false;
    found->bytes = (message){in->next, in->next + length, false};
    in->next += length;
    return true;
}

static size_t length_of(const field *found) {
    return (size_t)(found->bytes.end - found->bytes.next);
}

/* False if it is malformed. */
static bool read_piece(message in, ldr_token *token) {
    *token = (ldr_token){.type = LDR_TOKEN_NORMAL};
    for (field found; next_field(&in, &found);) {
        if (found.number == 1) {
            token->text = (const char *)found.bytes.next;
            token->length = length_of(&found);
        } else if (found.number == 2 && length_of(&found) == sizeof token->score) {
            memcpy(&token->score, found.bytes.next, sizeof token->score);
        } else if (found.number == 3) {
            in.broken |= found.value < LDR_TOKEN_NORMAL || found.value > LDR_TOKEN_BYTE;
            token->type = (ldr_token_type)found.value;
        }
    }
    return !in.broken && token->length > 0;
}

ldr_status ldr_read_sentencepiece(const char *bytes, size_t size, ldr_vocabulary *vocabulary,
                                  ldr_error *error) {
    message in = {(const unsigned char *)bytes, (const unsigned char *)bytes + size, false};
    uint64_t algorithm = 0;
    int64_t count = 0;
    bool space_is_suffix = false, drops_spaces = true;
    vocabulary->adds_space = true;
    for (field part; next_field(&in, &part);) {
        ldr_token token;
        if (part.number == 1 && !(in.broken = !read_piece(part.bytes, &token)))
            LDR_TRY(ldr_vocabulary_set(vocabulary, count++, token, error));
        if (part.number == 2)
            algorithm = UNIGRAM;
        for (field found; part.number == 2 && next_field(&part.bytes, &found);) {
            algorithm = found.number == 3 ? found.value : algorithm;
            space_is_suffix |= found.number == 24 && found.value;
        }
        for (field found; part.number == 3 && next_field(&part.bytes, &found);) {
            if (found.number == 2 && length_of(&found) > 0)
                vocabulary->normaliser = "a table of characters";
            vocabulary->adds_space = found.number == 3 ? found.value : vocabulary->adds_space;
            drops_spaces = found.number == 4 ? found.value : drops_spaces;
        }
        in.broken |= part.bytes.broken;
    }
    if (in.broken || count == 0 || algorithm == 0)
        return ldr_fail(error, LDR_ERROR_MODEL, "is truncated, or is no SentencePiece model");
    if (algorithm != BPE || space_is_suffix)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s, and llama.cpp would split text differently",
                        space_is_suffix        ? "puts spaces after words"
                        : algorithm == UNIGRAM ? "is a unigram model, not BPE"
                                               : "is not a BPE model");
    if (drops_spaces && !vocabulary->normaliser)
        vocabulary->normaliser = "dropping extra white space";
    return LDR_OK;
}
