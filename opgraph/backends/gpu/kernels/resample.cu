// Resize, from tables that the host has made: for each place along an axis of y, the cells of x that it blends.
#include "common.cuh"

constexpr int resized_axes = 3;  // as in resample.py

struct Resampling {
    Layout<1 + resized_axes> layout;  // the offset in x along the other axes, and that of each axis's taps
    u32 starts[resized_axes], taps[resized_axes];
};

template <int Axis, int N, class T>
__device__ inline Pack<Accumulator<T>, N> blend(const T* x, const u32* offsets, const Accumulator<T>* weights,
                                                const Resampling& r, const u32 (&places)[1 + resized_axes]) {
    if constexpr (Axis == resized_axes) {
        const Pack<T, N> pack = load<N>(x);
        return make_pack<Accumulator<T>, N>([&](int k) { return pack[k]; });
    } else {
        auto sums = make_pack<Accumulator<T>, N>([](int) { return -0.f; });  // which keeps the sign of a lone zero
        const u32 first = r.starts[Axis] + places[1 + Axis];
#pragma unroll(Axis + 1 == resized_axes ? 4 : 1)
        for (u32 tap = first; tap < first + r.taps[Axis]; ++tap) {
            const auto terms = blend<Axis + 1, N>(x + offsets[tap], offsets, weights, r, places);
#pragma unroll
            for (int k = 0; k < N; ++k) sums[k] += terms[k] * weights[tap];
        }
        return sums;
    }
}

template <class T, int N>
__global__ void resample(const T* __restrict__ x, const u32* __restrict__ offsets,
                         const Accumulator<T>* __restrict__ weights, T* __restrict__ y, u32 count, Resampling r) {
    for_each_item(count, [&](u32 item) {
        const auto at = r.layout.locate(item * N);
        const auto sums = blend<0, N>(x + at.of[0], offsets, weights, r, at.of);
        store(y + item * N, make_pack<T, N>([&](int k) { return sums[k]; }));
    });
}
