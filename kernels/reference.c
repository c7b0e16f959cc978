/* The copy, one element at a time: the definition that the fast kernels are tested against. */
#include "kernels/codecs.h"
#include "kernels/cpu/float_mode.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "checkpoints are little-endian, and the kernels do not swap bytes"
#endif

/* Calls with a constant size, which compile to one move. */
static inline void move_element(void *to, const void *from, int64_t bytes) {
    if (bytes == 2)
        memcpy(to, from, 2);
    else if (bytes == 4)
        memcpy(to, from, 4);
    else if (bytes == 8)
        memcpy(to, from, 8);
    else
        memcpy(to, from, 1);
}

/* Not inlined, so that no arithmetic moves across the change of mode. */
__attribute__((noinline)) static bool copy_elements(ldr_copy copy) {
    int64_t from_bytes = ldr_element_bytes(copy.source_type);
    int64_t to_bytes = ldr_element_bytes(copy.destination_type);
    ldr_element from_type = copy.decoding.codec ? LDR_ELEMENT_F32 : copy.source_type;
    bool overflowed = false;
    for (int64_t row = 0; row < copy.rows; row++) {
        for (int64_t column = 0; column < copy.columns; column++) {
            int64_t from = row * copy.source_strides.row + column * copy.source_strides.column;
            int64_t to =
                row * copy.destination_strides.row + column * copy.destination_strides.column;
            uint64_t bits = 0;
            if (copy.decoding.codec)
                bits = ldr_decoded(&copy.decoding, copy.source, copy.source_strides, row, column);
            else
                move_element(&bits, (const char *)copy.source + from * from_bytes, from_bytes);
            bits = ldr_converted(from_type, copy.destination_type, &copy.update, row, column, bits,
                                 &overflowed);
            move_element((char *)copy.destination + to * to_bytes, &bits, to_bytes);
        }
    }
    return overflowed;
}

bool ldr_copy_reference(const ldr_copy *copy) {
    ldr_float_mode mode = ldr_float_mode_reset();
    bool overflowed = copy_elements(*copy);
    ldr_float_mode_restore(mode);
    return overflowed;
}
