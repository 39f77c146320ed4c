// Sanitises a gradient, makes Adam's step without a first moment, and moves the weights' average, in one pass.
// Every rank must get the same bits on any card, so each operation rounds once: nothing is fused into a multiply-add.
#pragma once
#include "scalars.h"

// Mirrored in adam.py.
struct Adam {
    const Real* gradient;
    Real *weights, *moment;
    Real* average;  // may be null
    Number beta2, rest, correction, epsilon, lr, infinite, keep;
    u32 size;
};

#ifdef __CUDA_ARCH__
INLINE float times(float a, float b) { return __fmul_rn(a, b); }  // which the compiler never fuses
INLINE double times(double a, double b) { return __dmul_rn(a, b); }
#else
INLINE Real times(Real a, Real b) { return a * b; }  // built with -ffp-contract=off
#endif

template <bool AVERAGE>
INLINE void adam_element(const Adam& a, i64 i) {
    const Real raw = a.gradient[i], infinite = raw > 0 ? a.infinite.get() : -a.infinite.get();
    const Real gradient = raw != raw ? Real(0) : raw - raw != 0 ? infinite : raw;
    const Real moment = a.moment[i] = times(a.moment[i], a.beta2.get()) + times(times(gradient, gradient), a.rest.get());
    const Real step = gradient / (times(sqrt(moment), a.correction.get()) + a.epsilon.get());
    const Real weight = a.weights[i] = a.weights[i] - times(step, a.lr.get());
    if (AVERAGE) a.average[i] = times(a.average[i] - weight, a.keep.get()) + weight;
}
