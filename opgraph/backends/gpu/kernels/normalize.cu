// Softmax and the normalisations, a team to a row. A row leaves memory once; later passes find it in the cache.
#include "team.cuh"

// The sum of exp(x - peak) over some elements. `peak` ignores a NaN, and the sum keeps it.
template <class Real> struct Exponentials {
    Real peak, sum;

    // While all elements are -inf they add nothing, though -inf less -inf is NaN.
    __device__ Real term(Real x) const { return exponential(x - (peak == lowest<Real>() ? 0 : peak)); }

    __device__ void raise_peak(Real candidate) {
        const Real old = peak;
        peak = max(peak, candidate);
        sum *= term(old);
    }

    __device__ static Exponentials merge(Exponentials a, Exponentials b) {
        Exponentials high = a.peak < b.peak ? b : a, low = a.peak < b.peak ? a : b;
        return {high.peak, high.sum + low.sum * high.term(low.peak)};
    }
};

// Along the middle axis of (outer, length, inner); `rows` is outer times inner. Float64 spills if two blocks must fit.
template <class T>
__global__ void __launch_bounds__(max_team, sizeof(T) < 8 ? 2 : 1)
    softmax(const T* __restrict__ x, T* __restrict__ y, u32 rows, u32 length, Divisor inner, u32 team_size) {
    using Real = Accumulator<T>;
    const u32 stride = inner.value;
    for_each_row(rows, team_size, [&](const Team& team, u32 row) {
        const u32 begin = inner.quotient(row) * length * stride + inner.remainder(row);
        Exponentials<Real> all{lowest<Real>(), 0};
        team.walk(x + begin, length, stride, stride == 1, [&](auto pack, u32) {
            Real peak = widen(pack[0]);
#pragma unroll
            for (int k = 1; k < pack.size; ++k) peak = max(peak, widen(pack[k]));
            all.raise_peak(peak);
#pragma unroll
            for (int k = 0; k < pack.size; ++k) all.sum += all.term(widen(pack[k]));
        });
        all = team.reduce(all, [](auto a, auto b) { return Exponentials<Real>::merge(a, b); });
        const Real share = 1 / all.sum;
        team.walk(x + begin, length, stride, stride == 1, [&](auto pack, u32 i) {
            auto weight = [&](int k) { return exponential(widen(pack[k]) - all.peak) * share; };
            store(y + begin + i * stride, make_pack<T, decltype(pack)::size>(weight));
        });
    });
}

template <class Real> struct Moments {
    Real mean, inverse_deviation;

    __device__ Real standard(Real x) const { return (x - mean) * inverse_deviation; }
};

// Two passes, since the mean of the squares less the squared mean cancels badly. The mean is 0 unless it `centres`.
template <class T, class Real>
__device__ inline Moments<Real> moments_of(const Team& team, const T* row, u32 length, bool packed, Real epsilon,
                                           bool centres) {
    auto mean_of = [&](auto term) {
        Real sum = 0;
        team.walk(row, length, 1, packed, [&](auto pack, u32) {
#pragma unroll
            for (int k = 0; k < pack.size; ++k) sum += term(widen(pack[k]));
        });
        return team.sum(sum) / length;
    };
    const Real mean = centres ? mean_of([](Real value) { return value; }) : 0;
    return {mean, 1 / sqrt(mean_of([&](Real value) { return (value - mean) * (value - mean); }) + epsilon)};
}

// LayerNormalization if it `centres`, else RMSNormalization. `bias`, `means` and `inverse_deviations` may be null.
// With a `residual`, it writes x + residual to `total` and normalises that. A thread reads back only what it wrote.
template <class T>
__global__ void __launch_bounds__(max_team)
    normalize(const T* __restrict__ x, const T* __restrict__ residual, const T* __restrict__ scale,
              const T* __restrict__ bias, T* __restrict__ y, T* total, Accumulator<T>* means,
              Accumulator<T>* inverse_deviations, u32 rows, u32 length, u32 team_size, Accumulator<T> epsilon,
              bool centres) {
    using Real = Accumulator<T>;
    const bool packed = length % Pack<T>::size == 0;  // or a row would not line up with the scale
    for_each_row(rows, team_size, [&](const Team& team, u32 row) {
        const u32 begin = row * length;
        if (residual)
            team.walk(x + begin, length, 1, packed, [&](auto pack, u32 i) {
                constexpr int n = decltype(pack)::size;
                const Pack<T, n> added = load<n>(residual + begin + i);
                store(total + begin + i, make_pack<T, n>([&](int k) { return widen(pack[k]) + widen(added[k]); }));
            });
        const T* source = (residual ? total : x) + begin;
        const Moments<Real> moments = moments_of(team, source, length, packed, epsilon, centres);
        team.walk(source, length, 1, packed, [&](auto pack, u32 i) {
            constexpr int n = decltype(pack)::size;
            const Pack<T, n> factors = load<n>(scale + i), offsets = bias ? load<n>(bias + i) : factors;
            store(y + begin + i, make_pack<T, n>([&](int k) {
                      const Real scaled = moments.standard(widen(pack[k])) * widen(factors[k]);
                      return bias ? scaled + widen(offsets[k]) : scaled;
                  }));
        });
        if (means && team.leads()) means[row] = moments.mean;
        if (inverse_deviations && team.leads()) inverse_deviations[row] = moments.inverse_deviation;
    });
}

// A row is a group of channels in one sample. Each channel has so many `cells`, one scale and one bias.
template <class T>
__global__ void __launch_bounds__(max_team, 1)
    normalize_groups(const T* __restrict__ x, const T* __restrict__ scale, const T* __restrict__ bias,
                     T* __restrict__ y, u32 rows, u32 length, u32 team_size, Accumulator<T> epsilon, Divisor cells,
                     Divisor channels) {
    const bool packed = cells.value % Pack<T>::size == 0;  // or a pack could span two channels
    for_each_row(rows, team_size, [&](const Team& team, u32 row) {
        const u32 begin = row * length;
        const auto moments = moments_of(team, x + begin, length, true, epsilon, true);
        team.walk(x + begin, length, 1, packed, [&](auto pack, u32 i) {
            const u32 channel = channels.remainder(cells.quotient(begin + i));
            store(y + begin + i, make_pack<T, decltype(pack)::size>([&](int k) {
                      return moments.standard(widen(pack[k])) * widen(scale[channel]) + widen(bias[channel]);
                  }));
        });
    });
}
