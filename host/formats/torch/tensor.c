/* The calls with which PyTorch rebuilds a tensor, read as a view of a storage. */
#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/stored.h"
#include "host/formats/torch/torch.h"

#include <inttypes.h>

static void read_storage_type(ldr_torch_storage *storage) {
    static const struct {
        const char *name;
        ldr_dtype dtype;
        int bytes;
    } types[] = {
        {"BFloat16Storage", LDR_BF16, 2},
        {"HalfStorage", LDR_F16, 2},
        {"FloatStorage", LDR_F32, 4},
        {"DoubleStorage", LDR_F64, 8},
        {"LongStorage", LDR_I64, 8},
        {"IntStorage", LDR_I32, 4},
        {"ShortStorage", LDR_I16, 2},
        {"CharStorage", LDR_I8, 1},
        {"ByteStorage", LDR_U8, 1},
        {"UntypedStorage", LDR_U8, 1},
        {"BoolStorage", LDR_BOOL, 1},
        {"ComplexFloatStorage", LDR_C64, 8},
        {"QInt8Storage", LDR_DTYPE_NONE, 1},
        {"QUInt8Storage", LDR_DTYPE_NONE, 1},
        {"QInt32Storage", LDR_DTYPE_NONE, 4},
        {"QUInt4x2Storage", LDR_DTYPE_NONE, 1},
        {"QUInt2x4Storage", LDR_DTYPE_NONE, 1},
        {"ComplexDoubleStorage", LDR_DTYPE_NONE, 16},
    };
    const char *name = strrchr(storage->type, '.') + 1;
    for (size_t i = 0; i < LDR_COUNT(types); i++) {
        if (ldr_equal(name, types[i].name)) {
            storage->dtype = types[i].dtype;
            storage->element_bytes = types[i].bytes;
            return;
        }
    }
}

static bool read_bytes(const ldr_pickled *elements, int64_t element_bytes, uint64_t *bytes) {
    int64_t count;
    return ldr_pickled_integer(elements, &count) && count >= 0 &&
           ldr_multiply(count, element_bytes, bytes) && *bytes <= LDR_MAX_BYTES;
}

bool ldr_torch_storage_read(const ldr_pickled *reference, ldr_torch_storage *storage) {
    const ldr_pickled *id =
        ldr_pickled_is(reference, LDR_PICKLED_REFERENCE) ? reference->items[0] : NULL;
    const char *tag = ldr_pickled_text(ldr_pickled_at(id, 0));
    *storage = (ldr_torch_storage){.type = ldr_pickled_name(ldr_pickled_at(id, 1)),
                                   .key = ldr_pickled_text(ldr_pickled_at(id, 2))};
    if (!tag || !ldr_equal(tag, "storage") || !storage->type || !storage->key)
        return false;
    read_storage_type(storage);
    if (!read_bytes(ldr_pickled_at(id, 4), storage->element_bytes, &storage->bytes))
        return false;
    /* Early releases saved a part of a storage as (key, first element, elements). */
    const ldr_pickled *view = ldr_pickled_at(id, 5);
    uint64_t length = storage->bytes;
    if (ldr_pickled_length(view) > 0 &&
        (!read_bytes(ldr_pickled_at(view, 1), storage->element_bytes, &storage->view_start) ||
         !read_bytes(ldr_pickled_at(view, 2), storage->element_bytes, &length)))
        return false;
    storage->view_end = storage->view_start + length;
    return storage->view_end <= storage->bytes;
}

/* The part of a function's name after "_rebuild_", if it is PyTorch's; else NULL. */
static const char *rebuild_kind(const ldr_pickled *function) {
    static const char *const prefixes[] = {"torch._utils._rebuild_", "torch._tensor._rebuild_",
                                           "torch.tensor._rebuild_"};
    if (!ldr_pickled_is(function, LDR_PICKLED_GLOBAL))
        return NULL;
    for (size_t i = 0; i < LDR_COUNT(prefixes); i++)
        if (ldr_starts_with(function->string.text, prefixes[i]))
            return function->string.text + strlen(prefixes[i]);
    return NULL;
}

