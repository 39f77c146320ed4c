// Each thread makes one value of each channel. The adjoint gathers too, so it needs no atomics and is deterministic.
#include "warp.h"

constexpr int TILE_WIDTH = 8, TILE_HEIGHT = THREADS / TILE_WIDTH;  // a warp's 8 x 4 stay close at any rotation

struct Place {
    int sample, row, column;

    INLINE Place(int rows, int columns) {
        const u32 across = (columns + TILE_WIDTH - 1) / TILE_WIDTH, down = (rows + TILE_HEIGHT - 1) / TILE_HEIGHT;
        sample = blockIdx.x / across / down;
        row = blockIdx.x / across % down * TILE_HEIGHT + threadIdx.x / TILE_WIDTH;
        column = blockIdx.x % across * TILE_WIDTH + threadIdx.x % TILE_WIDTH;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) warp_forward(const Warp a) {
    const Place p(a.rows, a.columns);
    if (p.row >= a.rows || p.column >= a.columns) return;
    const Map map(a, p.sample);
    if (map.misses(a)) {
        for (int plane = p.sample * a.channels; plane < (p.sample + 1) * a.channels; ++plane) a.grids[(plane * a.rows + p.row) * a.columns + p.column] = Scalar();
        return;
    }
    const Footprint x(a, map.x(p.column, p.row), a.width), y(a, map.y(p.column, p.row), a.height);
    for (int plane = p.sample * a.channels; plane < (p.sample + 1) * a.channels; ++plane) {
        Real sum = 0;
#pragma unroll
        for (int v = 0; v < REACH; ++v) {
            const Scalar* line = a.images + (plane * a.height + y.pixels[v]) * a.width;
            Real across = 0;
#pragma unroll
            for (int u = 0; u < REACH; ++u) across += x.weights[u] * widen(fetch(line + x.pixels[u]));
            sum += y.weights[v] * across;
        }
        a.grids[(plane * a.rows + p.row) * a.columns + p.column] = narrow(sum);
    }
}

// The adjoint takes two steps. A block gathers the points into the doubled pixels around its SIDE x SIDE pixels, and
// filters those in shared memory. It does that for each reflection of its pixels that any point reads.
constexpr int SIDE = 16, DOUBLED = 2 * SIDE + FILTER - 2, ROUNDS = (DOUBLED * SIDE + THREADS - 1) / THREADS;
static_assert(SIDE * SIDE == THREADS, "a thread for each pixel");

// Finds the points that lie near a position.
struct Inverse {
    Real column_x, column_y, row_x, row_y;

    INLINE explicit Inverse(const Map& m) {
        const Real scale = 1 / (m.xx * m.yy - m.xy * m.yx);
        column_x = m.yy * scale, column_y = -m.xy * scale, row_x = -m.yx * scale, row_y = m.xx * scale;
    }

    // The box of the points that are less than `radius` from (x, y) along both axes. False if it has none.
    INLINE bool box(const Map& m, const Warp& a, Real x, Real y, Real radius, int& left, int& right, int& top, int& bottom) const {
        const Real dx = x - m.x0, dy = y - m.y0;
        between(m.middle_column + column_x * dx + column_y * dy, radius * (fabs(column_x) + fabs(column_y)), a.columns, left, right);
        between(m.middle_row + row_x * dx + row_y * dy, radius * (fabs(row_x) + fabs(row_y)), a.rows, top, bottom);
        return left <= right && top <= bottom;
    }

    // The ends are left out, so that a flip or a whole shift, which puts each point on a pixel, has one point to visit.
    static INLINE void between(Real centre, Real extent, int points, int& first, int& last) {
        first = int(floor(fmin(fmax(centre - extent, Real(-1)), Real(points)))) + 1;
        last = int(ceil(fmax(fmin(centre + extent, Real(points)), Real(-1)))) - 1;
    }
};

// Adds up, with their bilinear weights, the points that read the doubled pixel (x, y).
static INLINE void gather(const Warp& a, const Map& map, const Inverse& inverse, const Scalar* grids, int x, int y, Real (&sums)[COLOURS]) {
    const u32 plane = a.rows * a.columns;
    if (u32(x + 2 * (a.width - 1)) >= u32(6 * a.width - 4) || u32(y + 2 * (a.height - 1)) >= u32(6 * a.height - 4)) return;
    int left, right, top, bottom;
    if (!inverse.box(map, a, x, y, 1, left, right, top, bottom)) return;
    const Scalar *const second = grids + (a.channels > 1 ? plane : 0), *const third = grids + (a.channels > 2 ? 2 * plane : 0);
    Real row_x = map.x(left, top) - x, row_y = map.y(left, top) - y;  // from the pixel to the row's first point
    u32 row_start = top * a.columns + left;
#pragma unroll 1
    for (int row = top; row <= bottom; ++row, row_x += map.xy, row_y += map.yy, row_start += a.columns) {
        Real to_x = row_x, to_y = row_y;
        u32 at = row_start;
#pragma unroll 1
        do {
            const Real weight = fmax(1 - fabs(to_x), Real(0)) * fmax(1 - fabs(to_y), Real(0));
            sums[0] += weight * widen(fetch(grids + at));
            sums[1] += weight * widen(fetch(second + at));
            sums[2] += weight * widen(fetch(third + at));
            to_x += map.xx, to_y += map.yx;
        } while (at++ != row_start + (right - left));
    }
}

// One axis of a reflection of the block's pixels: copy 0 is the image, and 1 and 2 are before and after it.
struct Reflection {
    int lowest;  // of the pixels' places
    int own;     // this thread's place among them
    bool counts;  // The reflection of an edge is the edge itself.

