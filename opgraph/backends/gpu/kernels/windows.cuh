// The geometry of pooling windows over planes. It mirrors opgraph.infer.windows.Window.
#pragma once

#include "common.cuh"

// The first and the last of a run of taps or windows.
struct Range {
    i32 first, last;

    __device__ i32 size() const { return last - first + 1; }
    __device__ i32 clamp(i32 i) const { return min(max(i, first), last); }
};

struct Axis {
    Divisor length, count, stride, dilation;
    i32 kernel, before, span, padded_length;

    // Where tap 0 of a window lies; negative in the padding.
    __device__ i32 start(i32 window) const { return window * i32(stride.value) - before; }
    __device__ i32 cell(i32 window, i32 tap) const { return start(window) + tap * i32(dilation.value); }
    __device__ bool spans(i32 window, i32 cell) const { return u32(cell - start(window)) < u32(span); }

    // The taps that land on real cells. The operator's rule sees to it that there is one.
    __device__ Range real_taps(i32 window) const {
        i32 first = dilation.quotient(max(-start(window), 0) + dilation.value - 1);
        return {first, min(i32(dilation.quotient(length.value - 1 - start(window))), kernel - 1)};
    }

    // How many taps land on real cells or on padding. The last window may reach past both.
    __device__ i32 padded_taps(i32 window) const {
        return min(i32(dilation.quotient(padded_length - 1 - window * stride.value)) + 1, kernel);
    }

    // The windows that span any of these cells.
    __device__ Range windows_over(i32 first_cell, i32 last_cell) const {
        i32 first = stride.quotient(max(first_cell + before - span + 1, 0) + stride.value - 1);
        return {first, i32(min(stride.quotient(last_cell + before), count.value - 1))};
    }
};

struct Pooling {
    Axis down, across;
    u32 wide_indices;
    u32 counts_planes;  // an index counts from the start of the tensor, as in ONNX, not from that of its plane
    u32 counts_padding;  // in the divisor of an average

    __device__ u32 cells() const { return down.length.value * across.length.value; }
    __device__ u32 windows() const { return down.count.value * across.count.value; }

    __device__ i32 divisor(i32 row, i32 column, i32 real_cells) const {
        return counts_padding ? down.padded_taps(row) * across.padded_taps(column) : real_cells;
    }
};

// A flat offset into (planes, rows, columns), taken apart.
struct Place {
    u32 plane;
    i32 row, column;

    __device__ Place(u32 offset, const Divisor& rows, const Divisor& columns) {
        u32 line = columns.quotient(offset);
        plane = rows.quotient(line), row = rows.remainder(line), column = columns.remainder(offset);
    }
};
