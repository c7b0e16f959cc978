/* The copy on a GPU. A block moves one tile: its warps read along the source's rows and, if the
 * copy transposes, exchange the tile through shared memory to write along the destination's.
 *
 * Each step runs over all of a thread's elements before the next begins, so that its loads are in
 * flight together and the choice of types is made once, outside the loops. */
#include "kernels/convert.h"
#include "kernels/cuda/batch.h"

#ifdef __CUDACC__
#include "kernels/cuda/memory.cuh"
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#else
#define UNROLLED
#define ROLLED
#endif

#define STEP static __device__ __forceinline__

#define LDR_LOAD(type, pointer) load_global<type>((uint64_t)(pointer))
#define LDR_DECODER STEP
#include "kernels/codecs.h"

/* A thread takes every SPACING-th element of one line of the tile. */
constexpr int SPACING = LDR_CUDA_THREADS / LDR_CUDA_TILE;
constexpr int PER_THREAD = LDR_CUDA_TILE / SPACING;

/* Unrolled in full, so that arrays stay in registers. */
#define FOR_EACH_ELEMENT(i, count) UNROLLED for (int i = 0; i < PER_THREAD; i++) if (i < (count))

/* One thread's elements on one side of the copy. */
struct line {
    uint64_t address, step;
    int count;
};

/* Starts at `along` and takes every SPACING-th element, at position `across` of the other axis. */
STEP line line_at(uint64_t base, int64_t along, int64_t length, int64_t along_step, int64_t across,
                  int64_t width, int64_t across_step) {
    int64_t left = across < width && along < length ? (length - along + SPACING - 1) / SPACING : 0;
    return {base + (uint64_t)(along * along_step + across * across_step),
            (uint64_t)(along_step * SPACING), left < PER_THREAD ? (int)left : PER_THREAD};
}

template <typename T> STEP void load_line(line from, T *bits) {
    /* Steps are whole elements, so the first address speaks for all. */
    if (from.address % sizeof(T) == 0) {
        FOR_EACH_ELEMENT (i, from.count) {
            bits[i] = load_global<T>(from.address + i * from.step);
        }
        return;
    }
    FOR_EACH_ELEMENT (i, from.count) {
        uint64_t whole = 0;
        for (unsigned byte = 0; byte < sizeof(T); byte++)
            whole |= (uint64_t)load_global<uint8_t>(from.address + i * from.step + byte)
                     << (8 * byte);
        bits[i] = (T)whole;
    }
}

template <typename T> STEP void load_bits(line from, uint32_t *values) {
    T bits[PER_THREAD] = {};
    load_line(from, bits);
    FOR_EACH_ELEMENT (i, from.count) {
        values[i] = bits[i];
    }
}

/* Gives fp32 values, and a mask of those that were finite in the source. */
template <typename T, ldr_element type> STEP uint32_t load_floats(line from, uint32_t *values) {
    T bits[PER_THREAD] = {};
    uint32_t finite = 0;
    load_line(from, bits);
    FOR_EACH_ELEMENT (i, from.count) {
        values[i] = ldr_to_f32(type, bits[i]);
        finite |= (uint32_t)(ldr_beyond_infinity(type, bits[i]) < 0) << i;
    }
    return finite;
}

STEP uint32_t load_as_f32(int type, line from, uint32_t *values) {
    switch (type) {
    case LDR_ELEMENT_F16:
        return load_floats<uint16_t, LDR_ELEMENT_F16>(from, values);
    case LDR_ELEMENT_BF16:
        return load_floats<uint16_t, LDR_ELEMENT_BF16>(from, values);
    case LDR_ELEMENT_F32:
        return load_floats<uint32_t, LDR_ELEMENT_F32>(from, values);
    default:
        return load_floats<uint64_t, LDR_ELEMENT_F64>(from, values);
    }
}

/* As load_floats. The loop stays rolled, since its body holds every codec. */
STEP uint32_t load_decoded(const ldr_cuda_job &job, int64_t row, int64_t column, int count,
                           uint32_t *values) {
    ldr_decoding decoding = job.decoding;
    decoding.scales = &job.scales;
    uint32_t finite = 0;
    ROLLED
    for (int next = 0; next < count; next++) {
        /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        const uint8_t *source = (const uint8_t *)job.source;
        uint32_t bits =
            ldr_decoded(&decoding, source, job.source_steps, row + next * SPACING, column);
        finite |= (uint32_t)(ldr_beyond_infinity(LDR_ELEMENT_F32, bits) < 0) << next;
        FOR_EACH_ELEMENT (i, PER_THREAD) {
            values[i] = i == next ? bits : values[i];
        }
    }
    return finite;
}

/* Rounds fp32 values in place, and gives a mask of the infinite ones. */
template <ldr_element type> STEP uint32_t round_floats(int count, uint32_t *values) {
    uint32_t infinite = 0;
    FOR_EACH_ELEMENT (i, count) {
        values[i] = (uint32_t)ldr_from_f32(type, values[i]);
        infinite |= (uint32_t)(ldr_beyond_infinity(type, values[i]) == 0) << i;
    }
    return infinite;
}

/* An fp64 destination stays fp32 until it is stored: widening is exact. */
STEP uint32_t round_to(int type, int count, uint32_t *values) {
    switch (type) {
    case LDR_ELEMENT_F16:
        return round_floats<LDR_ELEMENT_F16>(count, values);
    case LDR_ELEMENT_BF16:
        return round_floats<LDR_ELEMENT_BF16>(count, values);
    default:
        return round_floats<LDR_ELEMENT_F32>(count, values);
    }
}

