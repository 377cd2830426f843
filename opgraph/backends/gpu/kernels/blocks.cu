// Products with weights that stay packed: W[n, k] = (code - zero) * scale, with a zero and a scale for each block.
#include "fused.cuh"
#include "team.cuh"

constexpr int run = 16;  // the codes that a thread takes at once; a block has whole runs
constexpr int team_columns = 4;  // as in blocks.py. They share each load of x

struct Blocks {
    u32 columns, depth, count;  // `count` is that of the blocks in a row of W
    Divisor runs;               // in a block
};

template <int Bits> struct Run {
    Pack<u32, run * Bits / 32> codes;
    u32 zero, block;

    __device__ static Run at(const u8* w, const u8* zeros, const Blocks& b, u32 column, u32 number) {
        const u32 block = column * b.count + b.runs.quotient(number);
        const u32* words =
            reinterpret_cast<const u32*>(w) + (column * b.count * b.runs.value + number) * (run * Bits / 32);
        return {load<run * Bits / 32>(words), zeros[block], block};
    }

    // The code less the zero. Each becomes the low bits of 2^23, which is far quicker than converting an integer.
    __device__ f32 operator[](int k) const {
        constexpr u32 big = 0x4b000000;
        const u32 bytes = Bits == 8 ? codes[k * Bits / 32] : codes[k * Bits / 32] >> (k % 2 * 4) & 0x0f0f0f0f;
        return __uint_as_float(__byte_perm(bytes, big, 0x7440 + k * Bits / 8 % 4)) - __uint_as_float(big | zero);
    }
};

enum Activation : u32 { none, clip, gelu, gelu_tanh, silu, hardswish };  // as in ops/tuned.py

template <class Real> __device__ inline Real activated(Real y, u32 activation, bool spelled_out, Real low, Real high) {
    namespace e = expression;
    if (activation == none) return y;
    if (activation == clip) return e::minimum(e::maximum(y, low), high);
    if (spelled_out) y = e::nan_for_minus_inf(y);
    if (activation == gelu) return e::gelu(y);
    if (activation == gelu_tanh) return e::gelu_tanh(y);
    return e::gated(y, activation == silu ? e::sigmoid(y) : e::minimum(e::maximum(y / 6 + Real(0.5), e::zero), e::one));
}

// A team takes M rows of x and four of W. `bias` and `residual` may be null.
template <class T, int Bits, int M>
__global__ void __launch_bounds__(128, sizeof(T) == 8 ? 2 : M == 1 ? 6 : 3)
    multiply_blocks(const T* __restrict__ x, const u8* __restrict__ w, const T* __restrict__ scales,
                    const u8* __restrict__ zeros, const T* __restrict__ bias, const T* __restrict__ residual,
                    T* __restrict__ y, u32 rows, Blocks b, u32 team_size, u32 activation, bool spelled_out,
                    Accumulator<T> low, Accumulator<T> high) {
    using Real = Accumulator<T>;
    using Sums = Pack<Real, team_columns>;
    const u32 row_groups = (rows + M - 1) / M;
    const u32 tiles = row_groups * ((b.columns + team_columns - 1) / team_columns);
    for_each_row(tiles, team_size, [&](const Team& team, u32 tile) {
        const u32 first_row = tile % row_groups * M, first_column = tile / row_groups * team_columns;
        Sums sums[M] = {};
        for (u32 k = team.lane * run; k < b.depth; k += team.size * run) {
            Run<Bits> weights[team_columns];
            Real factors[team_columns];
#pragma unroll
            for (int c = 0; c < team_columns; ++c) {  // a row or a column past the last repeats it
                weights[c] = Run<Bits>::at(w, zeros, b, min(first_column + c, b.columns - 1), k / run);
                factors[c] = widen(scales[weights[c].block]);
            }
            Sums parts[M] = {};
            constexpr int n = Pack<T>::size;
#pragma unroll
            for (int i = 0; i < run; i += n) {
#pragma unroll
                for (int m = 0; m < M; ++m) {
                    const T* at = x + (min(first_row + m, rows - 1) * b.depth + k + i);
                    const auto words = b.depth % run ? load_singly<n>(at, 1, b.depth - k - i) : load_words<n>(at);
                    const auto values = same_bits<Pack<T>>(words);
#pragma unroll
                    for (int j = 0; j < n * team_columns; ++j)
                        parts[m][j % team_columns] +=
                            widen(values[j / team_columns]) * weights[j % team_columns][i + j / team_columns];
                }
            }
#pragma unroll
            for (int j = 0; j < M * team_columns; ++j) sums[j % M][j / M] += parts[j % M][j / M] * factors[j / M];
        }
#pragma unroll
        for (int m = 0; m < M; ++m)
            sums[m] = team.reduce(sums[m], [](Sums a, Sums b) {
                return make_pack<Real, team_columns>([&](int c) { return a[c] + b[c]; });
            });
        for (u32 own = team.lane; own < M * team_columns && team.has_row; own += team.size) {
            const u32 row = first_row + own / team_columns, column = first_column + own % team_columns;
            if (row >= rows || column >= b.columns) continue;
            Real sum = 0;
#pragma unroll
            for (u32 j = 0; j < M * team_columns; ++j)
                sum = j == own ? sums[j / team_columns][j % team_columns] : sum;
            if (bias) sum += widen(bias[column]);
            if (residual) sum += widen(residual[row * b.columns + column]);
            y[row * b.columns + column] = convert<T>(activated(sum, activation, spelled_out, low, high));
        }
    });
}

// Writes W as [columns, depth], a thread to a run.
template <class T, int Bits>
__global__ void unpack_blocks(const u8* __restrict__ w, const T* __restrict__ scales, const u8* __restrict__ zeros,
                              T* __restrict__ unpacked, Blocks b) {
    const u32 runs = (b.depth + run - 1) / run;
    for_each_item(b.columns * runs, [&](u32 item) {
        const u32 column = item / runs, k = item % runs * run;
        const auto weights = Run<Bits>::at(w, zeros, b, column, k / run);
        const Accumulator<T> factor = widen(scales[weights.block]);
        const auto values = make_pack<T, run>([&](int i) { return weights[i] * factor; });
        T* at = unpacked + (column * b.depth + k);
        if (b.depth % run == 0) return store(at, values);
#pragma unroll
        for (int i = 0; i < run; ++i)
            if (k + i < b.depth) at[i] = values[i];
    });
}
