// Kernels that only move elements, whatever their dtype. A thread moves a word of one or more elements.
#include "common.cuh"

template <int Bytes>
using Word = typename Choose<Bytes == 1, u8, typename Choose<Bytes == 2, u16, Pack<u32, (Bytes + 3) / 4>>::type>::type;

template <int Bytes>
__device__ inline void move_word(const void* from, u32 source, void* to, u32 target, u32 itemsize) {
    *reinterpret_cast<Word<Bytes>*>(static_cast<char*>(to) + u64(target) * itemsize) =
        *reinterpret_cast<const Word<Bytes>*>(static_cast<const char*>(from) + u64(source) * itemsize);
}

struct Copies {
    u32 itemsize, per_word;
    struct {
        u32 words, source, target;
        Layout<2> layout;
    } each[4];
};

// Up to four strided copies, one for each row of the grid.
template <int Bytes>
__global__ void copy(const void* from0, void* to0, const void* from1, void* to1, const void* from2, void* to2,
                     const void* from3, void* to3, const __grid_constant__ Copies copies) {
    const u32 which = blockIdx.y;
    const void* from = which == 0 ? from0 : which == 1 ? from1 : which == 2 ? from2 : from3;
    void* to = which == 0 ? to0 : which == 1 ? to1 : which == 2 ? to2 : to3;
    const auto& own = copies.each[which];
    for_each_item(own.words, [&](u32 word) {
        const auto at = own.layout.locate(word * copies.per_word);
        move_word<Bytes>(from, own.source + at.of[0], to, own.target + at.of[1], copies.itemsize);
    });
}

constexpr int tile_side = 32, tile_threads = 256;  // as in move.py

// Turns matrices of x, tile by tile through shared memory, so that both the reads and the writes coalesce.
// `tiles` gives a tile's offsets in x and in y, and its first row and column in x.
template <int Bytes>
__global__ void transpose(const void* x, void* y, u32 count, Layout<4> tiles, u32 rows, u32 columns, u32 x_pitch,
                          u32 y_pitch) {
    __shared__ Word<Bytes> tile[tile_side][tile_side + 1];
    constexpr u32 step = tile_threads / tile_side;
    const u32 lane = threadIdx.x % tile_side, line = threadIdx.x / tile_side;
    for (u32 number = blockIdx.x; number < count; number += gridDim.x) {
        const auto at = tiles.locate(number);
        const u32 height = rows - at.of[2], width = columns - at.of[3];
#pragma unroll
        for (u32 k = 0; k < tile_side; k += step)
            if (line + k < height && lane < width)
                tile[line + k][lane] = static_cast<const Word<Bytes>*>(x)[at.of[0] + (line + k) * x_pitch + lane];
        __syncthreads();
#pragma unroll
        for (u32 k = 0; k < tile_side; k += step)
            if (line + k < width && lane < height)
                static_cast<Word<Bytes>*>(y)[at.of[1] + (line + k) * y_pitch + lane] = tile[lane][line + k];
        __syncthreads();
    }
}

struct Gathering {
    u32 itemsize, per_word, words, wide_indices;
    Layout<2> layout;  // of x, but for the axes that are indexed, and of the indices
    u32 depth;         // how many neighbouring indices pick one place
    struct {
        u32 length, stride;
    } indexed[max_axes];
};

template <int Bytes>
__global__ void gather(const void* x, const void* indices, void* y,
                       const __grid_constant__ Gathering g, ErrorFlag* flag) {
    for_each_item(g.words, [&](u32 word) {
        const auto at = g.layout.locate(word * g.per_word);
        u32 source = at.of[0];
        for (u32 k = 0; k < g.depth; ++k)
            source += from_front(load_index(indices, g.wide_indices, at.of[1] + k), g.indexed[k].length, flag) *
                      g.indexed[k].stride;
        move_word<Bytes>(x, source, y, word * g.per_word, g.itemsize);
    });
}

// Writes a cache of [batch, heads, slots, size]: the old rows up to each sample's start, the new rows, and then zeros.
// `layout` gives a word's sample, its slot, and its offsets in `fresh` and in `old` if it were in their first rows.
template <int Bytes>
__global__ void append(const void* fresh, const i64* starts, const void* old, void* y, u32 words, Layout<4> layout,
                       u32 fresh_rows, u32 fresh_pitch, u32 old_rows, u32 old_pitch) {
    using W = Word<Bytes>;
    for_each_item(words, [&](u32 word) {
        const auto at = layout.locate(word);
        const u32 slot = at.of[1], start = starts[at.of[0]];
        W value = {};
        if (slot < min(start, old_rows)) value = static_cast<const W*>(old)[at.of[3] + slot * old_pitch];
        if (slot - start < fresh_rows) value = static_cast<const W*>(fresh)[at.of[2] + (slot - start) * fresh_pitch];
        static_cast<W*>(y)[word] = value;
    });
}

template <class T> __global__ void count_from(T* y, u32 count, T start, T step) {
    for_each_item(count, [&](u32 i) { y[i] = T(u64(start) + i * u64(step)); });
}