STEP float float_at(uint64_t floats, int64_t index) {
    return load_global<float>(floats + (uint64_t)index * sizeof(float));
}

STEP float with_gain(float value, uint64_t gains, int64_t index) {
    return gains ? __fmul_rn(value, float_at(gains, index)) : value;
}

/* ldr_updated, for a thread's elements together. The _rn intrinsics are never contracted. */
STEP void apply_update(const ldr_cuda_job &job, int64_t row, int64_t column, int count,
                       uint32_t *values) {
    float sums[PER_THREAD] = {};
    for (int64_t k = 0; k < job.rank; k++) {
        float column_factor = float_at(job.column_factors, column + k * job.column_pitch);
        FOR_EACH_ELEMENT (i, count) {
            float row_factor = float_at(job.row_factors, row + i * SPACING + k * job.row_pitch);
            sums[i] = __fmaf_rn(row_factor, column_factor, sums[i]);
        }
    }
    float column_gain = with_gain(1.0F, job.column_gains, column);
    FOR_EACH_ELEMENT (i, count) {
        float value = __fadd_rn(__uint_as_float(values[i]), __fmul_rn(sums[i], job.scale));
        value = __fmul_rn(value, with_gain(column_gain, job.row_gains, row + i * SPACING));
        values[i] = __float_as_uint(value);
    }
}

STEP int bytes_of(int type) {
    if (type == LDR_ELEMENT_BITS8)
        return 1;
    if (type == LDR_ELEMENT_F32 || type == LDR_ELEMENT_BITS32)
        return 4;
    return type == LDR_ELEMENT_F64 ? 8 : 2;
}

/* Gives the destination's bits, and whether a finite value became infinite. */
STEP bool read_line(const ldr_cuda_job &job, int64_t row, int64_t column, uint32_t *values) {
    line from = line_at(job.source, row, job.rows, job.source_steps.row, column, job.columns,
                        job.source_steps.column);
    if (from.count == 0)
        return false;
    if (job.source_type != job.destination_type || job.rank > 0) {
        uint32_t finite = job.decoding.codec ? load_decoded(job, row, column, from.count, values)
                                             : load_as_f32(job.source_type, from, values);
        if (job.rank > 0)
            apply_update(job, row, column, from.count, values);
        return (finite & round_to(job.destination_type, from.count, values)) != 0;
    }
    if (bytes_of(job.source_type) == 1)
        load_bits<uint8_t>(from, values);
    else if (bytes_of(job.source_type) == 2)
        load_bits<uint16_t>(from, values);
    else
        load_bits<uint32_t>(from, values);
    return false;
}

template <typename T> STEP void store_line(line to, const uint32_t *values) {
    FOR_EACH_ELEMENT (i, to.count) {
        T bits = sizeof(T) == 8 ? (T)ldr_f32_to_f64(values[i]) : (T)values[i];
        store_global<T>(to.address + i * to.step, bits);
    }
}

STEP void write_line(int type, line to, const uint32_t *values) {
    switch (bytes_of(type)) {
    case 1:
        return store_line<uint8_t>(to, values);
    case 2:
        return store_line<uint16_t>(to, values);
    case 4:
        return store_line<uint32_t>(to, values);
    default:
        return store_line<uint64_t>(to, values);
    }
}

/* Thread (x, y) gives a part of column x and takes a part of row x. */
STEP void transpose(int x, int y, uint32_t *values) {
    /* The extra column puts the elements of a column in different banks. */
    __shared__ uint32_t tile[LDR_CUDA_TILE][LDR_CUDA_TILE + 1];
    FOR_EACH_ELEMENT (i, PER_THREAD) {
        tile[y + i * SPACING][x] = values[i];
    }
    __syncthreads();
    FOR_EACH_ELEMENT (i, PER_THREAD) {
        values[i] = tile[x][y + i * SPACING];
    }
}

extern "C" __global__ void __launch_bounds__(LDR_CUDA_THREADS)
    ldr_copy_batch(const ldr_cuda_batch batch) {
    int job_index = 0;
    uint32_t first_tile = 0;
    while (blockIdx.x >= batch.tile_ends[job_index])
        first_tile = batch.tile_ends[job_index++];
    const ldr_cuda_job job = batch.jobs[job_index];

    uint32_t tiles_across = (uint32_t)((job.columns + LDR_CUDA_TILE - 1) / LDR_CUDA_TILE);
    int64_t top = (int64_t)((blockIdx.x - first_tile) / tiles_across) * LDR_CUDA_TILE;
    int64_t left = (int64_t)((blockIdx.x - first_tile) % tiles_across) * LDR_CUDA_TILE;
    int x = (int)(threadIdx.x % LDR_CUDA_TILE), y = (int)(threadIdx.x / LDR_CUDA_TILE);

    uint32_t values[PER_THREAD] = {};
    if (read_line(job, top + y, left + x, values))
        set_global_bits(batch.overflow_flags + job.target / 32 * sizeof(uint32_t),
                        1U << job.target % 32);

    const ldr_strides steps = job.destination_steps;
    line to;
    /* The whole block takes the same branch, so all of it reaches the barrier. */
    if (job.flags & LDR_JOB_TRANSPOSES) {
        transpose(x, y, values);
        to = line_at(job.destination, left + y, job.columns, steps.column, top + x, job.rows,
                     steps.row);
    } else {
        to = line_at(job.destination, top + y, job.rows, steps.row, left + x, job.columns,
                     steps.column);
    }
    write_line(job.destination_type, to, values);
}
