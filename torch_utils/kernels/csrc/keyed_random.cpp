#include <algorithm>

#include "keyed_random.h"
#include "parallel.h"

constexpr int QUADS = 16;  // made side by side, one in each vector lane

extern "C" void keyed_random(const KeyedRandom& a, int threads) {
    const i64 runs = (i64(a.columns) + 4 * QUADS - 1) / (4 * QUADS);
    in_parallel(threads, a.rows * runs, 32 * QUADS, [&](i64 begin, i64 end) {
        for (i64 item = begin; item < end; ++item) {
            const i64 row = item / runs, first = item % runs * 4 * QUADS;
            const u32 sample = u32(a.samples[row]), first_quad = u32(first / 4);
            const int count = int(std::min<i64>(4 * QUADS, a.columns - first));
            Real values[4 * QUADS];
#pragma omp simd
            for (int q = 0; q < QUADS; ++q)
                uniform_quad(a, sample, first_quad + q, values[4 * q], values[4 * q + 1], values[4 * q + 2], values[4 * q + 3]);
            if (a.normal)
                for (int i = 0; i < count; i += 2) make_normal(values[i], values[i + 1]);
            for (int i = 0; i < count; ++i) a.out[row * a.columns + first + i] = narrow(values[i]);
        }
    });
}
