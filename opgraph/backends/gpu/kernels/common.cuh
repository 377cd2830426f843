// What the built-in kernels share. Every array starts on 16 bytes and has fewer than 2^31 elements, because base.py
// launches a larger tensor in slabs. So offsets are 32 bits wide.
#pragma once

using namespace og;

// Division by a number that is fixed at resize, as a multiplication and a shift. Right for dividends below 2^31.
struct Divisor {
    u32 value, multiplier, shift;

    __device__ u32 quotient(u32 n) const { return (__umulhi(n, multiplier) + n) >> shift; }
    __device__ u32 remainder(u32 n) const { return n - quotient(n) * value; }
};

constexpr int max_axes = 6;  // as in base.py

// The axes that a launch walks, innermost first, with each operand's stride along them. A negative stride wraps around.
template <int Operands> struct Layout {
    u32 rank;
    struct {
        Divisor size;
        u32 strides[Operands];
    } axes[max_axes];

    struct Offsets {
        u32 of[Operands];
    };

    // Where each operand has its element for this item.
    __device__ Offsets locate(u32 item) const {
        Offsets offsets = {};
#pragma unroll
        for (u32 axis = 0; axis < max_axes; ++axis) {
            if (axis >= rank) break;
            u32 rest = axes[axis].size.quotient(item), index = item - rest * axes[axis].size.value;
#pragma unroll
            for (int k = 0; k < Operands; ++k) offsets.of[k] += index * axes[axis].strides[k];
            item = rest;
        }
        return offsets;
    }
};

template <class Body> __device__ inline void for_each_item(u32 count, Body body) {
    for (u32 item = blockIdx.x * blockDim.x + threadIdx.x; item < count; item += gridDim.x * blockDim.x) body(item);
}

template <class To, class From> __device__ inline To same_bits(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// A pack on its way to or from memory. As whole words, narrow elements do not take a register each.
template <class T, int N>
using Words = typename Choose<(sizeof(T) < 4 && N * sizeof(T) >= 4), Pack<u32, (N * sizeof(T) + 3) / 4>, Pack<T, N>>::type;

template <int N, class T> __device__ inline Words<T, N> load_words(const T* at) {
    return *reinterpret_cast<const Words<T, N>*>(at);
}

template <int N, class T> __device__ inline Pack<T, N> load(const T* at) {
    return same_bits<Pack<T, N>>(load_words<N>(at));
}

template <class T, int N> __device__ inline void store(T* at, const Pack<T, N>& pack) {
    *reinterpret_cast<Words<T, N>*>(at) = same_bits<Words<T, N>>(pack);
}

// The pack of `element(0)` to `element(N - 1)`, each converted to T.
template <class T, int N, class Element> __device__ inline Pack<T, N> make_pack(Element element) {
    Pack<T, N> pack;
#pragma unroll
    for (int k = 0; k < N; ++k) pack[k] = convert<T>(element(k));
    return pack;
}

// Up to N elements at any stride, and then zeros. Not inlined, since it is rare and would be much of a kernel's code.
template <int N, class T> __device__ __noinline__ Words<T, N> load_singly(const T* at, u32 stride, i32 count) {
    return same_bits<Words<T, N>>(make_pack<T, N>([&](i32 i) { return i < count ? at[i * stride] : convert<T>(0.f); }));
}

__device__ inline f32 exponential(f32 x) { return expf(x); }
__device__ inline f64 exponential(f64 x) { return exp(x); }

// An index tensor is int64 if `wide`, else int32. A flag, not a template argument, which would double the instances.
__device__ inline i64 load_index(const void* indices, bool wide, u32 at) {
    return wide ? static_cast<const i64*>(indices)[at] : static_cast<const i32*>(indices)[at];
}

// An index that may count from the end. One out of range raises the flag, and stands for 0.
__device__ inline u32 from_front(i64 index, u32 length, ErrorFlag* flag) {
    if (index >= -i64(length) && index < length) return index < 0 ? index + length : index;
    flag->raise();
    return 0;
}

__device__ inline void store_index(void* indices, bool wide, u32 at, u32 index) {
    if (wide) static_cast<i64*>(indices)[at] = index;
    else static_cast<i32*>(indices)[at] = i32(index);
}

// Whether a value takes the maximum from one that came before it.
template <class T> __device__ inline bool overtakes(T later, T earlier, bool last_nan_wins) {
    return (later > earlier) | (is_nan(later) & (last_nan_wins | !is_nan(earlier)));
}
