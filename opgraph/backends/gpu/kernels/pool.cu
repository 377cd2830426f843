// Max and average pooling, a thread to a window. Neighbouring windows share cache lines, so x leaves memory once.
#include "windows.cuh"

// Calls `visit(value, cell, is_real)` in row-major order. For a window of K by K the loops unroll, and a tap in the
// padding repeats the nearest real one, so that no branch keeps the loads apart. K is 0 for any other window.
template <int K, class T, class Visit>
__device__ inline void for_each_tap(const T* x, const Pooling& p, const Place& at, Visit visit) {
    const Range rows = p.down.real_taps(at.row), columns = p.across.real_taps(at.column);
    const T* plane = x + at.plane * p.cells();
    auto tap = [&](i32 i, i32 j, bool is_real) {
        u32 cell = p.down.cell(at.row, i) * p.across.length.value + p.across.cell(at.column, j);
        visit(widen(plane[cell]), cell, is_real);
    };
    if constexpr (K == 0) {
        for (i32 i = rows.first; i <= rows.last; ++i)
            for (i32 j = columns.first; j <= columns.last; ++j) tap(i, j, true);
    } else {
#pragma unroll
        for (i32 n = 0; n < K * K; ++n) {
            i32 i = rows.clamp(n / K), j = columns.clamp(n % K);
            tap(i, j, i == n / K && j == n % K);
        }
    }
}

// Either output may be null.
template <class T, int K>
__global__ void max_pool(const T* __restrict__ x, T* __restrict__ y, void* argmax, u32 count, Pooling p) {
    for_each_item(count, [&](u32 window) {
        const Place at(window, p.down.count, p.across.count);
        Accumulator<T> best = 0;
        u32 winner = 0;
        bool is_first = true;
        for_each_tap<K>(x, p, at, [&](Accumulator<T> value, u32 cell, bool) {
            if (is_first | overtakes(value, best, true)) best = value, winner = cell;
            is_first = false;
        });
        if (y) y[window] = convert<T>(best);
        if (argmax) store_index(argmax, p.wide_indices, window, winner + p.counts_planes * at.plane * p.cells());
    });
}

template <class T, int K>
__global__ void average_pool(const T* __restrict__ x, T* __restrict__ y, u32 count, Pooling p) {
    for_each_item(count, [&](u32 window) {
        const Place at(window, p.down.count, p.across.count);
        Accumulator<T> sum = 0;
        i32 cells = 0;
        for_each_tap<K>(x, p, at, [&](Accumulator<T> value, u32, bool is_real) {
            if (is_real) sum += value, ++cells;
        });
        y[window] = convert<T>(sum / cells);
    });
}
