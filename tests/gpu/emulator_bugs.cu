// Planted bugs. Each is launched on 2 blocks of 64 threads, with 128 elements in each array. A comment on the line
// that the emulator must blame says what it must report; after "anywhere:" it need not give the line.
using namespace og;

template <int Bug> __global__ void bug(const f32* x, f32* out, i32 zero) {
    __shared__ f32 tile[64];
    extern __shared__ f32 dynamic[];
    const int t = threadIdx.x, i = global_thread();
    if constexpr (Bug == 0) {
        tile[t] = x[i];
        out[i] = tile[63 - t];  // nothing has written|race in shared memory
    } else if constexpr (Bug == 1) {
        for (int row = 0; row < 2; ++row) {
            tile[t] = x[i];
            __syncthreads();
            out[i] = tile[63 - t];  // anywhere: race in shared memory
        }
    } else if constexpr (Bug == 2) {
        tile[t] = x[i];
        f32 unrelated = __shfl_xor_sync(whole_warp, x[i], 1);
        out[i] = tile[t ^ 1] + unrelated;  // race in shared memory: read with no barrier since the write
    } else if constexpr (Bug == 3) {
        tile[t] = x[i];
        __syncwarp();
        out[i] = tile[t ^ 32];  // nothing has written
    } else if constexpr (Bug == 4) {
        if (blockIdx.x == 0) tile[t] = x[i];
        __syncthreads();
        out[i] = tile[t];  // nothing has written
    } else if constexpr (Bug == 5) {
        out[i + 1] = x[i];  // out-of-bounds write of 4 bytes at byte 512 of argument 2, which has 512
    } else if constexpr (Bug == 6) {
        out[i - 1] = x[i];  // out-of-bounds write of 4 bytes at byte -4 of argument 2
    } else if constexpr (Bug == 7) {
        out[i] = x[i + 1];  // out-of-bounds read of 4 bytes at byte 512 of argument 1
    } else if constexpr (Bug == 8) {
        if (i == 0) atomicAdd(out + 128, 1.0f);  // anywhere: out-of-bounds atomic update
    } else if constexpr (Bug == 9) {
        if (t == 0) out[0] += x[i];  // race at byte 0 of argument 2: read .* of another block
    } else if constexpr (Bug == 10) {
        atomicAdd(out + blockIdx.x, x[i]);
        if (t == 63) out[2 + blockIdx.x] = out[blockIdx.x];  // anywhere: race at byte . of argument 2
    } else if constexpr (Bug == 11) {
        tile[t + 1] = x[i];  // array index out of range
        out[i] = tile[t + 1 + zero];
    } else if constexpr (Bug == 12) {
        dynamic[t + 1] = x[i];  // out-of-bounds write at byte 256 of 256 of shared memory
    } else if constexpr (Bug == 13) {
        out[i] = reinterpret_cast<const float4*>(x + 1)->x;  // misaligned address
    } else if constexpr (Bug == 14) {
        out[i] = (i + 1) * (zero + (1 << 30));  // signed integer overflow
    } else if constexpr (Bug == 15) {
        out[i] = i32(x[i] / zero);  // conversion of a float
    } else if constexpr (Bug == 16) {
        out[i] = i / zero;  // division by zero
    } else if constexpr (Bug == 17) {
        if (t < 16) __syncthreads();  // anywhere: divergent barrier: exited while others wait
    } else if constexpr (Bug == 18) {
        if (t < 32) __syncthreads();
        else __syncthreads();  // anywhere: divergent barrier: waits at line
    } else if constexpr (Bug == 19) {
        if (t % 32 < 20) out[i] = __shfl_down_sync(whole_warp, x[i], 1);  // anywhere: shuffle from lane 20
    } else if constexpr (Bug == 20) {
        if (t % 2) out[i] = __ballot_sync(whole_warp, true);  // anywhere: deadlock
        __syncthreads();
    } else if constexpr (Bug == 21) {
        out[i] = __ballot_sync(0xffff, true);  // is not in its own mask
    } else if constexpr (Bug == 22) {
        const_cast<f32*>(x)[i] = 0;  // write to argument 1, which is const
    } else if constexpr (Bug == 23) {
        out[i] = *reinterpret_cast<const f32*>(u64(zero));  // near no argument
    } else if constexpr (Bug == 24) {
        if (i == 0) memset(out, 0, 513 + zero);  // out-of-bounds write of 513 bytes
    } else if constexpr (Bug == 25) {
        if (i == 70) __trap();  // __trap.*thread 6 of block 1, 0, 0
    }
}
