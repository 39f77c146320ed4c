// Along each axis, out[o] = sum over k of taps[k] * u[o * down + k - before], where u[i * up] = x[i], else 0.
#pragma once
#include "activation.h"

// The tensors are [outer, height, width, inner]: inner is 1 for NCHW, and the channels for NHWC.
// Mirrored in upfirdn2d.py.
struct UpFirDn {
    const Scalar* x;
    Scalar* out;
    const Scalar* addend;  // added to the result; may be null
    // If `factors` has rows, the result is z of the StyledAct rule in channelwise.h, and its y is stored.
    // That is for the plain blur only, and without an addend.
    Table factors;
    const Real* noise;  // may be null
    ActivationSettings activation;
    int noise_stride, channels;
    int outer, inner, in_height, in_width, out_height, out_width;
    int up, down, before, tap_count;
    Number taps[12];
};

template <int DIVISOR>
INLINE int divide_up(int value) {
    return (value > 0 ? value + DIVISOR - 1 : value) / DIVISOR;
}