bool ldr_torch_is_tensor(const ldr_pickled *value) {
    return ldr_pickled_is(value, LDR_PICKLED_OBJECT) && rebuild_kind(value->call.callable);
}

typedef struct rebuild_call {
    const char *kind; /* NULL if the wrappers hold no tensor */
    const ldr_pickled *arguments;
    bool frozen, distributed;
} rebuild_call;

/* The innermost call, inside any parameter or subclass. */
static rebuild_call unwrap(const ldr_pickled *value) {
    enum { MOST_WRAPPERS = 8 };
    rebuild_call call = {0};
    for (int depth = 0; depth < MOST_WRAPPERS; depth++) {
        if (value) {
            call.kind = ldr_torch_is_tensor(value) ? rebuild_kind(value->call.callable) : NULL;
            call.arguments = call.kind ? value->call.arguments : NULL;
        }
        if (!call.kind)
            return call;
        const ldr_pickled *first = ldr_pickled_at(call.arguments, 0);
        const ldr_pickled *second = ldr_pickled_at(call.arguments, 1);
        if (first && ldr_starts_with(call.kind, "parameter")) {
            call.frozen = ldr_pickled_is(second, LDR_PICKLED_BOOL) && !second->integer;
            value = first;
        } else if (first && ldr_starts_with(call.kind, "from_type")) {
            const char *type = ldr_pickled_name(second);
            call.distributed |= type && ldr_starts_with(type, "torch.distributed.");
            call.kind = rebuild_kind(first);
            call.arguments = ldr_pickled_at(call.arguments, 2);
            value = NULL;
        } else if (first && ldr_equal(call.kind, "device_tensor_from_cpu_tensor")) {
            value = first;
        } else {
            return call;
        }
    }
    return (rebuild_call){0};
}

static bool is_typed_by_argument(const rebuild_call *call) {
    return call->kind && ldr_equal(call->kind, "tensor_v3");
}

/* PyTorch's element of this type is a byte that holds two of safetensors'. */
static bool is_paired(const char *dtype_name) {
    return ldr_equal(dtype_name, "torch.float4_e2m1fn_x2");
}

static ldr_dtype dtype_of(const rebuild_call *call, const ldr_torch_storage *storage) {
    const char *name = ldr_pickled_name(ldr_pickled_at(call->arguments, 6));
    if (!is_typed_by_argument(call))
        return storage->dtype;
    return !name ? LDR_DTYPE_NONE : is_paired(name) ? LDR_F4 : ldr_dtype_from_torch(name);
}

/* The flags "neg" and "conj" say that the stored values are not yet the tensor's. */
static bool has_pending_operation(const rebuild_call *call) {
    const ldr_pickled *flags = ldr_pickled_at(call->arguments, is_typed_by_argument(call) ? 7 : 6);
    return ldr_pickled_is(flags, LDR_PICKLED_DICT) && flags->count > 0;
}

static const char DISTRIBUTED[] = "one rank's part of a distributed tensor, as FSDP saves it";

static const char *unsupported(const rebuild_call *call) {
    static const struct {
        const char *kind, *description;
    } kinds[] = {
        {"qtensor", "a quantised tensor"},
        {"sparse", "a sparse tensor"},
        {"meta_tensor", "a tensor on the meta device, which has no data"},
        {"nested_tensor", "a nested tensor"},
        {"wrapper_subclass", "a tensor subclass, such as a quantised tensor"},
    };
    ldr_torch_storage storage;
    if (call->distributed && call->kind && ldr_starts_with(call->kind, "wrapper_subclass"))
        return DISTRIBUTED;
    for (size_t i = 0; call->kind && i < LDR_COUNT(kinds); i++)
        if (ldr_starts_with(call->kind, kinds[i].kind))
            return kinds[i].description;
    if (!call->kind || !(ldr_equal(call->kind, "tensor") || ldr_equal(call->kind, "tensor_v2") ||
                         is_typed_by_argument(call)))
        return "a tensor of an unknown kind";
    if (ldr_torch_storage_read(ldr_pickled_at(call->arguments, 0), &storage) &&
        dtype_of(call, &storage) == LDR_DTYPE_NONE)
        return "a tensor of a dtype that safetensors lacks, such as complex128";
    return has_pending_operation(call) ? "a negated or conjugated view" : NULL;
}

