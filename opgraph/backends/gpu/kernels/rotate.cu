// Rotary embedding. A thread writes N neighbouring features, and finds their partners in the cache.
#include "common.cuh"

struct Rotation {
    Layout<4> heads;  // for each head of each token, its offsets in x, cos, sin and the positions
    Divisor size;
    u32 pairs;
    u32 interleaved;
    u32 wide_tables;  // they have an angle for each feature, not for each pair
    u32 table_rows;
};

template <class T, int N>
__global__ void rotate(const T* __restrict__ x, const T* __restrict__ cos, const T* __restrict__ sin,
                       const i64* positions, T* __restrict__ y, u32 count, Rotation r, ErrorFlag* flag) {
    for_each_item(count, [&](u32 item) {
        const auto at = r.heads.locate(r.size.quotient(item * N));
        const u32 feature = r.size.remainder(item * N);
        const T* head = x + at.of[0];
        const Pack<T, N> own = load<N>(head + feature);
        if (feature >= 2 * r.pairs) return store(y + item * N, own);
        const u32 row = positions ? from_front(positions[at.of[3]], r.table_rows, flag) * r.pairs : 0;
        const bool is_second = feature >= r.pairs;
        auto angles = [&](const T* table) {
            if (r.interleaved) return make_pack<T, N>([&](int i) { return table[(feature + i) / 2]; });
            return load<N>(table + (is_second && !r.wide_tables ? feature - r.pairs : feature));
        };
        const Pack<T, N> cosines = angles(cos + at.of[1] + row), sines = angles(sin + at.of[2] + row);
        const Pack<T, N> partners =
            r.interleaved ? make_pack<T, N>([&](int i) { return N > 1 ? own[(i ^ 1) % N] : head[feature ^ 1]; })
                          : load<N>(head + (is_second ? feature - r.pairs : feature + r.pairs));
        store(y + item * N, make_pack<T, N>([&](int i) {
                  const auto turned = widen(partners[i]) * widen(sines[i]);
                  return widen(own[i]) * widen(cosines[i]) +
                         ((r.interleaved ? (feature + i) % 2 : is_second) ? turned : -turned);
              }));
    });
}
