// What the source that fused.py generates is built from.
#pragma once
#include "common.cuh"

// The names that the table in expressions.py uses.
namespace expression {

constexpr float zero = 0, one = 1, finite_min = -3.40282347e38f;

__device__ inline float where(bool condition, float a, float b) { return condition ? a : b; }
__device__ inline float maximum(float a, float b) { return where(a > b || is_nan(a), a, b); }
__device__ inline float minimum(float a, float b) { return where(a < b || is_nan(a), a, b); }
__device__ inline float absolute(float x) { return fabsf(x); }
__device__ inline float sqrt(float x) { return sqrtf(x); }
__device__ inline float exp(float x) { return expf(x); }
__device__ inline float erf(float x) { return erff(x); }
__device__ inline float tanh(float x) { return tanhf(x); }
__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
__device__ inline float pow_half(float x) { return x < finite_min ? -x : fabsf(sqrtf(x)); }  // as C's pow(x, 0.5)
__device__ inline float nan_for_minus_inf(float x) { return where(x < finite_min, x * zero, x); }

// x * gate, where a gate of 0 closes on -inf too.
__device__ inline float gated(float x, float gate) { return maximum(x, finite_min) * gate; }
__device__ inline float gelu(float x) { return gated(x, 0.5f * erfcf(-0.707106781f * x)); }
__device__ inline float gelu_tanh(float x) { return gated(x, sigmoid(1.59576912f * x * (1 + 0.044715f * x * x))); }

}  // namespace expression

constexpr int max_axes = 6;

// The output's collapsed axes, innermost first, with each input's stride along them.
template <int Inputs> struct Layout {
    u32 rank;
    struct {
        Divisor size;
        u32 strides[Inputs];
    } axes[max_axes];

    // Adds to `offsets` where each input has its element for the output's element `at`.
    __device__ void locate(u32 at, u32 (&offsets)[Inputs]) const {
#pragma unroll
        for (u32 axis = 0; axis < max_axes; ++axis) {
            if (axis >= rank) break;
            u32 rest = axes[axis].size.quotient(at), index = at - rest * axes[axis].size.value;
#pragma unroll
            for (int k = 0; k < Inputs; ++k) offsets[k] += index * axes[axis].strides[k];
            at = rest;
        }
    }
};

// N neighbours, or one element N times.
template <int N> __device__ inline Pack<float, N> fetch(const float* at, u32 stride) {
    if (stride) return load<N>(at);
    float value = *at;
    return make_pack<float, N>([=](int) { return value; });
}