const char *ldr_torch_unsupported(const ldr_pickled *value) {
    rebuild_call call = unwrap(value);
    return unsupported(&call);
}

static bool split_pairs(ldr_torch_tensor *tensor) {
    int last = tensor->ndim - 1;
    for (int i = 0; i < last; i++)
        if (!ldr_multiply(tensor->strides[i], 2, &tensor->strides[i]))
            return false;
    return last >= 0 && ldr_multiply(tensor->shape[last], 2, &tensor->shape[last]);
}

/* (storage, offset, size, stride, ...), in elements. */
static bool read_view(const rebuild_call *call, ldr_torch_storage *storage,
                      ldr_torch_tensor *tensor) {
    int stride_count;
    if (!ldr_torch_storage_read(ldr_pickled_at(call->arguments, 0), storage))
        return false;
    tensor->dtype = dtype_of(call, storage);
    tensor->frozen = call->frozen;
    int64_t element_bytes = ldr_element_bytes(ldr_dtype_of(tensor->dtype)->element);
    return read_bytes(ldr_pickled_at(call->arguments, 1), element_bytes, &tensor->offset) &&
           ldr_pickled_integers(ldr_pickled_at(call->arguments, 2), tensor->shape, LDR_MAX_AXES,
                                &tensor->ndim) &&
           ldr_pickled_integers(ldr_pickled_at(call->arguments, 3), tensor->strides, LDR_MAX_AXES,
                                &stride_count) &&
           stride_count == tensor->ndim && (tensor->dtype != LDR_F4 || split_pairs(tensor));
}

ldr_status ldr_torch_tensor_read(ldr_torch_file *file, const ldr_pickled *value, const char *name,
                                 ldr_torch_tensor *tensor, ldr_error *error) {
    const char *path = file->source->path;
    ldr_torch_storage storage;
    if (!ldr_torch_is_tensor(value))
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: %s is missing, or is not a tensor", path,
                        name);
    rebuild_call call = unwrap(value);
    const char *kind = unsupported(&call);
    if (kind)
        return ldr_fail(error, LDR_ERROR_MODEL, "%s: %s is %s. That is not supported: %s", path,
                        name, kind,
                        kind == DISTRIBUTED ? "save the model's full state dict instead"
                                            : "save it as a plain dense tensor");
    if (!read_view(&call, &storage, tensor))
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is damaged: %s needs a storage, an offset, and at most %d sizes with "
                        "their strides",
                        path, name, LDR_MAX_AXES);
    ldr_zip_member *data = ldr_map_get(&file->storages, storage.key, 0);
    if (!data)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is damaged: the data of %s (storage %s) is missing. Download or copy "
                        "it again",
                        path, name, storage.key);
    if (data->length < storage.bytes)
        return ldr_fail(error, LDR_ERROR_MODEL,
                        "%s is damaged: the data of %s is truncated: expected %" PRIu64
                        " bytes, found %" PRIu64 ". Download or copy it again",
                        path, name, storage.bytes, data->length);
    LDR_TRY(ldr_zip_unpack(file->checkpoint, data, error));
    tensor->source = data->source;
    tensor->offset += data->offset + storage.view_start;
    tensor->end = data->offset + storage.view_end;
    return LDR_OK;
}

ldr_status ldr_torch_tensor_add(ldr_torch_file *file, const ldr_pickled *value, ldr_stored identity,
                                ldr_error *error) {
    ldr_torch_tensor view;
    LDR_TRY(ldr_torch_tensor_read(file, value, identity.name, &view, error));
    identity.file = file->source->path;
    identity.dtype = view.dtype;
    identity.ndim = view.ndim;
    identity.shape = view.shape;
    identity.frozen |= view.frozen;
    return ldr_stored_add_view(file->checkpoint, &identity, view.source, view.offset, view.end,
                               view.strides, error);
}
