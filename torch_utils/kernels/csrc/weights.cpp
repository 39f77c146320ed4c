#include "parallel.h"
#include "weights.h"

// The taps of output o and input i.
INLINE void prepare_taps(const WeightLayer& l, u32 pitch, u32 o, u32 i, Real scale) {
    Real squares = 0;
    for (u32 k = 0; k < l.taps; ++k) {
        const Real value = fetch(l.weight + ((o * l.inputs + i) * l.taps + k));
        l.ready[o * l.output_stride + i * l.input_stride + k * l.tap_stride] = narrow(value * scale);
        squares += value * value;
    }
    if (l.squares) l.squares[o * pitch + i] = squares;
}

INLINE void gradient_of_taps(const WeightLayer& l, u32 pitch, u32 o, u32 i, Real scale) {
    const Real grad_squares = l.squares ? 2 * l.squares[o * pitch + i] : Real(0);
    for (u32 k = 0; k < l.taps; ++k) {
        const u32 at = (o * l.inputs + i) * l.taps + k;
        const Real grad_ready = l.ready ? widen(fetch(l.ready + (o * l.output_stride + i * l.input_stride + k * l.tap_stride))) : Real(0);
        l.gradient[at] = grad_ready * scale + (l.squares ? grad_squares * fetch(l.weight + at) : Real(0));
    }
}

extern "C" void weights(const Weights& a, int threads) {
    in_parallel(threads, a.filters, 1024, [&](i64 begin, i64 end) {
        for (u32 filter = begin; filter < end; ++filter) {
            const WeightLayer l = a.layers[a.layer_of(filter, &WeightLayer::first_filter)];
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
