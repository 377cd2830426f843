// Attention with an online softmax, so that the scores never reach memory.
//
// A block takes a tile of rows, which are the queries of all heads that share one head of k and v, and walks the keys
// in tiles of 64. Both products go through shared memory in chunks of 128 bytes of a head, so any head size will do.
// Eight lanes share a row. Each has 8 of its scores, and 16 bytes of each chunk of its result.
#include "team.cuh"

constexpr int threads = 128, lanes = 8, lines = threads / lanes, tile_keys = 64, result_chunks = 4;  // as in attend.py

// A tensor seen as [batch, heads, rows, columns].
struct Heads {
    u32 start, batch, head, row, column;
    u32 is_packed;  // its rows may be read and written in packs

    __device__ u32 at(u32 b, u32 h, u32 r) const { return start + b * batch + h * head + r * row; }
};

enum Guard : u32 { unguarded, nan_to_zero, blind_to_zero };

struct Attending {
    Heads q, k, v, mask, y;
    Layout<5> units;  // gives a block's first row, first column of y, part of the keys, head and sample
    u32 unit_count, y_size;
    Divisor share;
    u32 queries, keys, depth, width;
    u32 part_keys;
    u32 covered;            // later keys are hidden
    i32 past, left, right;  // query i stands at past + i, and sees so many keys on each side
    Guard guard;
};

// One element of the result, from some of the keys.
template <class Real> struct Weighted {
    Real peak, sum, value;

    // exp(score - peak). While all scores are -inf they add nothing, though -inf less -inf is NaN.
    // `__expf` loses digits only far below the peak, where a weight adds next to nothing.
    __device__ static Real weight(Real score, Real peak) {
        const Real below = score - (peak == lowest<Real>() ? 0 : peak);
        return is_same<Real, f32> ? __expf(below) : exponential(below);
    }

    // The sum alone keeps a weight that is NaN, so that `nan_to_zero` can still use the value.
    __device__ static Real without_nan(Real weight) { return max(weight, Real(0)); }

    __device__ static Weighted merge(Weighted a, Weighted b) {
        const Weighted high = a.peak < b.peak ? b : a, low = a.peak < b.peak ? a : b;
        const Real factor = without_nan(weight(low.peak, high.peak));
        return {high.peak, high.sum + low.sum * factor, high.value + low.value * factor};
    }

    __device__ Real result(Guard guard) const {
        if (guard == blind_to_zero && peak == lowest<Real>()) return 0;
        return value * (guard == nan_to_zero && !(sum > 0) ? 0 : 1 / sum);
    }
};

// Not inlined, since it is rare and would be much of the code.
template <class Real> __device__ __noinline__ Real capped(Real score, Real cap) { return cap * tanh(score / cap); }

// N neighbours in a row of `length`, with zeros past its end.
template <int N, class T>
__device__ inline Words<T, N> fetch(const T* x, const Heads& heads, u32 row, u32 column, u32 length) {
    if (column >= length) return {};
    if (heads.is_packed) return load_words<N>(x + (row + column));
    return load_singly<N>(x + (row + column * heads.column), heads.column, length - column);
}

template <class Real, class Merge> __device__ inline Real across_row(Real value, Merge merge) {
#pragma unroll
    for (int distance = 1; distance < lanes; distance *= 2)
        value = merge(value, __shfl_xor_sync(whole_warp, value, distance));
    return value;
}

