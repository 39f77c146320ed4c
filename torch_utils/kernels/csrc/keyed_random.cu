#include "keyed_random.h"

// One thread for each quad.
extern "C" __global__ void __launch_bounds__(THREADS) keyed_random(const KeyedRandom a) {
    const u32 quads = (a.columns + 3) / 4, thread = blockIdx.x * THREADS + threadIdx.x;
    const u32 row = thread / quads, quad = thread % quads;
    if (row >= a.rows) return;
    Real values[4];
    uniform_quad(a, u32(a.samples[row]), quad, values[0], values[1], values[2], values[3]);
    if (a.normal) {
        make_normal(values[0], values[1]);
        make_normal(values[2], values[3]);
    }
#pragma unroll
    for (u32 i = 0; i < 4; ++i)
        if (quad * 4 + i < a.columns) a.out[row * a.columns + quad * 4 + i] = narrow(values[i]);
}
