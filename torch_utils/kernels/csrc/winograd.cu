// A thread transforms one tile of one channel. Neighbouring threads have neighbouring points, in either layout.
// The build defines GEOMETRY and STAGE.
#include "winograd.h"

template <Stage WHICH>
static INLINE void transform(const Winograd& a) {
    typedef Transform<GEOMETRY, WHICH> T;
    const u32 thread = blockIdx.x * THREADS + threadIdx.x, pitch = a.count * a.channels;
    if (thread >= pitch) return;
    const u32 line = thread / a.run, group = line / a.channels;
    const Square<T> square(a, a.first + group * a.run + (thread - line * a.run), line - group * a.channels);
    Real* const points = a.points + thread;

    if constexpr (WHICH == OUTPUT) {
        const bool packed = a.column_stride == 1 && a.width % PACK == 0;
        T::template tile<Real>([&](int row, int column) { return fetch(points + (row * T::FROM + column) * pitch); },
                               [&](int row, const Real (&values)[T::TO]) {
            UNROLLED for (int first = 0; first < T::TO; first += PACK) {
                Pack<Scalar, PACK> pack;
                UNROLLED for (int i = 0; i < PACK; ++i) pack.items[i] = narrow(values[first + i]);
                if (packed && square.has(a, row, first)) *reinterpret_cast<Pack<Scalar, PACK>*>(square.at(a, row, first)) = pack;
                UNROLLED for (int i = 0; i < PACK; ++i)
                    if (!packed && square.has(a, row, first + i)) *square.at(a, row, first + i) = pack.items[i];
            }
        });
    } else {
        T::template tile<Real>([&](int row, int column) { return square.has(a, row, column) ? widen(fetch(square.at(a, row, column))) : Real(0); },
                               [&](int row, const Real (&values)[T::TO]) {
            UNROLLED for (int column = 0; column < T::TO; ++column) points[(row * T::TO + column) * pitch] = values[column];
        });
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) winograd(const Winograd a) { transform<STAGE>(a); }
