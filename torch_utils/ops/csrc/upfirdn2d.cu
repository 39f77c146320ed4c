// A block loads one tile into shared memory, filters its rows, and then its columns.
// The build defines UP, DOWN, TAPS and the three tile shapes.
#include "upfirdn2d.h"

// One output of a line whose inputs are STRIDE apart. `start` is its first tap's place in u, from the line's first input.
template <int STRIDE>
static INLINE Real filter_line(const UpFirDn& a, const Real* line, int start) {
    const int first = (start + UP - 1) / UP;  // start > -UP
    const bool odd = first * UP != start;     // the even taps meet inserted zeros
    Real sum = 0;
#pragma unroll
    for (int j = 0; j < TAPS / UP; ++j) {
        // Constant indices keep the taps in the constant bank.
        const Real tap = odd ? a.taps[j * UP + UP - 1].get() : a.taps[j * UP].get();
        sum += tap * line[(first + j) * STRIDE];
    }
    return sum;
}

template <int OUTER, int HEIGHT, int WIDTH, int INNER>
static INLINE void upfirdn2d_tile(const UpFirDn& a) {
    constexpr int IN_HEIGHT = ((HEIGHT - 1) * DOWN + TAPS - 1) / UP + 1, IN_WIDTH = ((WIDTH - 1) * DOWN + TAPS - 1) / UP + 1;
    __shared__ Real loaded[OUTER * IN_HEIGHT * IN_WIDTH * INNER];
    __shared__ Real across[OUTER * IN_HEIGHT * WIDTH * INNER];

    // Only the grid's first axis is long enough, so it holds all four.
    u32 block = blockIdx.x;
    const u32 tiles_inner = divide_up<INNER>(a.inner), tiles_x = divide_up<WIDTH>(a.out_width), tiles_y = divide_up<HEIGHT>(a.out_height);
    const int inner0 = block % tiles_inner * INNER;
    block /= tiles_inner;
    const int out_x0 = block % tiles_x * WIDTH;
    block /= tiles_x;
    const int out_y0 = block % tiles_y * HEIGHT, outer0 = block / tiles_y * OUTER;
    const int start_x = out_x0 * DOWN - a.before, in_x0 = divide_up<UP>(start_x);
    const int start_y = out_y0 * DOWN - a.before, in_y0 = divide_up<UP>(start_y);

    for (u32 i = threadIdx.x; i < OUTER * IN_HEIGHT * IN_WIDTH * INNER; i += THREADS) {
        const int c = inner0 + int(i % INNER), x = in_x0 + int(i / INNER % IN_WIDTH);
        const int y = in_y0 + int(i / (INNER * IN_WIDTH) % IN_HEIGHT), n = outer0 + int(i / (INNER * IN_WIDTH * IN_HEIGHT));
        const bool inside = n < a.outer && y >= 0 && y < a.in_height && x >= 0 && x < a.in_width && c < a.inner;
        loaded[i] = inside ? widen(a.x[((n * a.in_height + y) * a.in_width + x) * a.inner + c]) : Real(0);
    }
    __syncthreads();

    for (u32 i = threadIdx.x; i < OUTER * IN_HEIGHT * WIDTH * INNER; i += THREADS) {
        const int c = i % INNER, x = i / INNER % WIDTH, row = i / (INNER * WIDTH);
        across[i] = filter_line<INNER>(a, loaded + row * IN_WIDTH * INNER + c, start_x + x * DOWN - in_x0 * UP);
    }
    __syncthreads();

    const Activation activation(a.activation);
    for (u32 i = threadIdx.x; i < OUTER * HEIGHT * WIDTH * INNER; i += THREADS) {
        const int column = i % (INNER * WIDTH), row = i / (INNER * WIDTH) % HEIGHT, plane = i / (INNER * WIDTH * HEIGHT);
        const int n = outer0 + plane, y = out_y0 + row, x = out_x0 + column / INNER, c = inner0 + column % INNER;
        if (n >= a.outer || y >= a.out_height || x >= a.out_width || c >= a.inner) continue;
        const Real* line = across + plane * IN_HEIGHT * WIDTH * INNER + column;
        const int at = ((n * a.out_height + y) * a.out_width + x) * a.inner + c;
        Real value = filter_line<WIDTH * INNER>(a, line, start_y + row * DOWN - in_y0 * UP);
        if (a.addend) value += widen(a.addend[at]);
        if (UP == 1 && DOWN == 1 && a.factors.rows) {
            const int sample = INNER > 1 ? n : n / a.channels, channel = INNER > 1 ? c : n % a.channels;
            const Real noise = a.noise ? fetch(a.noise + (sample * a.noise_stride + y * a.out_width + x)) : Real(0);
            const Table& f = a.factors;
            value = activation.apply(f.at(0, sample, channel) * value + f.at(1, sample, channel) * noise + f.at(2, sample, channel));
        }
        a.out[at] = narrow(value);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) upfirdn2d_wide(const UpFirDn a) { upfirdn2d_tile<WIDE_TILE>(a); }
extern "C" __global__ void __launch_bounds__(THREADS) upfirdn2d_small(const UpFirDn a) { upfirdn2d_tile<SMALL_TILE>(a); }
extern "C" __global__ void __launch_bounds__(THREADS) upfirdn2d_deep(const UpFirDn a) { upfirdn2d_tile<DEEP_TILE>(a); }
