// A team is the threads that share one row: a single thread, a part of a warp, a warp, or a whole block.
#pragma once

#include "common.cuh"

constexpr int max_team = 512;  // as in base.py; a larger block would leave a thread too few registers
constexpr int loads_in_flight = 4;  // for each thread; fewer would leave the memory bus idle

// Calls `visit(pack, i)` with the N elements at `base + i * stride`, for i in range(begin, end, step).
template <int N, class T, class Visit>
__device__ inline void stream_packs(const T* base, u32 stride, u32 begin, u32 end, u32 step, Visit visit) {
    for (u32 i = begin; i < end; i += loads_in_flight * step) {
        Words<T, N> packs[loads_in_flight];
#pragma unroll
        for (int k = 0; k < loads_in_flight; ++k)
            if (i + k * step < end) packs[k] = load_words<N>(base + (i + k * step) * stride);
#pragma unroll
        for (int k = 0; k < loads_in_flight; ++k)
            if (i + k * step < end) visit(same_bits<Pack<T, N>>(packs[k]), i + k * step);
    }
}

template <class State> __device__ inline State shuffle_xor(const State& state, int lanes) {
    struct Pieces {
        u32 items[sizeof(State) / 4];
    } words = same_bits<Pieces>(state);
#pragma unroll
    for (u32& word : words.items) word = __shfl_xor_sync(whole_warp, word, lanes);
    return same_bits<State>(words);
}

struct Team {
    u32 size;  // a power of two; above a warp, that of the block
    u32 lane;
    bool has_row;  // the last block may have teams to spare, which still take part in the shuffles

    __device__ bool leads() const { return has_row && lane == 0; }

    // Calls `visit(pack, i)` for this thread's share of the row, in rising order. `i` is where the pack starts.
    // A packed row, whose stride is 1, is read 16 bytes at a time between its first and last aligned address.
    template <class T, class Visit>
    __device__ void walk(const T* row, u32 length, u32 stride, bool packed, Visit visit) const {
        constexpr u32 n = Pack<T>::size;
        if (!has_row) return;
        u32 head = packed ? min(length, (0u - u32(u64(row) / sizeof(T))) % n) : length;
        u32 tail = length - (length - head) % n;
        stream_packs<1>(row, stride, lane, head, size, visit);
        stream_packs<n>(row, 1, head + lane * n, tail, size * n, visit);
        for (u32 i = tail + lane; i < length; i += size) visit(load<1>(row + i), i);
    }

    // Merges the states of all lanes in a fixed order, and gives each lane the result. `merge` must commute.
    template <class State, class Merge> __device__ State reduce(State state, Merge merge) const {
        __shared__ State of_warp[max_team / warp_size];
        state = butterfly(state, min(size, u32(warp_size)), merge);
        if (size <= warp_size) return state;
        if (lane % warp_size == 0) of_warp[lane / warp_size] = state;
        __syncthreads();
        state = of_warp[lane & (size / warp_size - 1)];
        __syncthreads();
        return butterfly(state, size / warp_size, merge);
    }

    template <class T> __device__ T sum(T value) const {
        return reduce(value, [](T a, T b) { return a + b; });
    }

  private:
    template <class State, class Merge> __device__ static State butterfly(State state, u32 lanes, Merge merge) {
        for (u32 distance = lanes / 2; distance; distance /= 2) state = merge(state, shuffle_xor(state, distance));
        return state;
    }
};

// Calls `body(team, row)` in all threads of a block together. A team without a row is given row 0.
template <class Body> __device__ inline void for_each_row(u32 rows, u32 team_size, Body body) {
    const int shift = __ffs(team_size) - 1;
    const u32 teams = blockDim.x >> shift;
    for (u32 first = blockIdx.x * teams; first < rows; first += gridDim.x * teams) {
        u32 row = first + (threadIdx.x >> shift);
        body(Team{team_size, threadIdx.x & (team_size - 1), row < rows}, row < rows ? row : 0);
    }
}
