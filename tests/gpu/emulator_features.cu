// Correct kernels, each leaning on one part of CUDA. All have the same parameters, so that one build serves them.
using namespace og;

enum Feature { shuffles, votes, barriers, warp_barrier, atomics, dynamic_shared, vectors, indices, padded_struct };

__constant__ const i32 primes[4] = {2, 3, 5, 7};
extern __shared__ __align__(16) unsigned char bytes[];

template <int Which> __global__ void feature(const i32* x, i32* out) {
    const int t = threadIdx.x;
    if constexpr (Which == shuffles) {
        out[t] = __shfl_sync(whole_warp, x[t], 3, 8);
        out[64 + t] = __shfl_up_sync(whole_warp, x[t], 2, 16);
        out[128 + t] = __shfl_down_sync(whole_warp, f64(x[t]), 5);
        out[192 + t] = widen(__shfl_xor_sync(t % 2 ? 0xaaaaaaaa : 0x55555555, convert<f16>(x[t]), 2));
    } else if constexpr (Which == votes) {
        out[t] = __popc(__ballot_sync(whole_warp, x[t] % 3 == 0));
        out[64 + t] = __any_sync(whole_warp, t == 40) + 2 * __all_sync(whole_warp, t != 40);
        out[128 + t] = __ffs(__match_any_sync(whole_warp, t / 4));
        out[192 + t] = __syncthreads_count(t < 50) + 100 * __syncthreads_and(t < 64) + 1000 * __syncthreads_or(t < 0);
    } else if constexpr (Which == barriers) {
        __shared__ f16 tile[64];  // of a class type, for which g++ adds a hidden variable
        for (int row = 0; row < 4; ++row) {
            tile[t] = convert<f16>(x[64 * row + t]);
            __syncthreads();
            out[64 * row + t] = convert<i32>(tile[63 - t]);
            __syncthreads();
        }
    } else if constexpr (Which == warp_barrier) {
        __shared__ i32 tile[64];
        tile[t] = x[t];
        __syncwarp(3u << (t & 30));
        __syncwarp(5u << (t & 29));  // the diagonal neighbour is ordered only through both
        out[t] = tile[t ^ 3];
    } else if constexpr (Which == atomics) {
        atomicAdd(out, x[t]);
        atomicMax(out + 1, x[t]);
        if (*static_cast<volatile i32*>(out + 2) == 0 && atomicCAS(out + 2, 0, 9) == 0) atomicAdd(out + 3, 1);
        atomicAdd(reinterpret_cast<f32*>(out + 4), 0.5f);
    } else if constexpr (Which == dynamic_shared) {
        i32* tile = reinterpret_cast<i32*>(bytes);
        tile[t] = x[t];
        __syncthreads();
        out[t] = tile[63 - t];
    } else if constexpr (Which == vectors) {
        Pack<i32> pack = reinterpret_cast<const Pack<i32>*>(x)[t];
        reinterpret_cast<int4*>(out)[t] = make_int4(pack[3], pack[2], pack[1], pack[0] * primes[t % 4]);
    } else if constexpr (Which == indices) {
        int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + t;
        out[block * 40 + thread] = block * 40 + thread;
    } else if constexpr (Which == padded_struct) {
        struct Best { i32 value; i64 index; };
        __shared__ Best best[64];
        best[t].value = x[t], best[t].index = t;
        __syncthreads();
        Best other = best[63 - t];
        out[t] = other.value + other.index;
    }
}
