// y = clamp(leaky_relu(x + bias) * gain), and its gradient.
#pragma once
#include "scalars.h"

// The tensor is [outer, channels, inner]. Mirrored in bias_act.py.
struct BiasAct {
    const Scalar* x;       // the input; for the gradient, the gradient by y
    const Real* bias;      // may be null
    const Scalar* result;  // null in the forward pass; for the gradient, y
    Scalar* out;
    u32 size, channels, inner;
    Number slope, gain, clamp;
};

struct Activation {
    Real gain, negative_gain, limit;

    // The limit is rounded as y is. Otherwise a clamped 16-bit y can lie just inside it, and pass a gradient.
    INLINE Activation(Number slope, Number gain, Number clamp)
        : gain(gain.get()), negative_gain(gain.get() * slope.get()), limit(widen(narrow(clamp.get()))) {}

    INLINE Real apply(Real x) const {
        const Real y = x * (x > 0 ? gain : negative_gain);
        return y > limit ? limit : y < -limit ? -limit : y;  // unlike fmin, this keeps a NaN
    }

    INLINE Real gradient(Real by_y, Real y) const {
        const Real by_x = by_y * (y > 0 ? gain : negative_gain);
        return fabs(y) >= limit ? Real(0) : by_x;
    }
};
