// The activation, and the per-sample, per-channel factors that go with it. Mirrored in activation.py.
#pragma once
#include "scalars.h"

// [rows, samples, channels], with any strides.
struct Table {
    const Real* values;
    u32 rows, row_stride, sample_stride, channel_stride;

    INLINE Real at(u32 row, u32 sample, u32 channel) const {
        return row < rows ? fetch(values + (row * row_stride + sample * sample_stride + channel * channel_stride)) : Real(0);
    }
};

struct ActivationSettings {
    Number gain, negative_gain, inverse, negative_inverse, clamp;
};

// clamp(leaky_relu(x) * gain)
struct Activation {
    Real gain, negative_gain, inverse, negative_inverse, limit;

    // The limit is rounded as y is. Otherwise a clamped 16-bit y can lie just inside it, and pass a gradient.
    INLINE explicit Activation(const ActivationSettings& s)
        : gain(s.gain.get()), negative_gain(s.negative_gain.get()), inverse(s.inverse.get()),
          negative_inverse(s.negative_inverse.get()), limit(widen(narrow(s.clamp.get()))) {}

    INLINE Real leaky(Real x) const { return x * (x > 0 ? gain : negative_gain); }
    INLINE Real clamped(Real y) const { return fabs(y) > limit ? copysign(limit, y) : y; }  // unlike fmin, keeps a NaN
    INLINE Real apply(Real x) const { return clamped(leaky(x)); }

    // These find the slope from the result y. Where that was clamped, the slope is 0 and x is lost.
    INLINE Real slope_at(Real y) const { return fabs(y) >= limit ? Real(0) : y > 0 ? gain : negative_gain; }
    INLINE Real inverse_slope_at(Real y) const { return y > 0 ? inverse : negative_inverse; }

    // A mark is the two bits that fix the slope.
    INLINE u32 mark_of(Real unclamped) const { return (unclamped > 0 ? 1u : 0u) | (fabs(unclamped) > limit ? 2u : 0u); }
    INLINE Real slope_of(u32 mark) const { return mark > 1 ? Real(0) : mark == 1 ? gain : negative_gain; }
};
