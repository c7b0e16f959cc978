/* Ownership, and tensors as DLPack capsules. No deleter here touches Python. */
#include "native.h"

#include <dlpack/dlpack.h>
#include <stdatomic.h>

#ifndef DLPACK_MAJOR_VERSION /* distributions still ship headers from before DLPack 1.0 */
#define DLPACK_FLAG_BITMASK_READ_ONLY 1UL
#define DLPACK_FLAG_BITMASK_IS_COPIED 2UL
typedef struct DLManagedTensorVersioned {
    struct {
        uint32_t major, minor;
    } version;
    void *manager_ctx;
    void (*deleter)(struct DLManagedTensorVersioned *self);
    uint64_t flags;
    DLTensor dl_tensor;
} DLManagedTensorVersioned;
#endif

static const char OWNER[] = "weightloader.owner";
static const char PLAIN[] = "dltensor";
static const char VERSIONED[] = "dltensor_versioned";

enum { COPY_ALIGNMENT = 256 };

typedef struct memory_owner {
    atomic_size_t references;
    void *object;
    void (*release)(void *object);
} memory_owner;

static void owner_drop(memory_owner *owner) {
    if (atomic_fetch_sub(&owner->references, 1) == 1) {
        owner->release(owner->object);
        free(owner);
    }
}

static void destroy_owner_capsule(PyObject *capsule) {
    owner_drop(PyCapsule_GetPointer(capsule, OWNER));
}

PyObject *owner_new(void *object, void (*release)(void *object)) {
    memory_owner *owner = malloc(sizeof *owner);
    if (!owner) {
        release(object);
        return PyErr_NoMemory();
    }
    *owner = (memory_owner){1, object, release};
    PyObject *capsule = PyCapsule_New(owner, OWNER, destroy_owner_capsule);
    if (!capsule)
        owner_drop(owner);
    return capsule;
}

void *owner_object(PyObject *capsule, void (*release)(void *object)) {
    const memory_owner *owner = PyCapsule_GetPointer(capsule, OWNER);
    if (owner && owner->release == release)
        return owner->object;
    PyErr_SetString(PyExc_TypeError, "not a handle of the kind that this call takes");
    return NULL;
}

static void release_adopted(void *object) {
    DLManagedTensor *tensor = object;
    if (tensor->deleter)
        tensor->deleter(tensor);
}

/* adopt(capsule): an owner of the memory behind another library's DLPack capsule. */
PyObject *native_adopt(PyObject *module, PyObject *capsule) {
    (void)module;
    DLManagedTensor *tensor = PyCapsule_GetPointer(capsule, PLAIN);
    if (!tensor || PyCapsule_SetName(capsule, "used_dltensor") != 0)
        return NULL;
    return owner_new(tensor, release_adopted);
}

/* What one consumer holds. It is given one of the two forms. */
typedef struct lent_tensor {
    DLManagedTensor plain;
    DLManagedTensorVersioned versioned;
    memory_owner *owner; /* NULL for a copy */
    void *copy;
    int64_t dimensions[]; /* the shape, then the strides */
} lent_tensor;

static void take_back(lent_tensor *lent) {
    if (lent->owner)
        owner_drop(lent->owner);
    free(lent->copy);
    free(lent);
}

static void delete_plain(DLManagedTensor *tensor) {
    take_back(tensor->manager_ctx);
}

static void delete_versioned(DLManagedTensorVersioned *tensor) {
    take_back(tensor->manager_ctx);
}

/* A consumer renames the capsule, and then calls the deleter itself. */
static void destroy_unconsumed(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, PLAIN))
        delete_plain(PyCapsule_GetPointer(capsule, PLAIN));
    else if (PyCapsule_IsValid(capsule, VERSIONED))
        delete_versioned(PyCapsule_GetPointer(capsule, VERSIONED));
}

static bool set_dimensions(DLTensor *tensor, PyObject *shape, int64_t *dimensions) {
    tensor->shape = dimensions;
    tensor->strides = dimensions + tensor->ndim;
    uint64_t stride = 1; /* may wrap in an empty tensor, where no one follows it */
    for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
        tensor->shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
        tensor->strides[axis] = (int64_t)stride;
        if (tensor->shape[axis] > 0)
            stride *= (uint64_t)tensor->shape[axis];
    }
    return !PyErr_Occurred();
}

static bool use_copy(lent_tensor *lent, DLTensor *tensor, size_t bytes) {
    if (posix_memalign(&lent->copy, COPY_ALIGNMENT, bytes ? bytes : 1) != 0) {
        PyErr_NoMemory();
        return false;
    }
    if (bytes)
        memcpy(lent->copy, tensor->data, bytes);
    tensor->data = lent->copy;
    return true;
}

/* to_dlpack(owner, address, bytes, (device type, id), (code, bits, lanes), shape, versioned,
 * read_only, copy). Only host memory may be copied. */
PyObject *native_to_dlpack(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *owner_capsule, *address, *shape;
    unsigned long long bytes;
    int device_type, versioned, read_only, copy;
    DLTensor tensor = {0};
    if (!PyArg_ParseTuple(arguments, "OOK(ii)(bbH)O!ppp", &owner_capsule, &address, &bytes,
                          &device_type, &tensor.device.device_id, &tensor.dtype.code,
                          &tensor.dtype.bits, &tensor.dtype.lanes, &PyTuple_Type, &shape,
                          &versioned, &read_only, &copy))
        return NULL;
    tensor.device.device_type = (DLDeviceType)device_type;
    tensor.ndim = (int)PyTuple_Size(shape);
    tensor.data = PyLong_AsVoidPtr(address);
    memory_owner *owner = PyErr_Occurred() ? NULL : PyCapsule_GetPointer(owner_capsule, OWNER);
    if (!owner)
        return NULL;
    lent_tensor *lent = calloc(1, sizeof *lent + 2 * (size_t)tensor.ndim * sizeof(int64_t));
    if (!lent)
        return PyErr_NoMemory();
    if (!copy) {
        atomic_fetch_add(&owner->references, 1);
        lent->owner = owner;
    }

    PyObject *capsule = NULL;
    if (set_dimensions(&tensor, shape, lent->dimensions) &&
        (!copy || use_copy(lent, &tensor, bytes))) {
        uint64_t flags = copy        ? DLPACK_FLAG_BITMASK_IS_COPIED
                         : read_only ? DLPACK_FLAG_BITMASK_READ_ONLY
                                     : 0;
        lent->plain = (DLManagedTensor){tensor, lent, delete_plain};
        lent->versioned = (DLManagedTensorVersioned){{1, 1}, lent, delete_versioned, flags, tensor};
        capsule = versioned ? PyCapsule_New(&lent->versioned, VERSIONED, destroy_unconsumed)
                            : PyCapsule_New(&lent->plain, PLAIN, destroy_unconsumed);
    }
    if (!capsule)
        take_back(lent);
    return capsule;
}
