// One pass over [samples, channels, pixels] tensors that applies a rule to each element, and sums over the pixels.
// The rules are written once, here. channelwise.cu and channelwise.cpp only move the data.
#pragma once
#include "activation.h"

// Mirrored in channelwise.py. Inputs, planes and factors that are missing count as zeros.
struct Channelwise {
    const Scalar* in[3];
    Scalar* out[2];
    const Real* planes;    // [samples, plane_count, pixels]: the same for every channel
    Table factors[2];      // three rows each: the same for every pixel
    unsigned char* marks;  // in an order of the backend's own; a byte for each pack, or else element. Null keeps none
    Real* sums;            // [chunks, Rule::SUMS, samples, channels]; null keeps none
    ActivationSettings activation;
    u32 rule, samples, channels, pixels, plane_count, plane_stride;
    u32 interleaved;  // channels-last
    u32 packed;       // PACK divides the innermost axis
    u32 span;         // the pixels of a chunk
    u32 team;         // the CUDA threads that share a chunk of one channel: a power of two
};

struct Element {
    Real in[3], plane[3], factor[6], out[2], sum[3];
    u32 mark;
};

enum Marks { NO_MARKS, WRITES_MARKS, READS_MARKS };

template <int ins, int planes, int factors, int outs, int sums, Marks marks = NO_MARKS>
struct Uses {
    static constexpr int INS = ins, PLANES = planes, FACTORS = factors, OUTS = outs, SUMS = sums;
    static constexpr Marks MARKS = marks;
};

// x * style
struct Modulate : Uses<1, 0, 1, 1, 0> {
    static INLINE void apply(Element& e, const Activation&) { e.out[0] = e.in[0] * e.factor[0]; }
};

// Takes the product's gradient and x. Gives the gradients with respect to x and the style.
struct ModulateGradient : Uses<2, 0, 1, 1, 1> {
    static INLINE void apply(Element& e, const Activation&) {
        e.out[0] = e.in[0] * e.factor[0];
        e.sum[0] = e.in[0] * e.in[1];
    }
};

// For colour[k] = sum over channels of factor[k] * x. The planes are the colours' gradients, and in[1] is x's
// gradient from elsewhere.
struct ProjectGradient : Uses<2, 3, 3, 1, 3> {
    static INLINE void apply(Element& e, const Activation&) {
        e.out[0] = e.in[1] + e.plane[0] * e.factor[0] + e.plane[1] * e.factor[1] + e.plane[2] * e.factor[2];
        e.sum[0] = e.plane[0] * e.in[0], e.sum[1] = e.plane[1] * e.in[0], e.sum[2] = e.plane[2] * e.in[0];
    }
};

// y = activation(x + bias) + in[1]
struct BiasAct : Uses<2, 0, 1, 1, 0, WRITES_MARKS> {
    static INLINE void apply(Element& e, const Activation& activation) {
        const Real y = activation.leaky(e.in[0] + e.factor[0]);
        e.out[0] = activation.clamped(y) + e.in[1];
        e.mark = activation.mark_of(y);
    }
};

// Takes y's gradient. Gives the gradients with respect to x and the bias. With the factor it is its own adjoint.
struct BiasActGradient : Uses<1, 0, 1, 1, 1, READS_MARKS> {
    static INLINE void apply(Element& e, const Activation& activation) {
        e.out[0] = e.sum[0] = (e.in[0] + e.factor[0]) * activation.slope_of(e.mark);
    }
};

// y = activation(scale * z + strength * noise + bias), with the factors in that order.
struct StyledAct : Uses<1, 1, 3, 1, 0> {
    static INLINE void apply(Element& e, const Activation& activation) {
        e.out[0] = activation.apply(e.factor[0] * e.in[0] + e.factor[1] * e.plane[0] + e.factor[2]);
    }

    // z is not kept: it is found again from y.
    static INLINE Real z_of(Real y, const Element& e, const Activation& activation) {
        return (y * activation.inverse_slope_at(y) - e.factor[1] * e.plane[0] - e.factor[2]) * (1 / e.factor[0]);
    }
};

// Takes y's gradient and y. Gives the gradients with respect to z and the factors.
struct StyledActGradient : Uses<2, 1, 3, 1, 3> {
    static INLINE void apply(Element& e, const Activation& activation) {
        const Real y = e.in[1], grad_sum = e.in[0] * activation.slope_at(y);
        e.out[0] = grad_sum * e.factor[0];
        e.sum[0] = grad_sum * StyledAct::z_of(y, e, activation), e.sum[1] = grad_sum * e.plane[0], e.sum[2] = grad_sum;
    }
};

// The derivative of the rule above, from its result grad_z, y, and its results' gradients (in[2], factors 3 to 5).
// It gives the gradients with respect to grad_y, y and the factors. z's gradient goes on to all that z_of reads.
struct StyledActCurvature : Uses<3, 1, 6, 2, 3> {
    static INLINE void apply(Element& e, const Activation& activation) {
        const Real y = e.in[1], noise = e.plane[0], z = StyledAct::z_of(y, e, activation);
        const Real grad_sum = e.in[0] * (1 / e.factor[0]), pull = grad_sum * (e.factor[3] * (1 / e.factor[0]));
        e.out[0] = activation.slope_at(y) * (e.factor[0] * e.in[2] + e.factor[3] * z + e.factor[4] * noise + e.factor[5]);
        e.out[1] = pull * activation.inverse_slope_at(y);
        e.sum[0] = grad_sum * e.in[2] - pull * z, e.sum[1] = -pull * noise, e.sum[2] = -pull;
    }
};
