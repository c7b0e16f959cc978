/* The two containers of torch.save: each gives a pickle, and the bytes of its storages. */
#include "host/base/text.h"
#include "host/formats/safetensors/reader.h"
#include "host/formats/torch/torch.h"

/* ---- Zip ---- */

static ldr_status read_member(ldr_torch_file *file, ldr_zip_member *member, ldr_cursor *cursor,
                              ldr_error *error) {
    LDR_TRY(ldr_zip_unpack(file->checkpoint, member, error));
    /* A flipped bit here could change a stride, and these members are small. */
    if (member->length <= LDR_MAX_HEADER_BYTES)
        LDR_TRY(ldr_zip_check(member, error));
    ldr_cursor_start(cursor, member->source, member->offset, member->length);
    return LDR_OK;
}

static ldr_status check_byte_order(ldr_torch_file *file, ldr_zip_member *member, ldr_error *error) {
    ldr_cursor cursor;
    char order[sizeof "little"] = "";
    LDR_TRY(read_member(file, member, &cursor, error));
    if (member->length < sizeof order)
        LDR_TRY(ldr_cursor_read(&cursor, order, member->length, error));
    if (ldr_equal(order, "little"))
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s has the byte order \"%s\", and only little-endian files are supported. "
                    "Load it with PyTorch on this machine, and save it again",
                    file->source->path, order);
}

static ldr_zip_member *find_pickle(const ldr_zip *zip) {
    for (size_t i = 0; i < zip->count; i++) {
        const char *slash = strchr(zip->members[i].name, '/');
        if (ldr_equal(slash ? slash + 1 : zip->members[i].name, "data.pkl"))
            return &zip->members[i];
    }
    return NULL;
}

/* `name` is the member's, below the archive's root folder. */
static ldr_status take_member(ldr_torch_file *file, ldr_zip_member *member, const char *name,
                              ldr_error *error) {
    if (ldr_equal(name, "constants.pkl"))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is a TorchScript archive, not a state dict. Save its weights with "
                        "torch.save(torch.jit.load(path).state_dict(), new_path)",
                        file->source->path);
    if (ldr_equal(name, "byteorder"))
        return check_byte_order(file, member, error);
    if (ldr_starts_with(name, "data/") &&
        !ldr_map_put(&file->storages, name + strlen("data/"), 0, member))
        return ldr_out_of_memory(error);
    return LDR_OK;
}

static ldr_status open_zip(ldr_torch_file *file, ldr_error *error) {
    ldr_zip *zip = &file->zip;
    ldr_cursor cursor;
    LDR_TRY(ldr_zip_open(file->checkpoint, file->source, zip, error));
    ldr_zip_member *pickle = find_pickle(zip);
    if (!pickle)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is a zip archive, but not one of torch.save: data.pkl is missing. If "
                        "it holds a model's files, unpack it first",
                        file->source->path);
    size_t root = strlen(pickle->name) - strlen("data.pkl");
    for (size_t i = 0; i < zip->count; i++)
        if (strncmp(zip->members[i].name, pickle->name, root) == 0)
            LDR_TRY(take_member(file, &zip->members[i], zip->members[i].name + root, error));
    LDR_TRY(read_member(file, pickle, &cursor, error));
    return ldr_pickle_read(&file->pickle, &cursor, &file->root, error);
}

/* ---- Legacy: five pickles, then each storage's count of elements and its bytes ---- */

static ldr_status damaged_storage(const ldr_torch_file *file, const char *key, ldr_error *error) {
    return ldr_fail(error, LDR_ERROR_MODEL,
                    "%s is damaged: its pickle and its data disagree about storage %s. Download or "
                    "copy it again",
                    file->source->path, key ? key : "keys");
}

