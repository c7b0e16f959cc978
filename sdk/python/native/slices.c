/* ldr_load_slices for Python. A load may have 100,000 slices, so they come as one bytes object of
 * 64-bit integers and not as Python objects. Each row is a `header`, then `ndim` sizes, `ndim`
 * strides in the tensor and `ndim` strides in the destination. */
#include "native.h"

#include <sys/mman.h>

typedef struct header {
    int64_t tensor, offset;
    int64_t cast; /* a position in `casts` */
    void *data;
    int64_t bytes, device;
    int64_t element_bytes; /* for Python's own use */
    int64_t ndim;
} header;

static const char *const casts[] = {NULL, "F16", "BF16", "F32"};

ldr_slice_copy *parse_slices(const ldr_tensors *tensors, const char *rows, size_t size,
                             size_t *count) {
    ldr_slice_copy *slices = calloc(size / sizeof(header) + 1, sizeof *slices);
    if (!slices) {
        PyErr_NoMemory();
        return NULL;
    }
    const size_t axis_bytes = 3 * sizeof(int64_t);
    size_t at = 0;
    for (*count = 0; size - at >= sizeof(header); ++*count) {
        const header *row = (const header *)(rows + at);
        const int64_t *axes = (const int64_t *)(row + 1);
        if ((uint64_t)row->ndim > (size - at - sizeof *row) / axis_bytes ||
            (uint64_t)row->cast >= sizeof casts / sizeof *casts)
            break;
        slices[*count] = (ldr_slice_copy){.tensor = ldr_tensors_at(tensors, (size_t)row->tensor),
                                          .offset = row->offset,
                                          .ndim = row->ndim,
                                          .shape = axes,
                                          .strides = axes + row->ndim,
                                          .data_strides = axes + 2 * row->ndim,
                                          .dtype = casts[row->cast],
                                          .data = row->data,
                                          .bytes = (uint64_t)row->bytes,
                                          .device = row->device};
        at += sizeof *row + (size_t)row->ndim * axis_bytes;
    }
    if (at == size)
        return slices;
    free(slices);
    PyErr_SetString(PyExc_ValueError, "a row of the slices is malformed");
    return NULL;
}

/* PyTorch's host memory has small pages, and faulting those in takes longer than reading into them.
 * This is only advice, so a refusal does not matter. */
PyObject *native_prefer_huge_pages(PyObject *module, PyObject *arguments) {
    (void)module;
    const unsigned long long huge_page = 2 << 20;
    unsigned long long start, end;
    if (!PyArg_ParseTuple(arguments, "KK", &start, &end))
        return NULL;
    start += -start % huge_page;
    end -= end % huge_page;
    if (start < end)
        madvise((void *)start, end - start, MADV_HUGEPAGE); // NOLINT(performance-no-int-to-ptr)
    return Py_NewRef(Py_None);
}
