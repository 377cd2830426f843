// Max and average pooling, a thread to a window. Neighbouring windows share cache lines, so x leaves memory once.
#include "windows.cuh"

// Calls `visit(cell, is_real)` in row-major order. For a window of K by K the loops unroll, and a tap in the
// padding repeats the nearest real one, so that no branch keeps the loads apart. K is 0 for any other window.
template <int K, class Visit> __device__ inline void for_each_tap(const Pooling& p, const Place& at, Visit visit) {
    const Range rows = p.down.real_taps(at.row), columns = p.across.real_taps(at.column);
    auto tap = [&](i32 i, i32 j, bool is_real) {
        visit(p.down.cell(at.row, i) * p.across.length.value + p.across.cell(at.column, j), is_real);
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
        for_each_tap<K>(p, at, [&](u32 cell, bool) {
            const Accumulator<T> value = widen(x[at.plane * p.cells() + cell]);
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
        for_each_tap<K>(p, at, [&](u32 cell, bool is_real) {
            const Accumulator<T> value = widen(x[at.plane * p.cells() + cell]);
            if (is_real) sum += value, ++cells;
        });
        y[window] = convert<T>(sum / p.divisor(at.row, at.column, cells));
    });
}

// With the channels last, a thread takes N of them in one window. `packs` is how many threads that makes for a window.
template <class T, bool Averages, int N, int K>
__global__ void pool_channels(const T* __restrict__ x, T* __restrict__ y, u32 count, Pooling p, Divisor packs) {
    for_each_item(count, [&](u32 item) {
        const Place at(packs.quotient(item), p.down.count, p.across.count);
        auto pooled = make_pack<Accumulator<T>, N>([](int) { return Averages ? 0 : lowest<f32>(); });
        i32 cells = 0;
        for_each_tap<K>(p, at, [&](u32 cell, bool is_real) {
            const auto values = load<N>(x + ((at.plane * p.cells() + cell) * packs.value + packs.remainder(item)) * N);
            cells += is_real;
#pragma unroll
            for (int k = 0; k < N; ++k) {
                const Accumulator<T> value = widen(values[k]);
                if constexpr (Averages) pooled[k] += is_real ? value : 0;
                else pooled[k] = overtakes(value, pooled[k], true) ? value : pooled[k];
            }
        });
        const i32 divisor = p.divisor(at.row, at.column, cells);
        store(y + item * N, make_pack<T, N>([&](int k) { return Averages ? pooled[k] / divisor : pooled[k]; }));
    });
}
