// Each output row is made in two steps: the input rows under the filter are summed into a padded line,
// and that line is filtered along itself.
#include <algorithm>
#include <vector>

#include "parallel.h"
#include "upfirdn2d.h"

// out[i] = sum over j of taps[j] * sources[j][i * IN_STRIDE], written OUT_STRIDE apart.
template <int COUNT, int IN_STRIDE, int OUT_STRIDE, class In, class Out>
static INLINE void combine(const In* const (&sources)[COUNT], const Real (&taps)[COUNT], Out* __restrict out, int length) {
#pragma omp simd
    for (int i = 0; i < length; ++i) {
        Real sum = 0;
#pragma GCC unroll 12
        for (int j = 0; j < COUNT; ++j) sum += taps[j] * widen(sources[j][i * IN_STRIDE]);
        out[i * OUT_STRIDE] = narrow_as(Out(), sum);
    }
}

// Stores a filtered row through the activation. `factors` is [3, inner].
static void activate_row(const UpFirDn& a, const Real* z, const Real* factors, const Real* noise, Scalar* out) {
    const Activation activation(a.activation);
    const int inner = a.inner, width = a.out_width;
    if (inner == 1) {
        INDEPENDENT
        for (int x = 0; x < width; ++x) out[x] = narrow(activation.apply(factors[0] * z[x] + factors[1] * noise[x] + factors[2]));
        return;
    }
    for (int x = 0; x < width; ++x, z += inner, out += inner) {
        const Real here = noise[x];
        INDEPENDENT
        for (int c = 0; c < inner; ++c) out[c] = narrow(activation.apply(factors[c] * z[c] + factors[inner + c] * here + factors[2 * inner + c]));
    }
}

template <int UP, int DOWN, int TAPS>
static void filter_rows(const UpFirDn& a, i64 begin, i64 end) {
    constexpr int COUNT = TAPS / UP;  // the taps that do not meet an inserted zero
    Real taps[UP][COUNT];
    for (int k = 0; k < TAPS; ++k) taps[k % UP][k / UP] = a.taps[k].get();

    const int inner = a.inner, in_row = a.in_width * inner, out_row = a.out_width * inner;
    const int left = std::max(0, a.before), reach = divide_up<UP>(a.out_width * DOWN - a.before) + COUNT;
    std::vector<Real> padded(size_t(left + std::max(a.in_width, reach)) * inner);
    const std::vector<Scalar> zeros(in_row);
    std::vector<Real> filtered(out_row), factors(3 * inner), no_noise(a.out_width);
    Real* const line = padded.data() + left * inner;

    for (i64 row = begin; row < end; ++row) {
        const i64 plane = row / a.out_height;
        const int start_y = int(row - plane * a.out_height) * DOWN - a.before, first_y = divide_up<UP>(start_y);
        const Scalar* rows[COUNT];
        for (int j = 0, y = first_y; j < COUNT; ++j, ++y)
            rows[j] = y >= 0 && y < a.in_height ? a.x + (plane * a.in_height + y) * in_row : zeros.data();
        combine<COUNT, 1, 1>(rows, taps[first_y * UP - start_y], line, in_row);

        // In NCHW the vectors run along the row, a phase at a time. So they do in NHWC without a stride; else along a pixel.
        const auto filter_line = [&](auto* out) {
            const bool whole_row = inner == 1 || UP * DOWN == 1;
            for (int x = 0; x < (whole_row ? std::min(UP, a.out_width) : a.out_width); ++x) {
                const int start_x = x * DOWN - a.before, first_x = divide_up<UP>(start_x);
                const Real* columns[COUNT];
                for (int j = 0; j < COUNT; ++j) columns[j] = line + (first_x + j) * inner;
                if (whole_row) combine<COUNT, DOWN, UP>(columns, taps[first_x * UP - start_x], out + x, divide_up<UP>(out_row - x));
                else combine<COUNT, 1, 1>(columns, taps[first_x * UP - start_x], out + x * inner, inner);
            }
        };
        Scalar* const out = a.out + row * out_row;
        if (!a.addend && !a.factors.rows) {
            filter_line(out);
            continue;
        }
        filter_line(filtered.data());
        if (a.addend) {
            INDEPENDENT
            for (int i = 0; i < out_row; ++i) out[i] = narrow(filtered[i] + widen(a.addend[row * out_row + i]));
            continue;
        }
        const i64 y = row % a.out_height, sample = plane * inner / a.channels, channel = plane * inner % a.channels;
        if (row == begin || y == 0)
            for (int i = 0; i < 3 * inner; ++i) factors[i] = a.factors.at(i / inner, sample, channel + i % inner);
        activate_row(a, filtered.data(), factors.data(), a.noise ? a.noise + sample * a.noise_stride + y * a.out_width : no_noise.data(), out);
    }
}

extern "C" void upfirdn2d(const UpFirDn& a, int threads) {
    auto* const filter = a.tap_count == 12 ? (a.up == 2 ? filter_rows<2, 1, 12> : filter_rows<1, 2, 12>)
                         : a.up == 2       ? filter_rows<2, 1, 4>
                         : a.down == 2     ? filter_rows<1, 2, 4>
                                           : filter_rows<1, 1, 4>;
    in_parallel(threads, i64(a.outer) * a.out_height, i64(a.out_width) * a.inner, [&](i64 begin, i64 end) { filter(a, begin, end); });
}
