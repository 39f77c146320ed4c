// Scales, rounds and lays out the convolution weights of a whole network in one pass, or finds their gradients in one.
#pragma once
#include "scalars.h"

constexpr int MAX_LAYERS = 32;

// Mirrored in weights.py. Filter o of `weight` becomes weight[o] * scales[o].
struct WeightLayer {
    const Real* weight;  // [outputs, inputs, taps]
    Scalar* ready;       // with the strides below. Backward it is the gradient by that, or null for zeros
    Real* squares;       // [outputs, pitch]: the sums of weight^2 over the taps, or backward their gradient; may be null
    Real* scales;        // [outputs]; backward it is read
    Real* gradient;      // backward, the result
    Number gain;
    u32 outputs, inputs, taps, output_stride, input_stride, tap_stride;
    u32 first_filter;  // counted over the layers
    u32 normalise;     // the scale is the gain divided by the filter's largest magnitude
};

struct Weights {
    WeightLayer layers[MAX_LAYERS];
    u32 count, filters, pitch, backward;

    INLINE u32 layer_of(u32 filter) const {
        u32 place = 0;
        while (place + 1 < count && layers[place + 1].first_filter <= filter) ++place;
        return place;
    }
};

INLINE Real larger_magnitude(Real largest, Real value) { return fabs(value) > largest ? fabs(value) : largest; }
INLINE Real scale_for(const WeightLayer& l, Real largest) { return l.normalise ? l.gain.get() / larger_magnitude(Real(1e-8), largest) : l.gain.get(); }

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
    const Real by_squares = l.squares ? 2 * l.squares[o * pitch + i] : Real(0);
    for (u32 k = 0; k < l.taps; ++k) {
        const u32 at = (o * l.inputs + i) * l.taps + k;
        const Real by_ready = l.ready ? widen(fetch(l.ready + (o * l.output_stride + i * l.input_stride + k * l.tap_stride))) : Real(0);
        l.gradient[at] = by_ready * scale + (l.squares ? by_squares * fetch(l.weight + at) : Real(0));
    }
}
