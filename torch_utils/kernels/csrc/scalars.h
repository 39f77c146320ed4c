// Number types for the CUDA and the CPU kernels. NVRTC has no standard headers, so none is used.
// The build defines SCALAR, the type in memory. Arithmetic is done in Real: float, or double for Float64.
#pragma once

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#else
#include <math.h>
#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 12")
#endif

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

enum class Float16 : unsigned short {};
enum class BFloat16 : unsigned short {};
typedef float Float32;
typedef double Float64;

#ifdef __CUDA_ARCH__

// Loads through the read-only cache. On a P40 other loads bypass the first-level cache.
template <class Word, class T>
INLINE T fetch_as(const T* address) {
    union {
        T value;
        Word words[sizeof(T) / sizeof(Word)];
    } both;
    UNROLLED for (int i = 0; i < int(sizeof(T) / sizeof(Word)); ++i) both.words[i] = __ldg(reinterpret_cast<const Word*>(address) + i);
    return both.value;
}

template <class T>
INLINE T fetch(const T* address) {
    if constexpr (sizeof(T) == 2) return fetch_as<unsigned short>(address);
    else if constexpr (sizeof(T) == 4) return fetch_as<u32>(address);
    else if constexpr (sizeof(T) == 8) return fetch_as<uint2>(address);
    else return fetch_as<uint4>(address);
}

INLINE u32 bits_of(float value) { return __float_as_uint(value); }
INLINE float float_of(u32 bits) { return __uint_as_float(bits); }

INLINE float widen(Float16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)half));
    return value;
}

INLINE Float16 narrow_as(Float16, float value) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return Float16(half);
}

#else

template <class T>
INLINE T fetch(const T* address) { return *address; }

INLINE u32 bits_of(float value) {
    u32 bits;
    __builtin_memcpy(&bits, &value, 4);
    return bits;
}

INLINE float float_of(u32 bits) {
    float value;
    __builtin_memcpy(&value, &bits, 4);
    return value;
}

// Both conversions select instead of branching, so that loops around them vectorise.
INLINE float widen(Float16 half) {
    const u32 shifted = (u32(half) & 0x7fff) << 13;
    const u32 finite = bits_of(float_of(shifted) * 0x1p112f);  // mends the exponent, subnormals too
    return float_of((u32(half) & 0x8000) << 16 | (shifted >= 0x0f800000 ? shifted | 0x7f800000 : finite));
}

INLINE Float16 narrow_as(Float16, float value) {
    const u32 size = bits_of(value) & 0x7fffffff;
    const u32 subnormal = bits_of(float_of(size) + 0.5f) - 0x3f000000;  // the addition rounds to units of 2^-24
    const u32 normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    const u32 half = size > 0x7f800000 ? 0x7e00 : size >= 0x47800000 ? 0x7c00 : size < 0x38800000 ? subnormal : normal;
    return Float16((bits_of(value) >> 16 & 0x8000) | half);
}

#endif

// bfloat16 is converted with integer operations everywhere: cards before Ampere have no bfloat16 instructions.
INLINE float widen(BFloat16 half) { return float_of(u32(half) << 16); }
INLINE BFloat16 narrow_as(BFloat16, float value) {
    const u32 bits = bits_of(value);
    return BFloat16(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

INLINE float widen(float value) { return value; }
INLINE float narrow_as(float, float value) { return value; }
INLINE double widen(double value) { return value; }
INLINE double narrow_as(double, double value) { return value; }

typedef SCALAR Scalar;
typedef decltype(widen(Scalar())) Real;

INLINE Scalar narrow(Real value) { return narrow_as(Scalar(), value); }

constexpr int PACK = 4;  // neighbours in memory that are read together

template <class T, int COUNT>
struct alignas(COUNT * sizeof(T) < 16 ? COUNT * sizeof(T) : 16) Pack {
    T items[COUNT];
};

// For __launch_bounds__. Left to itself, ptxas spills a few doubles to fit more blocks on a multiprocessor.
constexpr int BLOCKS = sizeof(Real) == 8 ? 1 : 0;

// An argument in both precisions, because converting from double is slow on most cards.
struct Number {
    double f64;
    float f32;
    INLINE Real get() const { return sizeof(Real) == 8 ? Real(f64) : Real(f32); }
};
