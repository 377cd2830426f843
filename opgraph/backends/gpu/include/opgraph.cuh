// What every kernel may use: CudaKernel puts it before the source. NVRTC has no standard library to offer.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace og {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f16 = __half;
using bf16 = __nv_bfloat16;
using f32 = float;
using f64 = double;

constexpr int warp_size = 32;
constexpr u32 whole_warp = 0xffffffffu;

template <class A, class B> constexpr bool is_same = false;
template <class T> constexpr bool is_same<T, T> = true;

template <class T, class... Choices> constexpr bool is_one_of = (is_same<T, Choices> || ...);
template <class T> constexpr bool is_half = is_one_of<T, f16, bf16>;
template <class T> constexpr bool is_float = is_half<T> || is_one_of<T, f32, f64>;
template <class T> constexpr bool is_signed_integer = is_one_of<T, i8, i16, i32, long, i64>;
template <class T> constexpr bool is_unsigned_integer = is_one_of<T, u8, u16, u32, unsigned long, u64>;

template <bool Condition, class Then, class Else> struct Choose { using type = Then; };
template <class Then, class Else> struct Choose<false, Then, Else> { using type = Else; };

// The type that T is summed and compared in.
template <class T> using Accumulator = typename Choose<is_half<T>, f32, T>::type;

// A cast between any two element types. Not all casts to and from the half types exist, so these go through float.
template <class To, class From> __device__ inline To convert(From value) {
    if constexpr (is_same<To, From>) return value;
    else if constexpr (is_half<To> && is_same<From, f64>) return To(value);  // rounds once
    else if constexpr (is_half<To> || is_half<From>) return To(f32(value));
    else return To(value);
}

template <class T> __device__ inline Accumulator<T> widen(T value) { return convert<Accumulator<T>>(value); }

template <class T> __device__ inline bool is_nan(T value) { return widen(value) != widen(value); }

// The ends of a type's order: the infinities for floats.
template <class T> __device__ inline T highest() {
    if constexpr (is_float<T>) return convert<T>(__int_as_float(0x7f800000));
    else if constexpr (is_signed_integer<T>) return T(~0ull >> (65 - 8 * sizeof(T)));
    else return T(~0ull);
}

template <class T> __device__ inline T lowest() {
    if constexpr (is_float<T>) return convert<T>(-highest<f32>());
    else if constexpr (is_signed_integer<T>) return T(-highest<T>() - 1);
    else return T(0);
}

// N neighbours that move together, 16 bytes unless told otherwise. The address must be aligned to their size, or to 16.
template <class T, int N = 16 / sizeof(T)> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
    static constexpr int size = N;
    T items[N];

    __device__ T& operator[](int i) { return items[i]; }
    __device__ const T& operator[](int i) const { return items[i]; }
};

// The start and the step of a grid-stride loop.
__device__ inline i64 global_thread() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline i64 grid_threads() { return i64(gridDim.x) * blockDim.x; }

// Takes a Python ErrorFlag. The kernel goes on after `raise`, so it must stay in bounds regardless.
struct ErrorFlag {
    u32 raised;

    __device__ void raise() { atomicOr(&raised, 1u); }
};

}  // namespace og
