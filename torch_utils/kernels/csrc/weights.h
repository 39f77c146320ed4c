// Scales, rounds and lays out the convolution weights of a whole network in one pass, or finds their gradients in one.
#pragma once
#include "scalars.h"

constexpr int MAX_LAYERS = 32;

// Mirrored in weights.py. Filter o of `weight` becomes weight[o] * scales[o].
struct WeightLayer {
    const Real* weight;  // [outputs, inputs, taps]
    Scalar* ready;       // with the strides below. Backward it holds that tensor's gradient, or is null for zeros
    Real* squares;       // [outputs, pitch]: the sums of weight^2 over the taps, or backward their gradient; may be null
    Real* scales;        // [outputs]; backward it is read
    Real* gradient;      // backward, the result
    Number gain;
    u32 outputs, inputs, taps, output_stride, input_stride, tap_stride;
    u32 first_filter;  // counted over the layers
    u32 first_block;   // likewise, on a card
    u32 normalise;     // the scale is the gain divided by the filter's largest magnitude
};

struct Weights {
    WeightLayer layers[MAX_LAYERS];
    u32 count, filters, pitch, backward;

    // The layer that has a filter or a block, as `first` says.
    INLINE u32 layer_of(u32 number, u32 WeightLayer::*first) const {
        u32 place = 0;
        while (place + 1 < count && layers[place + 1].*first <= number) ++place;
        return place;
    }
};

INLINE Real larger_magnitude(Real largest, Real value) { return fabs(value) > largest ? fabs(value) : largest; }
INLINE Real scale_for(const WeightLayer& l, Real largest) { return l.normalise ? l.gain.get() / larger_magnitude(Real(1e-8), largest) : l.gain.get(); }
