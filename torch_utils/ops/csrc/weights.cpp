#include "parallel.h"
#include "weights.h"

extern "C" void weights(const Weights& a, int threads) {
    in_parallel(threads, a.filters, 1024, [&](i64 begin, i64 end) {
        for (u32 filter = begin; filter < end; ++filter) {
            const WeightLayer l = a.layers[a.layer_of(filter)];
            const u32 o = filter - l.first_filter, size = l.inputs * l.taps;
            if (a.backward) {
                for (u32 i = 0; i < l.inputs; ++i) gradient_of_taps(l, a.pitch, o, i, l.scales[o]);
                continue;
            }
            Real largest = 0;
            for (u32 i = 0; i < (l.normalise ? size : 0); ++i) largest = larger_magnitude(largest, l.weight[o * size + i]);
            const Real scale = l.scales[o] = scale_for(l, largest);
            for (u32 i = 0; i < l.inputs; ++i) prepare_taps(l, a.pitch, o, i, scale);
        }
    });
}
