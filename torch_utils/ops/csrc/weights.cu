// One block for each filter.
#include "weights.h"

static INLINE Real largest_in_filter(const WeightLayer& l, u32 o) {
    __shared__ Real largest[THREADS];
    const u32 size = l.inputs * l.taps;
    Real own = 0;
    for (u32 i = threadIdx.x; i < size; i += THREADS) own = larger_magnitude(own, l.weight[o * size + i]);
    largest[threadIdx.x] = own;
    for (u32 half = THREADS / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) largest[threadIdx.x] = own = larger_magnitude(own, largest[threadIdx.x + half]);
    }
    __syncthreads();
    return largest[0];
}

extern "C" __global__ void __launch_bounds__(THREADS) weights_forward(const Weights a) {
    const WeightLayer l = a.layers[a.layer_of(blockIdx.x)];
    const u32 o = blockIdx.x - l.first_filter;
    const Real scale = scale_for(l, l.normalise ? largest_in_filter(l, o) : Real(0));
    if (threadIdx.x == 0) l.scales[o] = scale;
    for (u32 i = threadIdx.x; i < l.inputs; i += THREADS) prepare_taps(l, a.pitch, o, i, scale);
}

extern "C" __global__ void __launch_bounds__(THREADS) weights_backward(const Weights a) {
    const WeightLayer l = a.layers[a.layer_of(blockIdx.x)];
    const u32 o = blockIdx.x - l.first_filter;
    for (u32 i = threadIdx.x; i < l.inputs; i += THREADS) gradient_of_taps(l, a.pitch, o, i, l.scales[o]);
}
