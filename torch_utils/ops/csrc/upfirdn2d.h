// Along each axis, out[o] = sum over k of taps[k] * u[o * down + k - before], where u[i * up] = x[i], else 0.
#pragma once
#include "scalars.h"

// The tensors are [outer, height, width, inner]: inner is 1 for NCHW, and the channels for NHWC.
// Mirrored in upfirdn2d.py.
struct UpFirDn {
    const Scalar* x;
    Scalar* out;
    int outer, inner, in_height, in_width, out_height, out_width;
    int up, down, before, tap_count;
    Number taps[12];
};

template <int DIVISOR>
INLINE int divide_up(int value) {
    return (value > 0 ? value + DIVISOR - 1 : value) / DIVISOR;
}
