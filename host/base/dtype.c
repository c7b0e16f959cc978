#include "host/base/dtype.h"

#include "host/base/checked.h"
#include "host/base/text.h"

static const ldr_dtype_info dtypes[LDR_DTYPE_COUNT] = {
    [LDR_DTYPE_NONE] = {"auto", NULL, 1, 1, LDR_ELEMENT_BITS8, LDR_CODEC_NONE},
    [LDR_F16] = {"F16", "float16", 1, 2, LDR_ELEMENT_F16, LDR_CODEC_NONE},
    [LDR_BF16] = {"BF16", "bfloat16", 1, 2, LDR_ELEMENT_BF16, LDR_CODEC_NONE},
    [LDR_F32] = {"F32", "float32", 1, 4, LDR_ELEMENT_F32, LDR_CODEC_NONE},
    [LDR_F64] = {"F64", "float64", 1, 8, LDR_ELEMENT_F64, LDR_CODEC_NONE},
    [LDR_BOOL] = {"BOOL", "bool", 1, 1, LDR_ELEMENT_BITS8, LDR_CODEC_NONE},
    [LDR_U8] = {"U8", "uint8", 1, 1, LDR_ELEMENT_BITS8, LDR_CODEC_NONE},
    [LDR_I8] = {"I8", "int8", 1, 1, LDR_ELEMENT_BITS8, LDR_CODEC_NONE},
    [LDR_U16] = {"U16", "uint16", 1, 2, LDR_ELEMENT_BITS16, LDR_CODEC_NONE},
    [LDR_I16] = {"I16", "int16", 1, 2, LDR_ELEMENT_BITS16, LDR_CODEC_NONE},
    [LDR_U32] = {"U32", "uint32", 1, 4, LDR_ELEMENT_BITS32, LDR_CODEC_NONE},
    [LDR_I32] = {"I32", "int32", 1, 4, LDR_ELEMENT_BITS32, LDR_CODEC_NONE},
    [LDR_U64] = {"U64", "uint64", 1, 8, LDR_ELEMENT_BITS64, LDR_CODEC_NONE},
    [LDR_I64] = {"I64", "int64", 1, 8, LDR_ELEMENT_BITS64, LDR_CODEC_NONE},
    [LDR_C64] = {"C64", "complex64", 1, 8, LDR_ELEMENT_BITS64, LDR_CODEC_NONE},
    [LDR_F8_E4M3] = {"F8_E4M3", "float8_e4m3fn", 1, 1, LDR_ELEMENT_BITS8, LDR_CODEC_NONE},
    [LDR_F8_E5M2] = {"F8_E5M2", "float8_e5m2", 1, 1, LDR_ELEMENT_BITS8, LDR_CODEC_NONE},
    [LDR_F8_E8M0] = {"F8_E8M0", "float8_e8m0fnu", 1, 1, LDR_ELEMENT_BITS8, LDR_CODEC_NONE},
    [LDR_F8_E4M3FNUZ] = {"F8_E4M3FNUZ", "float8_e4m3fnuz", 1, 1, LDR_ELEMENT_BITS8, LDR_CODEC_NONE},
    [LDR_F8_E5M2FNUZ] = {"F8_E5M2FNUZ", "float8_e5m2fnuz", 1, 1, LDR_ELEMENT_BITS8, LDR_CODEC_NONE},
    [LDR_F6_E2M3] = {"F6_E2M3", NULL, 4, 3, LDR_ELEMENT_BITS8, LDR_CODEC_NONE},
    [LDR_F6_E3M2] = {"F6_E3M2", NULL, 4, 3, LDR_ELEMENT_BITS8, LDR_CODEC_NONE},
    [LDR_F4] = {"F4", NULL, 2, 1, LDR_ELEMENT_BITS8, LDR_CODEC_NONE},
#define X(name, bytes, output_shift, input_shift) \
    [LDR_##name] = {#name, NULL, 1 << (input_shift), bytes, LDR_ELEMENT_BITS8, LDR_CODEC_##name},
    LDR_BLOCK_CODECS(X)
#undef X
};

const ldr_dtype_info *ldr_dtype_of(ldr_dtype dtype) {
    return &dtypes[dtype];
}

ldr_dtype ldr_dtype_named(const char *name) {
    for (ldr_dtype dtype = LDR_F16; dtype < LDR_DTYPE_COUNT; dtype++)
        if (ldr_equal(dtypes[dtype].name, name))
            return dtype;
    return LDR_DTYPE_NONE;
}

ldr_dtype ldr_dtype_from_torch(const char *name) {
    if (ldr_starts_with(name, "torch."))
        name += strlen("torch.");
    for (ldr_dtype dtype = LDR_F16; dtype < LDR_DTYPE_COUNT; dtype++)
        if (dtypes[dtype].torch_name && ldr_equal(dtypes[dtype].torch_name, name))
            return dtype;
    return LDR_DTYPE_NONE;
}

bool ldr_shape_bytes(ldr_dtype dtype, const int64_t *shape, int ndim, uint64_t *bytes) {
    /* The other axes of an empty tensor are checked too, so that any partial product is safe. */
    uint64_t elements = 1;
    bool empty = false;
    for (int i = 0; i < ndim; i++) {
        empty |= shape[i] == 0;
        if (shape[i] < 0 || !ldr_multiply(elements, LDR_MAX(shape[i], 1), &elements) ||
            elements > LDR_MAX_BYTES)
            return false;
    }
    if (dtypes[dtype].codec && (ndim == 0 || shape[ndim - 1] % dtypes[dtype].block_elements != 0))
        return false;
    if (empty)
        elements = 0;
    *bytes = elements / dtypes[dtype].block_elements * dtypes[dtype].block_bytes;
    return elements % dtypes[dtype].block_elements == 0 && *bytes <= LDR_MAX_BYTES;
}

ldr_extent ldr_matrix_extent(ldr_dtype dtype, const int64_t *shape, int ndim) {
    int64_t elements = 1;
    for (int i = 0; i < ndim; i++)
        elements *= shape[i];
    const ldr_dtype_info *info = &dtypes[dtype];
    if (info->codec && elements > 0)
        return (ldr_extent){elements / shape[ndim - 1],
                            shape[ndim - 1] / info->block_elements * info->block_bytes};
    if (ndim < 2 || elements == 0 || info->block_elements > 1)
        return (ldr_extent){info->block_elements > 1
                                ? elements / info->block_elements * info->block_bytes
                                : elements,
                            1};
    return (ldr_extent){elements / shape[ndim - 1], shape[ndim - 1]};
}
