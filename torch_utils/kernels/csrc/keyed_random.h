// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).
// The key is the seed, and the counter is (quad, sample, step, stream). A quad is four consecutive values.
#pragma once
#include "scalars.h"

// Mirrored in keyed_random.py.
struct KeyedRandom {
    const i64* samples;  // [rows]
    Scalar* out;         // [rows, columns]
    const i64* step_on_card;  // takes the place of `step`; may be null
    u64 seed;
    u32 step, stream, rows, columns, normal;
};

// Four values in (0, 1). With 23 bits each they are the same numbers in float and in double.
INLINE void uniform_quad(const KeyedRandom& a, u32 sample, u32 quad, Real& u0, Real& u1, Real& u2, Real& u3) {
    u32 c0 = quad, c1 = sample, c2 = a.step_on_card ? u32(*a.step_on_card) : a.step, c3 = a.stream, key0 = u32(a.seed), key1 = u32(a.seed >> 32);
    for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
        const u64 even = u64(c0) * 0xD2511F53, odd = u64(c2) * 0xCD9E8D57;
        c0 = u32(odd >> 32) ^ c1 ^ key0;
        c1 = u32(odd);
        c2 = u32(even >> 32) ^ c3 ^ key1;
        c3 = u32(even);
    }
    const Real unit = Real(1) / (1 << 24);
    u0 = Real(int(c0 >> 8 | 1)) * unit;
    u1 = Real(int(c1 >> 8 | 1)) * unit;
    u2 = Real(int(c2 >> 8 | 1)) * unit;
    u3 = Real(int(c3 >> 8 | 1)) * unit;
}

// The cosine and sine of 2 pi u. CUDA's sincospi needs no slow path for large angles, and so no stack.
#ifdef __CUDACC__
INLINE void turn(float u, float& cosine, float& sine) { sincospif(2 * u, &sine, &cosine); }
INLINE void turn(double u, double& cosine, double& sine) { sincospi(2 * u, &sine, &cosine); }
#else
INLINE void turn(Real u, Real& cosine, Real& sine) {
    const Real angle = Real(2 * M_PI) * u;
    cosine = cos(angle);
    sine = sin(angle);
}
#endif

// Box-Muller: two uniform values become two normal ones.
INLINE void make_normal(Real& first, Real& second) {
    const Real radius = sqrt(-2 * log(first));
    Real cosine, sine;
    turn(second, cosine, sine);
    first = radius * cosine;
    second = radius * sine;
}
