// A warp takes a row, and raises the threshold until no more entries fall below it.

template <class T> __device__ T warp_sum(T value) {
    for (int step = og::warp_size / 2; step; step /= 2) value += __shfl_xor_sync(og::whole_warp, value, step);
    return value;
}

template <class T> __device__ T larger(T a, T b) { return a > b || og::is_nan(a) ? a : b; }

template <class T> __global__ void sparsemax(const T* x, T* y, og::i64 rows, og::i64 length, og::i64 stride) {
    using Real = og::Accumulator<T>;
    const int lane = threadIdx.x % og::warp_size;
    for (og::i64 row = og::global_thread() / og::warp_size; row < rows; row += og::grid_threads() / og::warp_size) {
        const og::i64 start = row / stride * length * stride + row % stride;

        Real best = og::lowest<Real>();
        for (og::i64 k = lane; k < length; k += og::warp_size) best = larger(best, og::widen(x[start + k * stride]));
        for (int step = og::warp_size / 2; step; step /= 2)
            best = larger(best, __shfl_xor_sync(og::whole_warp, best, step));

        // Counted from the best, whose share is at most 1. It is NaN, and stays so, unless the best is finite.
        Real threshold = best - best - 1;
        for (og::i64 before = length + 1;;) {
            Real total = 0;
            og::i64 count = 0;
            for (og::i64 k = lane; k < length; k += og::warp_size) {
                const Real value = og::widen(x[start + k * stride]) - best;
                if (value > threshold) total += value, ++count;
            }
            total = warp_sum(total), count = warp_sum(count);
            if (count == 0 || count >= before) break;
            threshold = (total - 1) / count, before = count;
        }

        for (og::i64 k = lane; k < length; k += og::warp_size)
            y[start + k * stride] = og::convert<T>(larger<Real>(og::widen(x[start + k * stride]) - best - threshold, 0));
    }
}
