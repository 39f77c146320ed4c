// Each thread makes one value of each channel. The adjoint gathers too, so it needs no atomics and is deterministic.
#include "warp.h"

constexpr int TILE_WIDTH = 8, TILE_HEIGHT = THREADS / TILE_WIDTH;  // a warp's 8 x 4 stay close at any rotation

struct Place {
    int sample, row, column;

    INLINE explicit Place(int side) {
        const u32 across = (side + TILE_WIDTH - 1) / TILE_WIDTH, down = (side + TILE_HEIGHT - 1) / TILE_HEIGHT;
        sample = blockIdx.x / across / down;
        row = blockIdx.x / across % down * TILE_HEIGHT + threadIdx.x / TILE_WIDTH;
        column = blockIdx.x % across * TILE_WIDTH + threadIdx.x % TILE_WIDTH;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) warp_forward(const Warp a) {
    const Place p(a.points);
    if (p.row >= a.points || p.column >= a.points) return;
    const Map map(a, p.sample);
    const Footprint x(a, map.x(p.column, p.row)), y(a, map.y(p.column, p.row));
    for (int plane = p.sample * a.channels; plane < (p.sample + 1) * a.channels; ++plane) {
        Real sum = 0;
#pragma unroll
        for (int v = 0; v < REACH; ++v) {
            const Scalar* line = a.images + (plane * a.side + y.pixels[v]) * a.side;
            Real across = 0;
#pragma unroll
            for (int u = 0; u < REACH; ++u) across += x.weights[u] * widen(fetch(line + x.pixels[u]));
            sum += y.weights[v] * across;
        }
        a.grids[(plane * a.points + p.row) * a.points + p.column] = narrow(sum);
    }
}

// The weight of pixel j at a position. `taps` has a zero before and after the filter.
static INLINE Real weight_of(const Real* taps, int j, Real position, int side) {
    const Neighbours n(position, side);
    const int k = 2 * j - n.first + 6;
    return k >= 0 && k <= FILTER ? n.first_weight * taps[k + 1] + n.second_weight * taps[k] : Real(0);
}

// The grid's lines from `centre - extent` to `centre + extent`.
static INLINE void lines_around(Real centre, Real extent, int points, int& first, int& last) {
    first = int(ceil(fmin(fmax(centre - extent, Real(0)), Real(points))));
    last = int(floor(fmax(fmin(centre + extent, Real(points - 1)), Real(-1))));
}

extern "C" __global__ void __launch_bounds__(THREADS) warp_adjoint(const Warp a) {
    __shared__ Real taps[FILTER + 2];
    if (threadIdx.x == 0) {
        taps[0] = taps[FILTER + 1] = 0;
#pragma unroll
        for (int k = 0; k < FILTER; ++k) taps[k + 1] = a.taps[k].get();
    }
    __syncthreads();
    const Place p(a.side);
    if (p.row >= a.side || p.column >= a.side) return;

    // Pixel j is read from positions within 6.5 of 2 j + 0.5. The inverse map turns that square into a box of points.
    const Map map(a, p.sample);
    const Real inverse = 1 / (map.xx * map.yy - map.xy * map.yx), radius = Real(6.5) * fabs(inverse);
    const int last = a.side - 1, plane = a.points * a.points;
    Real sums[COLOURS] = {};
    for (int copy = 0; copy < 9; ++copy) {  // the pixel and its reflections; those of an edge are the edge itself
        const int jx = copy % 3 == 0 ? p.column : copy % 3 == 1 ? -p.column : 2 * last - p.column;
        const int jy = copy / 3 == 0 ? p.row : copy / 3 == 1 ? -p.row : 2 * last - p.row;
        if ((copy % 3 && jx == p.column) || (copy / 3 && jy == p.row)) continue;
        const Real dx = 2 * jx + Real(0.5) - map.x0, dy = 2 * jy + Real(0.5) - map.y0;
        int left, right, top, bottom;
        lines_around(map.middle + (map.yy * dx - map.xy * dy) * inverse, radius * (fabs(map.yy) + fabs(map.xy)), a.points, left, right);
        lines_around(map.middle + (map.xx * dy - map.yx * dx) * inverse, radius * (fabs(map.xx) + fabs(map.yx)), a.points, top, bottom);
        if (left > right) continue;
        for (int row = top; row <= bottom; ++row)
            for (int column = left; column <= right; ++column) {
                const Real weight = weight_of(taps, jx, map.x(column, row), a.side) * weight_of(taps, jy, map.y(column, row), a.side);
                if (weight == 0) continue;
                const Scalar* point = a.grids + (p.sample * a.channels * plane + row * a.points + column);
#pragma unroll
                for (int c = 0; c < COLOURS; ++c)
                    if (c < a.channels) sums[c] += weight * widen(fetch(point + c * plane));
            }
    }
#pragma unroll
    for (int c = 0; c < COLOURS; ++c)
        if (c < a.channels) a.images[((p.sample * a.channels + c) * a.side + p.row) * a.side + p.column] = narrow(sums[c]);
}