// Each thread has R rows. A mask is in `bias` or in `seen`, or neither. With `partials`, `merge_keys` finishes the job.
template <class T, int R>
__global__ void __launch_bounds__(threads, R == 1 ? 3 : 2)
    attend(const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v, const T* __restrict__ bias,
           const bool* __restrict__ seen, const i64* valid_keys, T* __restrict__ y, void* partials,
           const __grid_constant__ Attending a, Accumulator<T> scale, Accumulator<T> softcap, ErrorFlag* flag) {
    using Real = Accumulator<T>;
    using Reals = Pack<Real>;
    using State = Weighted<Real>;
    constexpr int n = Reals::size, chunk = lanes * n, own_keys = tile_keys / lanes, loads = tile_keys / lines;
    // The spare columns keep neighbouring rows in different banks.
    __shared__ Reals queries[R * lines][lanes + 1], staged[tile_keys][lanes + 1];
    __shared__ Reals weights[R * lines][(tile_keys + lanes) / n];
    const u32 lane = threadIdx.x % lanes, line = threadIdx.x / lanes, rows = a.queries * a.share.value;
    auto widened = [](Words<T, n> words, Real factor) {
        const auto pack = same_bits<Pack<T, n>>(words);
        return make_pack<Real, n>([&](int i) { return widen(pack[i]) * factor; });
    };

    for (u32 unit = blockIdx.x; unit < a.unit_count; unit += gridDim.x) {
        const auto place = a.units.locate(unit);
        const u32 first_row = place.of[0], first_column = place.of[1], part = place.of[2];
        const u32 head = place.of[3], sample = place.of[4];
        // A row past the last repeats it. A warp that has only such rows just helps to load.
        const bool has_rows = first_row + threadIdx.x / warp_size * (warp_size / lanes) < rows;
        auto query_of = [&](u32 row) { return a.share.quotient(min(first_row + row, rows - 1)); };
        auto row_in = [&](const Heads& heads, int r) {
            const u32 row = min(first_row + r * lines + line, rows - 1);
            return heads.at(sample, head * a.share.value + a.share.remainder(row), a.share.quotient(row));
        };

        i32 limit = a.covered, past = a.past;
        if (valid_keys) {
            const bool fits = u64(valid_keys[sample]) <= a.keys;
            if (!fits) flag->raise();
            const i32 valid = fits ? valid_keys[sample] : 0;
            limit = min(limit, valid), past = valid - i32(a.queries);
        }
        auto first_seen = [&](u32 row) { return past + i32(query_of(row)) - a.left; };
        auto end_seen = [&](u32 row) { return min(limit, past + i32(query_of(row)) + a.right + 1); };
        const i32 begin = max(i32(part * a.part_keys), first_seen(0) / tile_keys * tile_keys);
        const i32 end = min(i32((part + 1) * a.part_keys), end_seen(R * lines - 1));

        // The next chunk of k or v waits in registers, so that its loads overlap the sums over this one.
        Words<T, n> next[loads];
        auto prefetch = [&](bool of_values, u32 first_key, u32 column) {
            const Heads& heads = of_values ? a.v : a.k;
#pragma unroll
            for (int i = 0; i < loads; ++i) {
                const u32 key = first_key + i * lines + line, length = (of_values ? a.width : a.depth) * (key < a.keys);
                next[i] = fetch<n>(of_values ? v : k, heads, heads.at(sample, head, key), column + lane * n, length);
            }
        };
        auto stage = [&] {
#pragma unroll
            for (int i = 0; i < loads; ++i) staged[i * lines + line][lane] = widened(next[i], 1);
        };

        Real peak[R], sum[R] = {};
        Reals result[result_chunks][R] = {};
#pragma unroll
        for (Real& each : peak) each = lowest<Real>();
        if (begin < end) prefetch(false, begin, 0);

        for (i32 first_key = begin; first_key < end; first_key += tile_keys) {
            Real scores[R][own_keys] = {};
            for (u32 column = 0; column < a.depth; column += chunk) {
                __syncthreads();
                if (first_key == begin || a.depth > chunk) {
#pragma unroll
                    for (int r = 0; r < R; ++r)
                        queries[r * lines + line][lane] =
                            widened(fetch<n>(q, a.q, row_in(a.q, r), column + lane * n, a.depth), scale);
                }
                stage();
                __syncthreads();
                const bool is_last = column + chunk >= a.depth;
                prefetch(is_last, first_key, is_last ? first_column : column + chunk);
                const u32 packs = has_rows ? min(u32(lanes), (a.depth - column + n - 1) / n) : 0;
#pragma unroll 2
                for (u32 pack = 0; pack < packs; ++pack) {
                    Reals query[R];
#pragma unroll
                    for (int r = 0; r < R; ++r) query[r] = queries[r * lines + line][pack];
#pragma unroll
                    for (int j = 0; j < own_keys; ++j) {
                        const Reals key = staged[j * lanes + lane][pack];
#pragma unroll
                        for (int i = 0; i < R * n; ++i)
                            scores[i % R][j] += query[i % R][i / R] * key[i / R];
                    }
                }
            }

#pragma unroll
            for (int r = 0; r < R; ++r) {
                if (!has_rows) break;
                const i32 low = first_seen(r * lines + line), high = end_seen(r * lines + line);
                const u32 mask_row = row_in(a.mask, r);
                if (softcap) {
#pragma unroll
                    for (Real& score : scores[r]) score = capped(score, softcap);
                }
                Real top = peak[r];
#pragma unroll
                for (int j = 0; j < own_keys; ++j) {
                    const i32 key = first_key + j * lanes + lane;
                    const u32 at = mask_row + min(key, limit - 1) * a.mask.column;  // no branch keeps the loads apart
                    const bool is_seen = (low <= key) & (key < high) & (!seen || seen[at]);
                    const Real added = bias ? widen(bias[at]) : 0;
                    Real score = scores[r][j] + added;
                    // `max` skips a NaN, and a peak of -inf is to mean that the mask hides every key.
                    if (is_nan(score) && added != lowest<Real>()) score = highest<Real>();
                    scores[r][j] = is_seen ? score : lowest<Real>();
                    top = max(top, scores[r][j]);
                }
                top = across_row(top, [](Real a, Real b) { return max(a, b); });
                const Real kept = State::without_nan(State::weight(peak[r], top));
                peak[r] = top, sum[r] *= kept;
#pragma unroll
                for (int i = 0; i < result_chunks * n; ++i) result[i / n][r][i % n] *= kept;
#pragma unroll
                for (int j = 0; j < own_keys; ++j) {
                    const Real weight = State::weight(scores[r][j], top);
                    sum[r] += weight;
                    weights[r * lines + line][(j * lanes + lane) / n][lane % n] = State::without_nan(weight);
                }
            }

            const u32 packs = has_rows ? min(u32(tile_keys), a.keys - first_key + n - 1) / n : 0;
#pragma unroll
            for (int c = 0; c < result_chunks; ++c) {
                const u32 column = first_column + c * chunk;
                if (column >= a.width) break;
                __syncthreads();
                stage();
                __syncthreads();
                const bool has_more = c + 1 < result_chunks && column + chunk < a.width;
                if (has_more || first_key + tile_keys < end)
                    prefetch(has_more, first_key + tile_keys * !has_more, has_more ? column + chunk : 0);
#pragma unroll 2
                for (u32 pack = 0; pack < packs; ++pack) {
                    Reals weight[R];
#pragma unroll
                    for (int r = 0; r < R; ++r) weight[r] = weights[r * lines + line][pack];
#pragma unroll
                    for (int j = 0; j < n; ++j) {
                        const Reals value = staged[pack * n + j][lane];
#pragma unroll
                        for (int i = 0; i < R * n; ++i)
                            result[c][i / n][i % n] += weight[i / n][j] * value[i % n];
                    }
                }
            }
        }

#pragma unroll
        for (int r = 0; r < R; ++r) {
            const Real total = across_row(sum[r], [](Real a, Real b) { return a + b; });
            const u32 y_row = row_in(a.y, r);
#pragma unroll
            for (int c = 0; c < result_chunks; ++c) {
                const u32 column = first_column + c * chunk + lane * n;
                if (first_row + r * lines + line >= rows || column >= a.width) break;
                auto state = [&](int i) { return State{peak[r], total, result[c][r][i]}; };
                const auto pack = make_pack<T, n>([&](int i) { return state(i).result(a.guard); });
                if (a.y.is_packed && !partials) {
                    store(y + (y_row + column), pack);
                    continue;
                }
#pragma unroll
                for (int i = 0; i < n; ++i) {
                    const u32 at = y_row + (column + i) * a.y.column;
                    if (column + i >= a.width) break;
                    if (partials) static_cast<State*>(partials)[part * a.y_size + at] = state(i);
                    else y[at] = pack[i];
                }
            }
        }
    }
}

// A team takes the partial results of one element of y.
template <class T>
__global__ void __launch_bounds__(max_team)
    merge_keys(const void* partials, T* y, u32 y_size, u32 parts, u32 team_size, u32 guard) {
    using State = Weighted<Accumulator<T>>;
    for_each_row(y_size, team_size, [&](const Team& team, u32 at) {
        State state{lowest<Accumulator<T>>(), 0, 0};
#pragma unroll 4
        for (u32 part = team.lane; part < parts; part += team.size)
            state = State::merge(state, static_cast<const State*>(partials)[part * y_size + at]);
        state = team.reduce(state, [](State a, State b) { return State::merge(a, b); });
        if (team.leads()) y[at] = convert<T>(state.result(Guard(guard)));
    });
}
