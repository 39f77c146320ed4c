#include "adam.h"
#include "parallel.h"

template <bool AVERAGE>
static void update(const Adam a, i64 begin, i64 end) {
    INDEPENDENT
    for (i64 i = begin; i < end; ++i) adam_element<AVERAGE>(a, i);
}

extern "C" void adam(const Adam& a, int threads) {
    in_parallel(threads, a.size, 4, [&](i64 begin, i64 end) { (a.average ? update<true> : update<false>)(a, begin, end); });
}