    INLINE Reflection(int copy, int first, int within, int side) {
        const int mirror = copy == 2 ? side - 1 : 0;
        lowest = copy ? 2 * mirror - (first + SIDE - 1) : first;
        own = copy ? SIDE - 1 - within : within;
        counts = !copy || first + within != mirror;
    }
    // Doubled pixel i takes taps[2 j - i + 6] of pixel j.
    INLINE int first_doubled() const { return 2 * lowest + 7 - FILTER; }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) warp_adjoint(const Warp a) {
    __shared__ Real doubled[COLOURS][DOUBLED * DOUBLED];
    const u32 across = (a.width + SIDE - 1) / SIDE, down = (a.height + SIDE - 1) / SIDE, sample = blockIdx.x / across / down;
    const int first_row = blockIdx.x / across % down * SIDE, first_column = blockIdx.x % across * SIDE;
    const int row = threadIdx.x / SIDE, column = threadIdx.x % SIDE;
    const Map map(a, sample);
    const Inverse inverse(map);
    const Scalar* const grids = a.grids + sample * a.channels * a.rows * a.columns;

    Real sums[COLOURS] = {};
    const int copies = map.misses(a) ? 0 : 9;
#pragma unroll 1
    for (int copy = 0; copy < copies; ++copy) {
        const Reflection x(copy % 3, first_column, column, a.width), y(copy / 3, first_row, row, a.height);
        const Real half = Real(DOUBLED - 1) / 2;
        int left, right, top, bottom;
        if (!inverse.box(map, a, x.first_doubled() + half, y.first_doubled() + half, half + 1, left, right, top, bottom)) continue;

#pragma unroll 1
        for (u32 at = threadIdx.x; at < DOUBLED * DOUBLED; at += THREADS) {
            Real found[COLOURS] = {};
            gather(a, map, inverse, grids, x.first_doubled() + int(at % DOUBLED), y.first_doubled() + int(at / DOUBLED), found);
            UNROLLED for (int c = 0; c < COLOURS; ++c) doubled[c][at] = found[c];
        }
        __syncthreads();

        // The rows are filtered into registers, and then take the place of the doubled pixels.
        Real filtered[ROUNDS][COLOURS] = {};
        UNROLLED for (int round = 0; round < ROUNDS; ++round)
            if (const int line = round * SIDE + row; line < DOUBLED)
                UNROLLED for (int k = 0; k < FILTER; ++k)
                    UNROLLED for (int c = 0; c < COLOURS; ++c)
                        filtered[round][c] += a.taps[FILTER - 1 - k].get() * doubled[c][line * DOUBLED + 2 * x.own + k];
        __syncthreads();
        UNROLLED for (int round = 0; round < ROUNDS; ++round)
            UNROLLED for (int c = 0; c < COLOURS; ++c) doubled[c][round * THREADS + threadIdx.x] = filtered[round][c];
        __syncthreads();
        if (x.counts && y.counts)
            UNROLLED for (int k = 0; k < FILTER; ++k)
                UNROLLED for (int c = 0; c < COLOURS; ++c) sums[c] += a.taps[FILTER - 1 - k].get() * doubled[c][(2 * y.own + k) * SIDE + column];
        __syncthreads();
    }
    if (first_row + row >= a.height || first_column + column >= a.width) return;
    UNROLLED for (int c = 0; c < COLOURS; ++c)
        if (c < a.channels) a.images[((sample * a.channels + c) * a.height + first_row + row) * a.width + first_column + column] = narrow(sums[c]);
}