/* The data says how many elements it has, but only the pickle says how large they are. */
static ldr_status list_references(ldr_torch_file *file, ldr_map *by_key, ldr_error *error) {
    for (size_t i = 0; i < file->pickle.references.count; i++) {
        const ldr_pickled *reference = file->pickle.references.items[i];
        ldr_torch_storage storage;
        if (ldr_torch_storage_read(reference, &storage) && !ldr_map_get(by_key, storage.key, 0) &&
            !ldr_map_put(by_key, storage.key, 0, reference))
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

static ldr_status locate_storage(ldr_torch_file *file, const ldr_map *references, const char *key,
                                 ldr_cursor *cursor, ldr_error *error) {
    ldr_torch_storage storage;
    uint64_t elements;
    if (!key || !ldr_torch_storage_read(ldr_map_get(references, key, 0), &storage))
        return damaged_storage(file, key, error);
    if (storage.element_bytes == 0)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s holds a storage of the unknown type %s",
                        file->source->path, storage.type);
    LDR_TRY(ldr_cursor_number(cursor, sizeof elements, &elements, error));
    if (elements != storage.bytes / (uint64_t)storage.element_bytes)
        return damaged_storage(file, key, error);
    ldr_zip_member *member = LDR_NEW(&file->pickle.arena, ldr_zip_member, 1);
    if (!member || !ldr_map_put(&file->storages, key, 0, member))
        return ldr_out_of_memory(error);
    *member = (ldr_zip_member){
        .name = key, .source = file->source, .offset = cursor->position, .length = storage.bytes};
    return ldr_cursor_skip(cursor, storage.bytes, error);
}

static ldr_status locate_storages(ldr_torch_file *file, const ldr_pickled *keys, ldr_cursor *cursor,
                                  ldr_error *error) {
    ldr_map references = {0};
    ldr_status status = list_references(file, &references, error);
    for (size_t i = 0; status == LDR_OK && i < ldr_pickled_length(keys); i++)
        status = locate_storage(file, &references, ldr_pickled_text(keys->items[i]), cursor, error);
    ldr_map_free(&references);
    return status;
}

static ldr_status open_legacy(ldr_torch_file *file, ldr_error *error) {
    enum { LEGACY_VERSION = 1001 };
    ldr_pickled *magic, *version = NULL, *system, *keys;
    ldr_cursor cursor;
    int64_t number;
    ldr_cursor_start(&cursor, file->source, 0, file->source->size);
    LDR_TRY(ldr_pickle_read(&file->pickle, &cursor, &magic, error));
    if (magic->kind == LDR_PICKLED_OPAQUE) /* an integer of 80 bits */
        LDR_TRY(ldr_pickle_read(&file->pickle, &cursor, &version, error));
    if (!ldr_pickled_integer(version, &number) || number != LEGACY_VERSION)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is a pickle, but not one of torch.save: its magic number is missing. "
                        "Save the weights with torch.save, or as safetensors",
                        file->source->path);
    /* It states the writer's byte order, but the data is little-endian whatever it says. */
    LDR_TRY(ldr_pickle_read(&file->pickle, &cursor, &system, error));
    LDR_TRY(ldr_pickle_read(&file->pickle, &cursor, &file->root, error));
    LDR_TRY(ldr_pickle_read(&file->pickle, &cursor, &keys, error));
    return locate_storages(file, keys, &cursor, error);
}

static bool is_zip(const ldr_file_head *head) {
    return ldr_starts_with(head->bytes, "PK\3\4");
}

bool ldr_is_pickle(const ldr_file_head *head) {
    /* Protocols 0 and 1 have no mark of their own, but torch.save starts with its magic number. */
    return (head->bytes[0] == '\x80' && head->bytes[1] >= 2 && head->bytes[1] <= 5) ||
           ldr_starts_with(head->bytes, "L119547037146038801333356");
}

bool ldr_is_torch(const ldr_file_head *head) {
    return is_zip(head) || ldr_is_pickle(head);
}

ldr_status ldr_torch_open(ldr_checkpoint *checkpoint, const ldr_source *source,
                          ldr_torch_file *file, ldr_error *error) {
    ldr_file_head head;
    *file = (ldr_torch_file){.checkpoint = checkpoint, .source = source};
    LDR_TRY(ldr_read_head(source, &head, error));
    if (ldr_is_safetensors(&head))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is a safetensors file; expected one of torch.save", source->path);
    if (!ldr_is_torch(&head))
        return ldr_refuse_unknown(&head, error);
    return is_zip(&head) ? open_zip(file, error) : open_legacy(file, error);
}

void ldr_torch_close(ldr_torch_file *file) {
    ldr_map_free(&file->storages);
    ldr_zip_close(&file->zip);
    ldr_pickle_free(&file->pickle);
    *file = (ldr_torch_file){0};
}
