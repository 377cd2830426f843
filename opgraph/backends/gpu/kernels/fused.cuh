// What the source that fused.py generates is built from.
#pragma once
#include "common.cuh"

// The names that the tables in expressions.py use. A half never gets here: it is widened first.
namespace expression {

constexpr float zero = 0, one = 1;
template <class T> constexpr T finite_min = -3.40282347e38f;
template <> inline constexpr f64 finite_min<f64> = -1.7976931348623157e308;

template <class A, class B> __device__ inline auto where(bool condition, A a, B b) { return condition ? a : b; }
template <class A, class B> __device__ inline auto maximum(A a, B b) { return where(a > b || is_nan(a), a, b); }
template <class A, class B> __device__ inline auto minimum(A a, B b) { return where(a < b || is_nan(a), a, b); }
template <class T> __device__ inline T absolute(T x) { return fabs(x); }
template <class T> __device__ inline T sigmoid(T x) { return 1 / (1 + exp(-x)); }
template <class T> __device__ inline T pow_half(T x) { return x < finite_min<T> ? -x : fabs(sqrt(x)); }  // as C's pow
template <class T> __device__ inline T nan_for_minus_inf(T x) { return where(x < finite_min<T>, x * zero, x); }

// x * gate, where a gate of 0 closes on -inf too.
template <class T> __device__ inline T gated(T x, T gate) { return maximum(x, finite_min<T>) * gate; }
template <class T> __device__ inline T gelu(T x) { return gated(x, erfc(T(-0.7071067811865476) * x) / 2); }
template <class T> __device__ inline T gelu_tanh(T x) {
    return gated(x, sigmoid(T(1.5957691216057308) * x * (1 + T(0.044715) * x * x)));
}

// What QuantizeLinear gives, as a float from `low` to `high`. NaN gives `low`.
__device__ inline f32 quantized(f32 x, f32 scale, f32 origin, f32 low, f32 high) {
    f32 code = rintf(x / scale) + origin;
    return is_nan(code) ? low : minimum(maximum(code, low), high);
}

// An integer as the unsigned one in which its sums and products wrap around.
template <class T> __device__ inline typename Choose<sizeof(T) == 8, u64, u32>::type wrapping(T x) { return x; }

// A float as an integer, with the card's own result where C++ leaves that undefined: it saturates at 32 or 64 bits.
template <class To, class From> __device__ inline To truncated(From x) {
    using Unsigned = decltype(wrapping(To()));
    using Word = typename Choose<is_signed_integer<To>, decltype(i32() + To()), Unsigned>::type;
    if (is_nan(x)) return sizeof(From) == 8 || sizeof(To) == 8 ? To(Unsigned(1) << (8 * sizeof(Word) - 1)) : 0;
    return To(x <= From(lowest<Word>()) ? lowest<Word>() : x >= From(highest<Word>()) ? highest<Word>() : Word(x));
}

// A link's result as its own dtype holds it, so that a chain rounds and overflows where its nodes would.
template <class T, class From> __device__ inline Accumulator<T> held_as(From x) {
    if constexpr (is_float<From> && !is_float<T> && !is_same<T, bool>) return truncated<T>(x);
    else return widen(convert<T>(x));
}

}  // namespace expression

// N neighbours, or one element N times.
template <int N, class T> __device__ inline Pack<T, N> fetch(const T* at, u32 stride) {
    if (stride) return load<N>(at);
    T value = *at;
    return make_pack<T, N>([=](int) { return value; });
}
