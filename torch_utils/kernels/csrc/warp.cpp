// A pixel's channels are one vector. A thread owns whole samples, so the adjoint scatters in a fixed order.
#include <algorithm>
#include <vector>

#include "parallel.h"
#include "warp.h"

typedef Real Pixel __attribute__((vector_size(4 * sizeof(Real))));

constexpr int RUN = 16;   // points whose footprints are found side by side
constexpr int SLACK = 8;  // pixels that are read at once, and so may lie past the image

struct Footprints {
    int offsets[REACH][RUN], lowest[RUN];
    Real weights[REACH][RUN];

    template <class Position>
    INLINE Footprints(const Warp& a, int side, int stride, Position position) {
        INDEPENDENT
        for (int i = 0; i < RUN; ++i) {
            const Footprint one(a, position(i), side);
            int low = side;
            UNROLLED for (int m = 0; m < REACH; ++m) {
                offsets[m][i] = one.pixels[m] * stride, weights[m][i] = one.weights[m];
                low = one.pixels[m] < low ? one.pixels[m] : low;
            }
            lowest[i] = low;
        }
    }
};

static INLINE void read(const Pixel* image, const Footprints& x, const Footprints& y, int i, Pixel& value) {
    Pixel columns[SLACK];
    const Real* const first = reinterpret_cast<const Real*>(image + x.lowest[i]);
    INDEPENDENT
    for (int k = 0; k < 4 * SLACK; ++k) {
        Real sum = 0;
        UNROLLED for (int v = 0; v < REACH; ++v) sum += y.weights[v][i] * (first + 4 * i64(y.offsets[v][i]))[k];
        reinterpret_cast<Real*>(columns)[k] = sum;
    }
    UNROLLED for (int u = 0; u < REACH; ++u) value += columns[x.offsets[u][i] - x.lowest[i]] * x.weights[u][i];
}

static INLINE void spread(Pixel* image, const Footprints& x, const Footprints& y, int i, const Pixel& value) {
    UNROLLED for (int u = 0; u < REACH; ++u) {
        Pixel* const column = image + x.offsets[u][i];
        const Pixel share = value * x.weights[u][i];
        UNROLLED for (int v = 0; v < REACH; ++v) column[y.offsets[v][i]] += share * y.weights[v][i];
    }
}

template <bool ADJOINT>
static void warp_sample(const Warp a, int sample, Pixel* const image) {
    const Map map(a, sample);
    const i64 plane = i64(a.rows) * a.columns;
    if (map.misses(a)) {
        if (!ADJOINT) std::fill_n(a.grids + sample * a.channels * plane, a.channels * plane, Scalar());
        return;
    }
    for (int row = 0; row < a.rows; ++row)
        for (int first = 0; first < a.columns; first += RUN) {
            const Footprints x(a, a.width, 1, [&](int i) { return map.x(first + i, row); });
            const Footprints y(a, a.height, a.width, [&](int i) { return map.y(first + i, row); });
            for (int i = 0; i < std::min(RUN, a.columns - first); ++i) {
                Scalar* const point = a.grids + sample * a.channels * plane + i64(row) * a.columns + first + i;
                if (ADJOINT) {
                    spread(image, x, y, i, Pixel{widen(*point), a.channels > 1 ? widen(point[plane]) : 0, a.channels > 2 ? widen(point[2 * plane]) : 0});
                    continue;
                }
                Pixel value = {};
                read(image, x, y, i, value);
                UNROLLED for (int c = 0; c < COLOURS; ++c)
                    if (c < a.channels) point[c * plane] = narrow(value[c]);
            }
        }
}

extern "C" void warp(const Warp& a, int threads) {
    const i64 pixels = i64(a.height) * a.width;
    in_parallel(threads, a.samples, i64(a.rows) * a.columns * REACH, [&](i64 begin, i64 end) {
        std::vector<Pixel> image(pixels + SLACK);
        for (i64 sample = begin; sample < end; ++sample) {
            Scalar* const planes = a.images + sample * a.channels * pixels;
            std::fill(image.begin(), image.end(), Pixel{});
            if (a.adjoint) warp_sample<true>(a, sample, image.data());
            for (int c = 0; c < a.channels; ++c)
                for (i64 i = 0; i < pixels; ++i) {
                    if (a.adjoint) planes[c * pixels + i] = narrow(image[i][c]);
                    else image[i][c] = widen(planes[c * pixels + i]);
                }
            if (!a.adjoint) warp_sample<false>(a, sample, image.data());
        }
    });
}
