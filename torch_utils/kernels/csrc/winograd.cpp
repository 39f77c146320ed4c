// A tile's channels go through its transform as vectors. With channels last they are read and written in place. In any
// other case, and at the image's edges, they pass through a copy.
#include <algorithm>

#include "parallel.h"
#include "winograd.h"

#ifdef __AVX512F__
constexpr u32 LANES = 64 / sizeof(Real);
#else
constexpr u32 LANES = 32 / sizeof(Real);
#endif
typedef Real Lanes __attribute__((vector_size(LANES * sizeof(Real)), aligned(sizeof(Real)), may_alias));

// A square of vectors.
struct Grid {
    Real* first;
    size_t row_stride, column_stride;
    INLINE Lanes& at(int row, int column) const { return *reinterpret_cast<Lanes*>(first + row * row_stride + column * column_stride); }
};

template <class T>
__attribute__((noinline)) static void apply(const Grid from, const Grid to) {
    T::template tile<Lanes>([&](int row, int column) -> const Lanes& { return from.at(row, column); }, [&](int row, const auto& values) {
        UNROLLED for (int column = 0; column < T::TO; ++column) to.at(row, column) = values[column];
    });
}

// Copies `lanes` channels, a stride apart, to or from a vector.
template <bool TO_VECTOR, class Value>
static INLINE void exchange(Value* values, size_t stride, u32 lanes, Lanes& vector) {
    if constexpr (sizeof(Value) == sizeof(Real))
        if (stride == 1 && lanes == LANES) return void(TO_VECTOR ? vector = *reinterpret_cast<Lanes*>(values) : *reinterpret_cast<Lanes*>(values) = vector);
#pragma GCC unroll 1
    for (u32 lane = 0; lane < lanes; ++lane, values += stride) {
        if (TO_VECTOR) vector[lane] = widen(*values);
        else *values = narrow_as(Value(), Real(vector[lane]));
    }
}

template <class G, Stage WHICH>
static void transform(const Winograd& a, i64 begin, i64 end) {
    typedef Transform<G, WHICH> T;
    constexpr bool READS = WHICH != OUTPUT;  // the image
    const size_t pitch = size_t(a.count) * a.channels;
    Real image_copy[T::SIDE * T::SIDE * LANES] = {}, points_copy[G::POINTS * G::POINTS * LANES] = {};

    for (u32 place = begin; place < end; ++place) {
        const Square<T> square(a, a.first + place, 0);
        const bool whole = square.has(a, 0, 0) && square.has(a, T::SIDE - 1, T::SIDE - 1);
        for (u32 channel = 0; channel < a.channels; channel += LANES) {
            const u32 lanes = std::min(LANES, a.channels - channel), plane = channel * a.channel_stride;
            Real* const own = a.points + (size_t(place / a.run) * a.channels + channel) * a.run + place % a.run;
            const bool image_in_place = sizeof(Scalar) == sizeof(Real) && whole && a.channel_stride == 1 && lanes == LANES;
            const bool points_in_place = a.run == 1 && lanes == LANES;
            const Grid image = image_in_place ? Grid{reinterpret_cast<Real*>(square.at(a, 0, 0) + plane), a.row_stride, a.column_stride}
                                              : Grid{image_copy, T::SIDE * LANES, LANES};
            const Grid points = points_in_place ? Grid{own, G::POINTS * pitch, pitch} : Grid{points_copy, G::POINTS * LANES, LANES};

            const auto copy_image = [&] {
#pragma GCC unroll 1
                for (int at = 0; at < T::SIDE * T::SIDE; ++at) {
                    const int row = at / T::SIDE, column = at % T::SIDE;
                    if (square.has(a, row, column)) exchange<READS>(square.at(a, row, column) + plane, a.channel_stride, lanes, image.at(0, at));
                    else image.at(0, at) = Lanes{};
                }
            };
            const auto copy_points = [&] {
#pragma GCC unroll 1
                for (int at = 0; at < G::POINTS * G::POINTS; ++at) exchange<!READS>(own + at * pitch, a.run, lanes, points.at(0, at));
            };
            if (READS ? !image_in_place : !points_in_place) READS ? copy_image() : copy_points();
            apply<T>(READS ? image : points, READS ? points : image);
            if (READS ? !points_in_place : !image_in_place) READS ? copy_points() : copy_image();
        }
    }
}

extern "C" void winograd(const Winograd& a, int threads) {
    static constexpr decltype(&transform<Same, INPUT>) stages[3][3] = {
        {transform<Same, INPUT>, transform<Same, OUTPUT>, transform<Same, GRADIENT>},
        {transform<Down, INPUT>, transform<Down, OUTPUT>, transform<Down, GRADIENT>},
        {transform<Up, INPUT>, transform<Up, OUTPUT>},
    };
    in_parallel(threads, a.count, 36 * a.channels, [&](i64 begin, i64 end) { stages[a.geometry][a.stage](a, begin, end); });
}
