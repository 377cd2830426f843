// CUDA's keywords and built-in functions for g++. The half types are NVIDIA's own.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>

#include <cstring>
#include <typeinfo>
#include <utility>

#include "runtime.h"

#undef __host__
#undef __device__
#undef __global__
#undef __constant__
#undef __shared__
#undef __forceinline__
#undef __launch_bounds__
#undef __grid_constant__
#undef assert
#define __host__
#define __device__
#define __global__
#define __constant__
#define __shared__ thread_local
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __grid_constant__
#define assert(condition) ((condition) ? void() : emu::trap("assertion failed: " #condition))

#define threadIdx (emu::thread_index())
#define blockIdx (emu::block_index())
#define blockDim (emu::block_dim())
#define gridDim (emu::grid_dim())
constexpr int warpSize = 32;

namespace emu {

[[noreturn, gnu::noipa]] inline void trap(const char* why) { fail(__builtin_return_address(0), "%s", why); }

template <class To, class From> To reinterpret(From value) {
    To result{};
    __builtin_memcpy(static_cast<void*>(&result), &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}

// A source outside the lane's own section of the warp stands for the lane itself.
template <class T> T shuffle(unsigned mask, T value, int source, int width) {
    static_assert(sizeof(T) <= sizeof(Bits), "a shuffle moves one number");
    if (width < 1 || width > 32 || width & (width - 1)) trap("a shuffle's width must be a power of two, at most 32");
    int first = lane() & -width;
    bool inside = source >= first && source < first + width;
    return reinterpret<T>(meet(WarpOp::shuffle, mask, reinterpret<Bits>(value), inside ? source : lane()));
}

template <class T, class Update> T atomically(T* address, Update update) {
    T old = reinterpret<T>(atomic_load(address, sizeof(T)));
    atomic_store(address, sizeof(T), reinterpret<Bits>(T(update(old))));
    return old;
}

// What `extern __shared__ T name[];` is initialised with, once toolchain.py has made it a pointer.
struct DynamicShared {
    template <class T> operator T*() const { return reinterpret_cast<T*>(dynamic_shared); }
};

// The arguments are the launcher's memory, so reading them must not look like an access by the kernel.
template <class T> [[gnu::no_sanitize("thread", "undefined")]] T argument(void** arguments, int index) {
    return *static_cast<T*>(arguments[index]);
}

template <class... Parameters, std::size_t... Indices>
void call(void (*kernel)(Parameters...), [[maybe_unused]] void** arguments, std::index_sequence<Indices...>) {
    kernel(argument<Parameters>(arguments, Indices)...);
}

template <class... Parameters> void call(void (*kernel)(Parameters...), void** arguments) {
    call(kernel, arguments, std::index_sequence_for<Parameters...>{});
}

}  // namespace emu

inline void __trap() { emu::trap("__trap() was called"); }

inline void __syncthreads(int line = __builtin_LINE()) { emu::barrier(line, false); }
inline int __syncthreads_count(int predicate, int line = __builtin_LINE()) { return emu::barrier(line, predicate); }
inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) { return emu::barrier(line, predicate) != 0; }
inline int __syncthreads_and(int predicate, int line = __builtin_LINE()) { return emu::barrier(line, !predicate) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { emu::meet(emu::WarpOp::sync, mask, 0, 0); }
inline void __threadfence() {}
inline void __threadfence_block() {}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
    return emu::meet(emu::WarpOp::ballot, mask, predicate != 0, 0);
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return __ballot_sync(mask, !predicate) == 0; }

template <class T> unsigned __match_any_sync(unsigned mask, T value) {
    return emu::meet(emu::WarpOp::match, mask, emu::reinterpret<emu::Bits>(value), 0);
}
template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return emu::shuffle(mask, value, (emu::lane() & -width) | (source & (width - 1)), width);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    return emu::shuffle(mask, value, emu::lane() - int(delta & 31), width);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    return emu::shuffle(mask, value, emu::lane() + int(delta & 31), width);
}
// Unlike the others, this one may read from an earlier section.
template <class T> T __shfl_xor_sync(unsigned mask, T value, int lanes, int width = 32) {
    int source = emu::lane() ^ (lanes & 31);
    return emu::shuffle(mask, value, source < (emu::lane() & -width) + width ? source : emu::lane(), 32);
}

// Exactly the overloads that CUDA has. Integer sums wrap there, so they are done unsigned.
#define ATOMIC(name, T, updated) \
    inline T name(T* address, T value) { return emu::atomically(address, [=](T old) { return updated; }); }
#define INTEGER_ATOMICS(T)                                                       \
    ATOMIC(atomicMin, T, value < old ? value : old)                              \
    ATOMIC(atomicMax, T, value > old ? value : old)                              \
    ATOMIC(atomicAnd, T, old & value)                                            \
    ATOMIC(atomicOr, T, old | value)                                             \
    ATOMIC(atomicXor, T, old ^ value)
#define WORD_ATOMICS(T)                                                          \
    ATOMIC(atomicAdd, T, emu::Bits(old) + emu::Bits(value))                      \
    ATOMIC(atomicExch, T, value)
#define ATOMIC_CAS(T)                                                            \
    inline T atomicCAS(T* address, T expected, T value) {                        \
        return emu::atomically(address, [=](T old) { return old == expected ? value : old; }); \
    }

INTEGER_ATOMICS(int) INTEGER_ATOMICS(unsigned) INTEGER_ATOMICS(long long) INTEGER_ATOMICS(unsigned long long)
WORD_ATOMICS(int) WORD_ATOMICS(unsigned) WORD_ATOMICS(unsigned long long)
ATOMIC_CAS(int) ATOMIC_CAS(unsigned) ATOMIC_CAS(unsigned long long) ATOMIC_CAS(unsigned short)
ATOMIC(atomicSub, int, unsigned(old) - unsigned(value))
ATOMIC(atomicSub, unsigned, old - value)
ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
ATOMIC(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)
ATOMIC(atomicExch, float, value)
ATOMIC(atomicAdd, float, old + value)
ATOMIC(atomicAdd, double, old + value)
ATOMIC(atomicAdd, __half, float(old) + float(value))
ATOMIC(atomicAdd, __nv_bfloat16, float(old) + float(value))

#undef ATOMIC
#undef INTEGER_ATOMICS
#undef WORD_ATOMICS
#undef ATOMIC_CAS

template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }
template <class T> void __stcs(T* address, T value) { *address = value; }

inline float __int_as_float(int bits) { return emu::reinterpret<float>(bits); }
inline float __uint_as_float(unsigned bits) { return emu::reinterpret<float>(bits); }
inline double __longlong_as_double(long long bits) { return emu::reinterpret<double>(bits); }
inline int __float_as_int(float value) { return emu::reinterpret<int>(value); }
inline unsigned __float_as_uint(float value) { return emu::reinterpret<unsigned>(value); }
inline long long __double_as_longlong(double value) { return emu::reinterpret<long long>(value); }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    const emu::Bits bytes = emu::Bits(high) << 32 | low;
    unsigned picked = 0;
    for (int i = 0; i < 4; ++i) picked |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
    return picked;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return emu::Bits(a) * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }

// glibc declares the underscored names for itself, so they can only be macros.
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

// For floats these ignore a NaN, as fmin and fmax do.
template <class A, class B, class T = decltype(A() + B())> T min(A a, B b) { return T(b) < T(a) || a != a ? b : a; }
template <class A, class B, class T = decltype(A() + B())> T max(A a, B b) { return T(b) > T(a) || a != a ? b : a; }
