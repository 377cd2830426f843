// The extreme element, or a sum, along the middle axis of an (outer, length, inner) array.
#include "team.cuh"

struct Reduction {
    u32 length;
    Divisor columns;  // inner, counted in the packs that a thread takes
    Divisor parts;    // above 1, the axis is split, and `merge_parts` finishes the job
    u32 part_length;
    u32 team_size;
    u32 least, last_nan_wins, wide_indices;
    u32 power, takes_root;  // a sum is of the elements for power 0, and otherwise of that power of their magnitudes
};

// A minimum is sought as the maximum of the mirrored values.
template <class T> struct Extreme {
    using Value = typename Choose<(sizeof(T) < 4 && !is_float<T>), i32, Accumulator<T>>::type;
    Value value;
    u32 index;

    // No sentinel: if nothing overtakes this, then element 0 does hold the lowest value.
    __device__ static Extreme start() { return {widen(lowest<T>()), 0}; }

    __device__ static Value mirror(Value value, const Reduction& r) {
        if constexpr (is_float<T>) return r.least ? -value : value;
        else return r.least ? T(~value) : value;
    }

    __device__ void add(T element, u32 at, const Reduction& r) {
        Value later = mirror(widen(element), r);
        if (overtakes(later, value, r.last_nan_wins)) *this = {later, at};
    }

    __device__ static Extreme merge(Extreme a, Extreme b, const Reduction& r) {
        Extreme earlier = a.index < b.index ? a : b, later = a.index < b.index ? b : a;
        return overtakes(later.value, earlier.value, r.last_nan_wins) ? later : earlier;
    }

    __device__ T result(const Reduction& r, f64) const { return convert<T>(mirror(value, r)); }
};

template <class T> struct Mean {
    Accumulator<T> sum;
    static constexpr u32 index = 0;

    __device__ static Mean start() { return {0}; }
    __device__ static Mean merge(Mean a, Mean b, const Reduction&) { return {a.sum + b.sum}; }

    __device__ void add(T element, u32, const Reduction& r) {
        const Accumulator<T> x = widen(element);
        sum += x * (r.power == 2 ? x : r.power == 1 && x < 0 ? -1 : 1);
    }

    __device__ T result(const Reduction& r, f64 divisor) const {
        return convert<T>(r.takes_root ? sqrt(sum) : sum / Accumulator<T>(divisor));
    }
};

template <class T, bool Averages> using StateOf = typename Choose<Averages, Mean<T>, Extreme<T>>::type;

template <class State> __device__ inline State merge_team(const Team& team, State state, const Reduction& r) {
    return team.reduce(state, [&](State a, State b) { return State::merge(a, b, r); });
}

template <class T, class State>
__device__ inline void finish(State state, u32 at, T* values, void* indices, const Reduction& r, f64 divisor) {
    if (values) values[at] = state.result(r, divisor);
    if (indices) store_index(indices, r.wide_indices, at, state.index);
}

// Inner is 1, and a team takes a part of a row. `count` is the number of parts in all.
template <class T, bool Averages>
__global__ void __launch_bounds__(max_team) reduce_rows(const T* __restrict__ x, T* values, void* indices,
                                                        void* partials, u32 count, Reduction r, f64 divisor) {
    using State = StateOf<T, Averages>;
    for_each_row(count, r.team_size, [&](const Team& team, u32 part) {
        u32 row = r.parts.quotient(part), begin = r.parts.remainder(part) * r.part_length;
        State state = State::start();
        team.walk(x + row * r.length + begin, min(r.part_length, r.length - begin), 1, true, [&](auto pack, u32 i) {
#pragma unroll
            for (int k = 0; k < pack.size; ++k) state.add(pack[k], begin + i + k, r);
        });
        state = merge_team(team, state, r);
        if (!team.leads()) return;
        if (partials) static_cast<State*>(partials)[part] = state;
        else finish(state, row, values, indices, r, divisor);
    });
}

// A thread takes N neighbouring columns. Parts interleave, so that loads coalesce however few the columns are.
template <class T, bool Averages, int N>
__global__ void reduce_columns(const T* __restrict__ x, T* values, void* indices, void* partials, u32 count,
                               Reduction r, f64 divisor) {
    using State = StateOf<T, Averages>;
    const u32 inner = r.columns.value * N, parts = r.parts.value;
    for_each_item(count, [&](u32 item) {
        u32 column = r.columns.remainder(item) * N, line = r.columns.quotient(item);
        u32 outer = r.parts.quotient(line), part = r.parts.remainder(line), at = outer * inner + column;
        State best[N];
#pragma unroll
        for (State& state : best) state = State::start();
        stream_packs<N>(x + outer * r.length * inner + column, inner, part, r.length, parts, [&](auto pack, u32 i) {
#pragma unroll
            for (int k = 0; k < N; ++k) best[k].add(pack[k], i, r);
        });
        if (partials) {
#pragma unroll
            for (int k = 0; k < N; ++k) static_cast<State*>(partials)[(at + k) * parts + part] = best[k];
            return;
        }
        if (values) store(values + at, make_pack<T, N>([&](int k) { return best[k].result(r, divisor); }));
        if (Averages || !indices) return;
        auto index = [&](int k) { return best[k].index; };
        if (r.wide_indices) store(static_cast<i64*>(indices) + at, make_pack<i64, N>(index));
        else store(static_cast<i32*>(indices) + at, make_pack<i32, N>(index));
    });
}

// A team takes the partial results of one of the `count` outputs.
template <class T, bool Averages>
__global__ void __launch_bounds__(max_team) merge_parts(const void* partials, T* values, void* indices, u32 count,
                                                        u32 team_size, Reduction r, f64 divisor) {
    using State = StateOf<T, Averages>;
    for_each_row(count, team_size, [&](const Team& team, u32 output) {
        const State* parts = static_cast<const State*>(partials) + output * r.parts.value;
        State state = State::start();
        for (u32 part = team.lane; part < r.parts.value; part += team.size) state = State::merge(state, parts[part], r);
        state = merge_team(team, state, r);
        if (team.leads()) finish(state, output, values, indices, r, divisor);
    });
}
