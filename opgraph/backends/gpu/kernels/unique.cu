// The distinct values of each row in order of first appearance, in four launches and without sorting. Elements come as
// unsigned integers of their width. Which slot a value gets varies between runs; the result does not.
#include "common.cuh"

constexpr u32 vacant = ~0u;  // in the table; and as a slot, that of a NaN, which has none

// The bits that equal values share. `infinity` has the bits of the float type's, and is 0 for integers.
template <class Bits> __device__ inline Bits key_of(Bits bits, Bits infinity) {
    return infinity && Bits(bits << 1) == 0 ? 0 : bits;
}

__device__ inline u32 hash(u64 key) {
    constexpr u64 golden_ratio = 0x9e3779b97f4a7c15ull;
    key *= golden_ratio;
    return (key ^ key >> 32) * golden_ratio >> 32;
}

// Each row has a table of twice its length, whose slots end up with the earliest position of their value.
template <class Bits>
__global__ void find_slots(const Bits* __restrict__ x, u32* table, u32* slots, u32 size, Divisor length,
                           Bits infinity) {
    const u32 capacity = 2 * length.value;
    for_each_item(size, [&](u32 i) {
        const Bits key = key_of(x[i], infinity);
        if (infinity && Bits(key << 1) > Bits(infinity << 1)) {
            slots[i] = vacant;
            return;
        }
        const u32 base = length.quotient(i) * capacity;
        for (u32 probe = __umulhi(hash(key), capacity);; probe = probe + 1 < capacity ? probe + 1 : 0) {
            u32* slot = table + base + probe;
            u32 holder = *static_cast<volatile u32*>(slot);  // spares most repeats of a value the atomics
            if (holder == vacant) holder = atomicCAS(slot, vacant, i);
            if (holder != vacant && key_of(x[holder], infinity) != key) continue;
            if (holder != vacant && i < holder) atomicMin(slot, i);
            slots[i] = base + probe;
            return;
        }
    });
}

// The sum of `value` over the threads before this one in the block, and in `total` that over all.
__device__ inline u32 sum_before(u32 value, u32& total) {
    __shared__ u32 of_warp[warp_size];
    const u32 lane = threadIdx.x % warp_size, warp = threadIdx.x / warp_size;
    auto running_sum = [&](u32 sum) {
#pragma unroll
        for (u32 distance = 1; distance < warp_size; distance *= 2) {
            u32 earlier = __shfl_up_sync(whole_warp, sum, distance);
            if (lane >= distance) sum += earlier;
        }
        return sum;
    };
    const u32 in_warp = running_sum(value);
    if (lane == warp_size - 1) of_warp[warp] = in_warp;
    __syncthreads();
    const u32 own = lane < blockDim.x / warp_size ? of_warp[lane] : 0, through = running_sum(own);
    __syncthreads();
    total = __shfl_sync(whole_warp, through, warp_size - 1);
    return __shfl_sync(whole_warp, through - own, warp) + in_warp - value;
}

// Turns each slot into the position where its value first appears, and counts first appearances within tiles of a
// block's size. `ranks` has an entry past the last element.
__global__ void rank_in_tiles(const u32* __restrict__ table, u32* slots, u16* ranks, u32* tile_counts, u32 size) {
    for (u32 tile = blockIdx.x; tile * blockDim.x <= size; tile += gridDim.x) {
        const u32 i = tile * blockDim.x + threadIdx.x;
        u32 first = vacant, total;
        if (i < size) slots[i] = first = slots[i] == vacant ? i : table[slots[i]];
        const u32 rank = sum_before(first == i, total);
        if (i <= size) ranks[i] = rank;
        if (threadIdx.x == 0) tile_counts[tile] = total;
    }
}

// One block turns the counts into the sums before each tile, and puts the total after them.
__global__ void __launch_bounds__(1024) sum_tiles(u32* tile_counts, u32 tiles) {
    u32 carried = 0;
    for (u32 begin = 0; begin <= tiles; begin += blockDim.x) {
        const u32 tile = begin + threadIdx.x;
        u32 total;
        const u32 before = sum_before(tile < tiles ? tile_counts[tile] : 0, total);
        if (tile <= tiles) tile_counts[tile] = carried + before;
        carried += total;
    }
}

// `pads` is null for a single row whose y has just the distinct values.
template <class Bits, int Tile>
__global__ void write_unique(const Bits* __restrict__ x, const Bits* __restrict__ pads, const u32* __restrict__ firsts,
                             const u16* __restrict__ ranks, const u32* __restrict__ tile_starts, Bits* y, void* idx,
                             bool wide_indices, u32 size, Divisor length) {
    auto distinct_before = [&](u32 i) { return tile_starts[i / Tile] + ranks[i]; };
    for_each_item(size, [&](u32 i) {
        const u32 row = length.quotient(i), begin = row * length.value, earlier_rows = distinct_before(begin);
        const u32 first = firsts[i], place = distinct_before(first) - earlier_rows;
        store_index(idx, wide_indices, i, place);
        if (first == i) y[begin + place] = x[i];
        if (pads && i - begin >= distinct_before(begin + length.value) - earlier_rows) y[i] = pads[row];
    });
}
