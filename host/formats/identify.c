#include "host/formats/identify.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/cursor.h"

#include <inttypes.h>

enum { HEAD_BYTES = 512 };

typedef struct file_head {
    const ldr_source *source;
    size_t length;
    char bytes[HEAD_BYTES + 1]; /* zeros follow the file's */
} file_head;

typedef struct signature {
    size_t offset;
    const char *magic, *explanation;
} signature;

#define UNPACK_IT ", not a weights file. Unpack it first"
#define USE_ORIGINAL ", which is not supported. Use the model's safetensors or PyTorch release"

static const signature foreign_formats[] = {
    {0, "GGUF", "a GGUF file" USE_ORIGINAL},
    {0, "lmgg", "a GGML file" USE_ORIGINAL},
    {0, "tjgg", "a GGML file" USE_ORIGINAL},
    {0, "\x89HDF", "an HDF5 (Keras or TensorFlow) file" USE_ORIGINAL},
    {0, "\x93NUMPY", "a NumPy array" USE_ORIGINAL},
    {0, "\x1F\x8B\x08", "compressed with gzip" UNPACK_IT},
    {0, "\x28\xB5\x2F\xFD", "compressed with zstd" UNPACK_IT},
    {0, "\xFD\x37zXZ", "compressed with xz" UNPACK_IT},
    {0, "7z\xBC\xAF", "a 7-Zip archive" UNPACK_IT},
    {257, "ustar", "a tar archive" UNPACK_IT ", or, if PyTorch 0.1 wrote it, save it again"},
};

static ldr_status read_head(const ldr_source *source, file_head *head, ldr_error *error) {
    *head = (file_head){.source = source, .length = LDR_MIN(source->size, HEAD_BYTES)};
    return ldr_source_read(source, 0, head->bytes, head->length, error);
}

/* Past a byte-order mark and white space. */
static const char *first_word(const file_head *head) {
    const char *text = head->bytes + (ldr_starts_with(head->bytes, "\xEF\xBB\xBF") ? 3 : 0);
    return text + strspn(text, " \t\r\n");
}

static bool is_text(const file_head *head) {
    for (size_t i = 0; i < head->length; i++)
        if ((unsigned char)head->bytes[i] < '\t')
            return false;
    return true;
}

static ldr_status check_download(const file_head *head, ldr_error *error) {
    static const char zeros[HEAD_BYTES];
    const char *path = head->source->path, *text = first_word(head);
    if (head->length == 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is empty (0 bytes). Download or copy it again, and check that the "
                        "disk is not full",
                        path);
    if (head->length >= 16 && memcmp(head->bytes, zeros, head->length) == 0)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s starts with nothing but zeros, as an incomplete download does. "
                        "Download or copy it again",
                        path);
    if (ldr_starts_with(text, "version https://git-lfs") ||
        ldr_starts_with(text, "version https://hawser"))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is a Git LFS pointer of %" PRIu64 " bytes, not the file itself. Run "
                        "`git lfs install && git lfs pull` in the repository",
                        path, head->source->size);
    if (text[0] == '<' && text[1] && is_text(head))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is a saved web page (HTML), not the file itself. Download it again "
                        "from the direct link (/resolve/, not /blob/), signed in if the model is "
                        "gated",
                        path);
    return LDR_OK;
}

ldr_status ldr_check_download(const ldr_source *source, ldr_error *error) {
    file_head head;
    LDR_TRY(read_head(source, &head, error));
    return check_download(&head, error);
}

/* A length can start with any other format's first bytes, so this test comes first. */
static bool is_safetensors(const file_head *head) {
    const char *header = head->bytes + 8;
    return ldr_little_endian((const unsigned char *)head->bytes, 8) <= UINT32_MAX &&
           header[strspn(header, " \t\r\n")] == '{';
}

static bool is_pickle(const file_head *head) {
    /* Protocols 0 and 1 have no mark of their own, but torch.save starts with its magic number. */
    return (head->bytes[0] == '\x80' && head->bytes[1] >= 2 && head->bytes[1] <= 5) ||
           ldr_starts_with(head->bytes, "L119547037146038801333356");
}

static ldr_status explain_unknown(const file_head *head, ldr_error *error) {
    const ldr_source *source = head->source;
    for (size_t i = 0; i < LDR_COUNT(foreign_formats); i++)
        if (ldr_starts_with(head->bytes + foreign_formats[i].offset, foreign_formats[i].magic))
            return ldr_fail(error, LDR_ERROR_MODEL, "%s is %s", source->path,
                            foreign_formats[i].explanation);
    if (head->length <= 8)
        return ldr_truncated(source, 10, error);
    if (is_text(head))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is text, not weights: it starts with \"%.*s\". Name the model's "
                        "folder or weights file; if this is one, download it again",
                        source->path, (int)LDR_MIN(strcspn(first_word(head), "\r\n"), 80),
                        first_word(head));
    if (head->bytes[8] == '{')
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is damaged: its safetensors header claims %" PRIu64
                        " bytes, which is too large and past the limit. Download or copy it again",
                        source->path, ldr_little_endian((const unsigned char *)head->bytes, 8));
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s is damaged or in an unknown format: it has the header of neither "
                    "safetensors nor torch.save. Download or copy it again",
                    source->path);
}

ldr_status ldr_identify(const ldr_source *source, ldr_content *content, ldr_error *error) {
    file_head head;
    LDR_TRY(read_head(source, &head, error));
    LDR_TRY(check_download(&head, error));
    if (is_safetensors(&head))
        *content = LDR_CONTENT_SAFETENSORS;
    else if (ldr_starts_with(head.bytes, "PK\3\4"))
        *content = LDR_CONTENT_ZIP;
    else if (is_pickle(&head))
        *content = LDR_CONTENT_PICKLE;
    else
        return explain_unknown(&head, error);
    return LDR_OK;
}
