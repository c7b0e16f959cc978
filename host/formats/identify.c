#include "host/formats/identify.h"

#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/cursor.h"

#include <inttypes.h>

typedef struct signature {
    size_t offset;
    const char *magic, *explanation;
} signature;

#define UNPACK_IT ", not a weights file. Unpack it first"
#define USE_ORIGINAL ", which is not supported. Use the model's safetensors or PyTorch release"

static const signature foreign_formats[] = {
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

/* Past a byte-order mark and white space. */
static const char *first_word(const ldr_file_head *head) {
    const char *text = head->bytes + (ldr_starts_with(head->bytes, "\xEF\xBB\xBF") ? 3 : 0);
    return text + strspn(text, " \t\r\n");
}

static bool is_text(const ldr_file_head *head) {
    for (size_t i = 0; i < head->length; i++)
        if ((unsigned char)head->bytes[i] < '\t')
            return false;
    return true;
}

static bool is_lfs_pointer(const ldr_file_head *head) {
    return ldr_starts_with(first_word(head), "version https://git-lfs") ||
           ldr_starts_with(first_word(head), "version https://hawser");
}

static ldr_status check_download(const ldr_file_head *head, ldr_error *error) {
    static const char zeros[LDR_HEAD_BYTES];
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
    if (is_lfs_pointer(head))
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

ldr_status ldr_read_head(const ldr_source *source, ldr_file_head *head, ldr_error *error) {
    *head = (ldr_file_head){.source = source, .length = LDR_MIN(source->size, LDR_HEAD_BYTES)};
    LDR_TRY(ldr_source_read(source, 0, head->bytes, head->length, error));
    return check_download(head, error);
}

ldr_status ldr_check_download(const ldr_source *source, ldr_error *error) {
    ldr_file_head head;
    return ldr_read_head(source, &head, error);
}

bool ldr_is_lfs_pointer(const ldr_source *source) {
    ldr_file_head head;
    return ldr_read_head(source, &head, NULL) == LDR_ERROR_MODEL && is_lfs_pointer(&head);
}

ldr_status ldr_refuse_unknown(const ldr_file_head *head, ldr_error *error) {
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
                    "safetensors, GGUF nor torch.save. Download or copy it again",
                    source->path);
}
