#include "host/load/bands.h"

#include "host/base/checked.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { MAX_BANDS = 4096, BAND_ALIGNMENT = 64 };

typedef struct band_buffer {
    const ldr_band_steps *steps;
    char *bytes;
    uint64_t capacity, used;
    size_t count;
    ldr_band bands[MAX_BANDS];
} band_buffer;

static ldr_status flush(band_buffer *self, ldr_error *error) {
    const ldr_band_steps *steps = self->steps;
    if (self->count > 0)
        LDR_TRY(steps->fill(steps->context, self->bands, self->count, error));
    for (size_t i = 0; i < self->count; i++)
        LDR_TRY(steps->take(steps->context, &self->bands[i], error));
    self->count = 0;
    self->used = 0;
    return LDR_OK;
}

static ldr_status add_tensor(band_buffer *self, const ldr_banded *tensor, ldr_error *error) {
    for (uint64_t offset = 0; offset < tensor->bytes;) {
        uint64_t bytes = tensor->bytes - offset;
        if (bytes > self->capacity)
            bytes = self->capacity / tensor->unit * tensor->unit;
        if (self->count == MAX_BANDS || bytes > self->capacity - self->used)
            LDR_TRY(flush(self, error));
        self->bands[self->count++] =
            (ldr_band){tensor->output, offset, bytes, self->bytes + self->used};
        self->used += ldr_round_up(bytes, BAND_ALIGNMENT);
        offset += bytes;
    }
    return LDR_OK;
}

static void allocate(band_buffer *self, const ldr_banded *tensors, size_t count) {
    uint64_t total = BAND_ALIGNMENT, unit = 0;
    for (size_t i = 0; i < count; i++) {
        total = LDR_MIN(total + ldr_round_up(tensors[i].bytes, BAND_ALIGNMENT), LDR_MAX_BAND_BYTES);
        unit = LDR_MAX(unit, LDR_MIN(tensors[i].unit, tensors[i].bytes));
    }
    uint64_t alignment = total < LDR_HUGE_PAGE ? BAND_ALIGNMENT : LDR_HUGE_PAGE;
    self->capacity = ldr_round_up(LDR_MAX(total, unit), alignment);
    self->bytes = aligned_alloc(alignment, self->capacity);
    if (self->bytes && alignment == LDR_HUGE_PAGE)
        madvise(self->bytes, self->capacity, MADV_HUGEPAGE);
}

ldr_status ldr_run_bands(const ldr_banded *tensors, size_t count, const ldr_band_steps *steps,
                         ldr_error *error) {
    band_buffer *self = calloc(1, sizeof *self);
    if (!self)
        return ldr_out_of_memory(error);
    self->steps = steps;
    allocate(self, tensors, count);
    ldr_status status = self->bytes ? LDR_OK : ldr_out_of_memory(error);
    for (size_t i = 0; status == LDR_OK && i < count; i++)
        status = add_tensor(self, &tensors[i], error);
    if (status == LDR_OK)
        status = flush(self, error);
    free(self->bytes);
    free(self);
    return status;
}
