#include "bias_act.h"
#include "parallel.h"

// BIAS_STRIDE is 0 for one bias over the whole run.
template <int BIAS_STRIDE>
static INLINE void activate_run(const Activation activation, const Scalar* x, const Real* bias, Scalar* out, i64 count) {
#pragma omp simd
    for (i64 i = 0; i < count; ++i) out[i] = narrow(activation.apply(widen(x[i]) + bias[i * BIAS_STRIDE]));
}

static void gradient_run(const Activation activation, const Scalar* by_y, const Scalar* y, Scalar* out, i64 count) {
#pragma omp simd
    for (i64 i = 0; i < count; ++i) out[i] = narrow(activation.gradient(widen(by_y[i]), widen(y[i])));
}

extern "C" void bias_act(const BiasAct& a, int threads) {
    const Activation activation(a.slope, a.gain, a.clamp);
    const i64 run = !a.bias ? 1 : a.inner == 1 ? a.channels : a.inner;
    in_parallel(threads, a.size / run, run, [&](i64 begin, i64 end) {
        const Real zero = 0;
        if (a.result) return gradient_run(activation, a.x + begin, a.result + begin, a.out + begin, end - begin);
        if (!a.bias) return activate_run<0>(activation, a.x + begin, &zero, a.out + begin, end - begin);
        for (i64 r = begin; r < end; ++r) {
            if (a.inner == 1) activate_run<1>(activation, a.x + r * run, a.bias, a.out + r * run, run);
            else activate_run<0>(activation, a.x + r * run, a.bias + r % a.channels, a.out + r * run, run);
        }
    });
}
