// The CUDA filter for channels first. A thread makes COLUMNS x PLANAR_ROWS outputs. Pascal has few instructions to spend
// for each byte, so a row's loads are one address plus constants, and all that can be decided when compiling is.
#pragma once
#include "upfirdn2d.h"

enum Finish { STORE, ADD, ACTIVATE };

// The short filter's downsampling is only given rows of whole packs, and a padding of 1. See `cuda_launch`.
constexpr bool HALVING = DOWN == 2 && TAPS == 4;
constexpr int COLUMNS = HALVING ? PACK : 2, PLANAR_ROWS = DOWN == 2 ? 8 : 16;
constexpr int IN_COLUMNS = ((COLUMNS - 1) * DOWN + TAPS - 1) / UP + 1;

// Reads the pixels under a thread's columns. `in` points to column `left` of the row.
static INLINE void read_row(const Scalar* in, int left, int width, Real (&values)[IN_COLUMNS]) {
#pragma unroll
    for (int j = 0; j < IN_COLUMNS; ++j) {
        if (!HALVING || j == 0 || j == IN_COLUMNS - 1) {
            values[j] = widen(u32(left + j) < u32(width) ? fetch(in + j) : Scalar());
        } else if (j % PACK == 1) {
            const Pack<Scalar, PACK> pack = fetch(reinterpret_cast<const Pack<Scalar, PACK>*>(in + j));
            UNROLLED for (int w = 0; w < PACK; ++w) values[j + w] = widen(pack.items[w]);
        }
    }
}

template <Finish FINISH>
static INLINE void upfirdn2d_tile(const UpFirDn& a) {
    constexpr int IN_ROWS = ((PLANAR_ROWS - 1) * DOWN + TAPS - 1) / UP + 1;

    // Tiles start where the first tap meets an input pixel, so that each tap's pixel is known when compiling.
    const int shift = UP == 2 ? a.before & 1 : 0;
    const u32 across = (a.out_width + shift + COLUMNS - 1) / COLUMNS, down = (a.out_height + shift + PLANAR_ROWS - 1) / PLANAR_ROWS;
    const u32 thread = blockIdx.x * THREADS + threadIdx.x, strip = thread / across, plane = strip / down;
    if (plane >= u32(a.outer)) return;
    const int left = int(thread - strip * across) * COLUMNS - shift, top = int(strip - plane * down) * PLANAR_ROWS - shift;
    const int in_left = (left * DOWN - a.before) / UP, in_top = (top * DOWN - a.before) / UP;

    const u32 sample = FINISH == ACTIVATE ? plane / a.channels : 0;
    const Activation activation(a.activation);
    Real factors[3];
    UNROLLED for (int k = 0; k < 3; ++k) factors[k] = FINISH == ACTIVATE ? a.factors.at(k, sample, plane - sample * a.channels) : Real(0);

    // A row outside the image is read from the nearest inside, and then counts as zero.
    const int first_row = in_top < 0 ? 0 : in_top < a.in_height ? in_top : a.in_height - 1;
    // These addresses may lie outside the tensors, and are then not used.
    const Scalar* in = a.x + (i64(int(plane) * a.in_height + first_row) * a.in_width + in_left);
    const i64 first = i64(int(plane) * a.out_height + top) * a.out_width + left;
    Scalar* out = a.out + first;
    const Scalar* addend = FINISH == ADD ? a.addend + first : nullptr;
    const Real* noise = FINISH == ACTIVATE && a.noise ? a.noise + (i64(sample * a.noise_stride) + i64(top) * a.out_width + left) : nullptr;

    Real sums[PLANAR_ROWS][COLUMNS] = {};
#pragma unroll
    for (int i = 0; i < IN_ROWS; ++i) {
        Real values[IN_COLUMNS], filtered[COLUMNS] = {};
        read_row(in, in_left, a.in_width, values);
        in += u32(in_top + i) < u32(a.in_height - 1) ? u32(a.in_width) : 0;
        UNROLLED for (int c = 0; c < COLUMNS; ++c)
            UNROLLED for (int j = 0; j < IN_COLUMNS; ++j)
                if (const int k = j * UP - c * DOWN; k >= 0 && k < TAPS) filtered[c] += a.taps[k].get() * values[j];
        UNROLLED for (int c = 0; c < COLUMNS; ++c) filtered[c] = u32(in_top + i) < u32(a.in_height) ? filtered[c] : Real(0);
#pragma unroll
        for (int r = 0; r < PLANAR_ROWS; ++r) {
            const int k = i * UP - r * DOWN;
            if (k < 0 || k >= TAPS) continue;
            UNROLLED for (int c = 0; c < COLUMNS; ++c) sums[r][c] += a.taps[k].get() * filtered[c];
            if (k + UP < TAPS) continue;  // on to the store after the row's last tap

            const bool row_inside = u32(top + r) < u32(a.out_height);
            Pack<Scalar, COLUMNS> results;
            UNROLLED for (int c = 0; c < COLUMNS; ++c) {
                const bool inside = row_inside && (HALVING || u32(left + c) < u32(a.out_width));
                Real z = sums[r][c];
                if (FINISH == ADD) z += widen(inside ? fetch(addend + c) : Scalar());
                if (FINISH == ACTIVATE) z = activation.apply(factors[0] * z + factors[1] * (inside && a.noise ? fetch(noise + c) : Real(0)) + factors[2]);
                results.items[c] = narrow(z);
                if (!HALVING && inside) out[c] = results.items[c];
            }
            if (HALVING && row_inside) *reinterpret_cast<Pack<Scalar, COLUMNS>*>(out) = results;
            out += a.out_width, addend += a.out_width, noise += a.out_width;
        }
    }
}
