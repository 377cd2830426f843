// The gradients of pooling. Each cell gathers from its windows in row-major order, with no float atomics, so every run
// gives the same bits. Integers come as unsigned, whose sums wrap.
#include "windows.cuh"

// A thread takes N neighbours in a row, and calls `add(sums, at, row, column, window)` for each window over them.
template <int N, class T, class Add> __device__ inline void gather(T* dx, u32 count, const Pooling& p, Add add) {
    for_each_item(count, [&](u32 item) {
        const Place at(item * N, p.down.length, p.across.length);
        const Range rows = p.down.windows_over(at.row, at.row);
        const Range columns = p.across.windows_over(at.column, at.column + N - 1);
        Accumulator<T> sums[N] = {};
        for (i32 row = rows.first; row <= rows.last; ++row)
            for (i32 column = columns.first; column <= columns.last; ++column)
                add(sums, at, row, column, at.plane * p.windows() + row * p.across.count.value + column);
        store(dx + item * N, make_pack<T, N>([&](int k) { return sums[k]; }));
    });
}

template <class T, int N>
__global__ void average_pool_grad(const T* __restrict__ dy, T* __restrict__ dx, u32 count, Pooling p) {
    gather<N>(dx, count, p, [&](Accumulator<T>* sums, const Place& at, i32 row, i32 column, u32 window) {
        Accumulator<T> share = widen(dy[window]) / (p.down.real_taps(row).size() * p.across.real_taps(column).size());
#pragma unroll
        for (int k = 0; k < N; ++k)
            if (p.across.spans(column, at.column + k)) sums[k] += share;
    });
}

// A stray is an argmax outside its own window, where gathering does not find it. Unless `strays` is null, this
// marks the planes that have one, for `redo_planes_with_strays`, and raises the flag for an argmax outside the plane.
template <class T, int N>
__global__ void max_pool_grad(const T* __restrict__ dy, const void* __restrict__ argmax, T* __restrict__ dx, u32 count,
                              Pooling p, u32* strays, ErrorFlag* out_of_range) {
    gather<N>(dx, count, p, [&](Accumulator<T>* sums, const Place& at, i32 row, i32 column, u32 window) {
        const u64 index = load_index(argmax, p.wide_indices, window);
        const Accumulator<T> gradient = widen(dy[window]);
        const u32 cell = index, own = at.row * p.across.length.value + at.column;
#pragma unroll
        for (int k = 0; k < N; ++k)
            if (cell == own + k) sums[k] += gradient;

        // Of the threads that see a window, the one with its top left corner checks it.
        const i32 top = max(p.down.start(row), 0), left = max(p.across.start(column), 0);
        if (!strays || top != at.row || u32(left - at.column) >= N) return;
        if (index >= p.cells()) return out_of_range->raise();
        const Divisor& width = p.across.length;
        if (!p.down.spans(row, width.quotient(cell)) || !p.across.spans(column, width.remainder(cell)))
            atomicOr(strays + at.plane, 1u);
    });
}

// A block is one warp. It takes a tile of a plane, reads the whole plane's argmax, and adds what lands there in order.
template <class T, int Tile>
__global__ void redo_planes_with_strays(const T* dy, const void* argmax, T* dx, u32 planes, Pooling p,
                                        const u32* strays) {
    __shared__ Accumulator<T> sums[Tile];
    const u32 tiles = (p.cells() + Tile - 1) / Tile, lane = threadIdx.x;
    for (u32 item = blockIdx.x; item < planes * tiles; item += gridDim.x) {
        const u32 plane = item / tiles, begin = item % tiles * Tile, size = min(u32(Tile), p.cells() - begin);
        if (!strays[plane]) continue;
        for (u32 i = lane; i < size; i += warp_size) sums[i] = 0;
        __syncwarp();
        for (u32 first = 0; first < p.windows(); first += warp_size) {
            const u32 window = plane * p.windows() + first + lane;
            const u64 i = first + lane < p.windows() ? u64(load_index(argmax, p.wide_indices, window)) - begin : size;
            const Accumulator<T> gradient = i < size ? widen(dy[window]) : 0;
            for (u32 waiting = __ballot_sync(whole_warp, i < size); waiting; waiting &= waiting - 1) {
                if (lane + 1 == __ffs(waiting)) sums[i] += gradient;
                __syncwarp();
            }
        }
        for (u32 i = lane; i < size; i += warp_size) dx[plane * p.cells() + begin + i] = convert<T>(sums[i]);
    }
}

// `winners` is null for an average. A thread writes 16 bytes of dx, which may straddle planes.
template <class T>
__global__ void global_pool_grad(const T* __restrict__ dy, const i32* __restrict__ winners, T* __restrict__ dx,
                                 u32 size, Divisor cells, f64 divisor, ErrorFlag* out_of_range) {
    constexpr u32 n = Pack<T>::size;
    for_each_item((size + n - 1) / n, [&](u32 item) {
        const u32 begin = item * n;
        u32 plane = cells.quotient(begin), cell = cells.remainder(begin), winner = 0;
        T gradient = convert<T>(0);
        const Pack<T> pack = make_pack<T, n>([&](int k) {
            if (cell == cells.value) cell = 0, ++plane;
            if ((k == 0 || cell == 0) && begin + k < size) {
                gradient = winners ? dy[plane] : convert<T>(widen(dy[plane]) / Accumulator<T>(divisor));
                if (winners) winner = winners[plane];
                if (cell == 0 && winner >= cells.value) out_of_range->raise();
            }
            return cell++ == winner || !winners ? gradient : convert<T>(0);
        });
        if (begin + n <= size) return store(dx + begin, pack);
#pragma unroll
        for (u32 k = 0; k < n; ++k)
            if (begin + k < size) dx[begin + k] = pack[k];
    });
}
