#include "adam.h"

extern "C" __global__ void __launch_bounds__(THREADS) adam(const Adam a) {
    const u32 i = blockIdx.x * THREADS + threadIdx.x;
    if (i >= a.size) return;
    if (a.average) adam_element<true>(a, i);
    else adam_element<false>(a, i);
}
