// What goes before and after cuDNN's attention.
#include "team.cuh"

// A mask as cuDNN reads it: addends, in rows that start on 16 bytes.
template <class T, class Mask>
__global__ void align_mask(const Mask* mask, T* aligned, u32 count, Divisor pitch, u32 keys) {
    for_each_item(count, [&](u32 item) {
        u32 row = pitch.quotient(item), key = item - row * pitch.value;
        if (key >= keys) aligned[item] = convert<T>(0.f);
        else if constexpr (is_same<Mask, bool>) aligned[item] = mask[row * keys + key] ? convert<T>(0.f) : lowest<T>();
        else aligned[item] = mask[row * keys + key];
    });
}

struct Strides {
    u32 batch, head, position;

    __device__ u32 at(u32 b, u32 h, u32 p) const { return b * batch + h * head + p * position; }
};

// What a query gives if its softmax is not defined.
enum Undefined : u32 { stays_nan, weighs_nothing, zero_if_blind };  // as in vendor/attention.py

struct Heads {
    u32 rows, heads, queries, keys, share, size, value_size, is_causal;
    Undefined undefined;
    Strides q, k, v, mask, y;
};

struct Query {
    u32 batch, head, position;

    __device__ Query(const Heads& all, u32 row)
        : batch(row / all.queries / all.heads), head(row / all.queries % all.heads), position(row % all.queries) {}
    __device__ u32 in(const Strides& strides) const { return strides.at(batch, head, position); }
};

// Whether a row holds nothing but zeros and NaN. Nearly all rows answer at their first load.
template <class T> __device__ inline bool is_suspect(const T* row, u32 length) {
    for (u32 i = 0; i < length; i += Pack<T>::size) {
        const auto pack = load<Pack<T>::size>(row + i);
        bool has_number = false;
#pragma unroll
        for (int j = 0; j < Pack<T>::size; ++j) has_number |= fabsf(widen(pack[j])) > 0;
        if (has_number) return false;
    }
    return true;
}

template <class T> __device__ inline f32 times_zero(const T* row, u32 length) {
    f32 sum = 0;
    for (u32 i = 0; i < length; i += Pack<T>::size) {
        const auto pack = load<Pack<T>::size>(row + i);
#pragma unroll
        for (int j = 0; j < Pack<T>::size; ++j) sum += 0.f * widen(pack[j]);
    }
    return sum;
}

// One row of the result, by a warp, in the order of steps that the operator defines.
template <class T>
__device__ inline void attend(const T* q, const T* k, const T* v, const T* mask, T* y, const Heads& all, f32 scale,
                              Query query, Team warp) {
    const f32 hidden = lowest<f32>();
    const u32 shared = query.head / all.share;
    const auto largest = [](f32 a, f32 b) { return overtakes(a, b, false) ? a : b; };
    const auto addend = [&](u32 key) { return mask ? widen(mask[query.in(all.mask) + key]) : 0.f; };
    const auto score = [&](u32 key) {
        if (all.is_causal && key > query.position) return hidden;
        const T *left = q + query.in(all.q), *right = k + all.k.at(query.batch, shared, key);
        f32 sum = 0;
        for (u32 i = 0; i < all.size; ++i) sum += widen(left[i]) * widen(right[i]);
        return sum * scale + addend(key);
    };
    T* row = y + query.in(all.y);

    // Padding makes whole rows of -inf common, so those are settled without reading a key.
    f32 peak = hidden, total = 0;
    for (u32 key = warp.lane; key < all.keys; key += warp_size) peak = largest(peak, addend(key));
    peak = warp.reduce(peak, largest);
    if (peak != hidden) {
        peak = hidden;
        for (u32 key = warp.lane; key < all.keys; key += warp_size) peak = largest(peak, score(key));
        peak = warp.reduce(peak, largest);
    }
    if (peak == hidden) {
        f32 fill = all.undefined == stays_nan ? peak - peak : 0.f;
        if (all.undefined == weighs_nothing) {  // the values still count, unless all are finite
            for (u32 key = warp.lane; key < all.keys; key += warp_size)
                fill += times_zero(v + all.v.at(query.batch, shared, key), all.value_size);
            fill = warp.sum(fill);
        }
        if (all.undefined != weighs_nothing || fill == 0) {
            for (u32 i = warp.lane; i < all.value_size; i += warp_size) row[i] = convert<T>(fill);
            return;
        }
    }

    for (u32 key = warp.lane; key < all.keys; key += warp_size) total += expf(score(key) - peak);
    total = warp.sum(total);
    for (u32 i = warp.lane; i - warp.lane < all.value_size; i += warp_size) {
        f32 sum = 0;
        for (u32 first = 0; first < all.keys; first += warp_size) {
            f32 own = first + warp.lane < all.keys ? expf(score(first + warp.lane) - peak) / total : 0.f;
            if (all.undefined == weighs_nothing && is_nan(own)) own = 0;
            for (u32 key = first; key < min(first + warp_size, all.keys); ++key) {
                const f32 weight = __shfl_sync(whole_warp, own, key - first);
                if (i < all.value_size) sum += weight * widen(v[all.v.at(query.batch, shared, key) + i]);
            }
        }
        if (i < all.value_size) row[i] = convert<T>(sum);
    }
}

// cuDNN gives zeros or NaN where a softmax is not defined, or where a huge mask overflows. This does such rows again.
template <class T>
__global__ void mend_attention(const T* q, const T* k, const T* v, const T* mask, T* y, Heads all, f32 scale) {
    const Team warp{warp_size, threadIdx.x % warp_size, true};
    for (u32 row = global_thread(); row - threadIdx.x < all.rows; row += grid_threads()) {
        const bool is_mine = row < all.rows && is_suspect(y + Query(all, row).in(all.y), all.value_size);
        __syncthreads();  // other threads will write the row that this one has read
        for (u32 lanes = __ballot_sync(whole_warp, is_mine); lanes; lanes &= lanes - 1)
            attend(q, k, v, mask, y, all, scale, Query(all, row - warp.lane + __ffs(lanes) - 1), warp);
    }
}
