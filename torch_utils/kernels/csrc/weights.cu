// A block takes TILE filters and SPAN of their inputs. Those pass through shared memory in square tiles, so that
// neighbouring threads touch neighbouring addresses both in the stored weights and in any layout of the ready ones.
#include "weights.h"

constexpr u32 TILE = 16, SPAN = 64, MAX_TAPS = 9;  // TILE and SPAN are mirrored in weights.py
static_assert(TILE * TILE == THREADS);

__shared__ Real tile[TILE][TILE * MAX_TAPS + 1];  // [output][input, tap]. The odd pitch spreads a column over the banks
__shared__ Real scales[TILE];

struct Corner {
    u32 output, input;
};

static INLINE Corner corner_of_block(const WeightLayer& l) {
    const u32 block = blockIdx.x - l.first_block, spans = (l.inputs + SPAN - 1) / SPAN;
    return {block / spans * TILE, block % spans * SPAN};
}

// Calls visit(o, i, k) for this thread's part of a tile, in the order of a tensor that has those strides.
template <u32 TAPS, class Visit>
static INLINE void in_memory_order(const WeightLayer& l, Corner corner, bool transposed, bool taps_last, Visit visit) {
    UNROLLED for (u32 turn = 0; turn < TAPS; ++turn) {
        const u32 place = taps_last ? turn * THREADS + threadIdx.x : threadIdx.x * TAPS + turn;
        const u32 outer = place / (TILE * TAPS), inner = place / TAPS % TILE;
        const u32 o = transposed ? inner : outer, i = transposed ? outer : inner;
        if (corner.output + o < l.outputs && corner.input + i < l.inputs) visit(o, i, place % TAPS);
    }
}

// These two call visit(the tile's element, its filter in the tile, its offset in the tensor).
template <u32 TAPS, class Visit>
static INLINE void over_stored(const WeightLayer& l, Corner corner, Visit visit) {
    in_memory_order<TAPS>(l, corner, false, true, [&](u32 o, u32 i, u32 k) {
        visit(tile[o][i * TAPS + k], o, ((corner.output + o) * l.inputs + corner.input + i) * TAPS + k);
    });
}

template <u32 TAPS, class Visit>
static INLINE void over_ready(const WeightLayer& l, Corner corner, Visit visit) {
    in_memory_order<TAPS>(l, corner, l.output_stride < l.input_stride, l.tap_stride == 1, [&](u32 o, u32 i, u32 k) {
        visit(tile[o][i * TAPS + k], o, (corner.output + o) * l.output_stride + (corner.input + i) * l.input_stride + k * l.tap_stride);
    });
}

// TILE threads search each filter. Every block that shares the filters finds the same, and the first records it.
static INLINE void find_scales(const WeightLayer& l, Corner corner) {
    const u32 row = threadIdx.x / TILE, lane = threadIdx.x % TILE, o = corner.output + row, size = l.inputs * l.taps;
    Real largest = 0;
    if (l.normalise && o < l.outputs) {
        _Pragma("unroll 8") for (u32 i = lane; i < size; i += TILE) largest = larger_magnitude(largest, fetch(l.weight + (o * size + i)));
    }
    tile[row][lane] = largest;
    __syncthreads();
    if (lane == 0) {
        for (u32 other = 1; other < TILE; ++other) largest = larger_magnitude(largest, tile[row][other]);
        scales[row] = scale_for(l, largest);
        if (corner.input == 0 && o < l.outputs) l.scales[o] = scales[row];
    }
}

template <u32 TAPS>
static INLINE void prepare_tile(const WeightLayer& l, u32 pitch, Corner corner) {
    __syncthreads();
    over_stored<TAPS>(l, corner, [&](Real& element, u32, u32 at) { element = fetch(l.weight + at); });
    __syncthreads();
    over_ready<TAPS>(l, corner, [&](Real& element, u32 o, u32 at) { l.ready[at] = narrow(element * scales[o]); });
    if (!l.squares) return;
    in_memory_order<1>(l, corner, false, true, [&](u32 o, u32 i, u32) {
        Real squares = 0;
        UNROLLED for (u32 k = 0; k < TAPS; ++k) squares += tile[o][i * TAPS + k] * tile[o][i * TAPS + k];
        l.squares[(corner.output + o) * pitch + corner.input + i] = squares;
    });
}

template <u32 TAPS>
static INLINE void gradient_of_tile(const WeightLayer& l, u32 pitch, Corner corner) {
    __syncthreads();
    over_ready<TAPS>(l, corner, [&](Real& element, u32, u32 at) { element = l.ready ? widen(fetch(l.ready + at)) : Real(0); });
    __syncthreads();
    over_stored<TAPS>(l, corner, [&](Real& grad_ready, u32 row, u32 at) {
        const u32 o = corner.output + row, i = at / TAPS - o * l.inputs;
        const Real through_squares = l.squares ? 2 * fetch(l.squares + (o * pitch + i)) * fetch(l.weight + at) : Real(0);
        l.gradient[at] = grad_ready * fetch(l.scales + o) + through_squares;
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) weights_forward(const Weights a) {
    const WeightLayer l = a.layers[a.layer_of(blockIdx.x, &WeightLayer::first_block)];
    Corner corner = corner_of_block(l);
    find_scales(l, corner);
    for (const u32 end = corner.input + SPAN; corner.input < end && corner.input < l.inputs; corner.input += TILE) {
        if (l.taps == 1) prepare_tile<1>(l, a.pitch, corner);
        else prepare_tile<MAX_TAPS>(l, a.pitch, corner);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) weights_backward(const Weights a) {
    const WeightLayer l = a.layers[a.layer_of(blockIdx.x, &WeightLayer::first_block)];
    Corner corner = corner_of_block(l);
    for (const u32 end = corner.input + SPAN; corner.input < end && corner.input < l.inputs; corner.input += TILE) {
        if (l.taps == 1) gradient_of_tile<1>(l, a.pitch, corner);
        else gradient_of_tile<MAX_TAPS>(l, a.pitch, corner);
    }
}
