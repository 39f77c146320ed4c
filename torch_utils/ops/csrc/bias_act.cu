#include "bias_act.h"

template <int COUNT>
struct alignas(COUNT * sizeof(Scalar)) Pack {
    Scalar items[COUNT];
};

// Each thread takes COUNT neighbours, which share a channel or (when inner is 1) have consecutive ones.
template <int COUNT>
static INLINE void bias_act_thread(const BiasAct& a) {
    const u32 first = (blockIdx.x * THREADS + threadIdx.x) * COUNT;
    if (first >= a.size) return;
    const Activation activation(a.slope, a.gain, a.clamp);
    Pack<COUNT> pack = *reinterpret_cast<const Pack<COUNT>*>(a.x + first);
    if (a.result) {
        const Pack<COUNT> y = *reinterpret_cast<const Pack<COUNT>*>(a.result + first);
#pragma unroll
        for (int i = 0; i < COUNT; ++i) pack.items[i] = narrow(activation.gradient(widen(pack.items[i]), widen(y.items[i])));
    } else {
        const u32 channel = first / a.inner % a.channels, stride = a.inner == 1;
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            const Real bias = a.bias ? a.bias[channel + i * stride] : Real(0);
            pack.items[i] = narrow(activation.apply(widen(pack.items[i]) + bias));
        }
    }
    *reinterpret_cast<Pack<COUNT>*>(a.out + first) = pack;
}

extern "C" __global__ void __launch_bounds__(THREADS) bias_act_single(const BiasAct a) { bias_act_thread<1>(a); }
extern "C" __global__ void __launch_bounds__(THREADS) bias_act_packed(const BiasAct a) { bias_act_thread<16 / sizeof(Scalar)>(a); }
