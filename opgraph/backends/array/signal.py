"""Fourier transforms, and the windows and filters that go with them."""

from __future__ import annotations

import math

from opgraph import ops
from opgraph.backends.array.common import array_kernel, in_float32
from opgraph.backends.device import Array, ArrayModule, HostArray
from opgraph.dtypes import FLOAT64, DType
from opgraph.ops.signal import CosineWindow


def _joined(xp: ArrayModule, x: Array) -> Array:
    """Returns the real or complex numbers whose parts lie along the last axis."""
    return (x if x.shape[-1] == 1 else x.view(xp.promote_types(x.dtype, xp.complex64)))[..., 0]


def _parts(xp: ArrayModule, z: Array, dtype: DType) -> Array:
    return xp.stack((xp.real(z), xp.imag(z)), axis=-1).astype(dtype, copy=False)


@array_kernel("DFT")
@in_float32
def dft(xp: ArrayModule, op: ops.DFT, x: Array, dft_length: HostArray | None, axis: HostArray | None) -> Array:
    chosen = (-2 if axis is None else axis.item()) % x.ndim
    length, z = None if dft_length is None else dft_length.item(), _joined(xp, x)
    if not z.size:  # a signal that is all padding
        z = xp.zeros([1 if index == chosen else size for index, size in enumerate(z.shape)], z.dtype)
    if op.inverse and op.onesided:
        return xp.fft.irfft(z, length, chosen)[..., None].astype(x.dtype, copy=False)
    transform = xp.fft.ifft if op.inverse else xp.fft.rfft if op.onesided else xp.fft.fft
    return _parts(xp, transform(z, length, chosen), x.dtype)


@array_kernel("STFT")
@in_float32
def stft(
    xp: ArrayModule, op: ops.STFT, signal: Array, step: HostArray, window: Array | None, frame_length: HostArray | None
) -> Array:
    samples = signal.shape[1]
    length = window.size if window is not None else samples if frame_length is None else frame_length.item()
    starts = xp.arange(0, samples - length + 1, step.item())
    # In float32, the faint bins of a steady signal cancel to 0, and a model that takes their phase gets 0/0.
    wide = signal.astype(FLOAT64)
    frames = xp.take(wide if wide.ndim == 2 else _joined(xp, wide), starts[:, None] + xp.arange(length), axis=1)
    if window is not None:
        frames *= window
    transform = xp.fft.rfft if op.onesided and frames.dtype == FLOAT64 else xp.fft.fft
    return _parts(xp, transform(frames)[..., : length // 2 + 1 if op.onesided else length], signal.dtype)


@array_kernel("BlackmanWindow", "HammingWindow", "HannWindow")
def cosine_window(xp: ArrayModule, op: CosineWindow, size: HostArray) -> Array:
    length = size.item()
    period = length if op.periodic else length - 1
    if not period:  # a symmetric window of one element is its own peak
        return xp.ones(length, op.output_datatype)
    angles = xp.arange(length, dtype=FLOAT64) * (2 * math.pi / period)
    window: Array = sum(weight * xp.cos(k * angles) for k, weight in enumerate(op.weights()))
    return window.astype(op.output_datatype)


@array_kernel("MelWeightMatrix")
def mel_weight_matrix(xp: ArrayModule, op: ops.MelWeightMatrix, *scalars: HostArray) -> Array:
    filters, length, rate, *edges = (scalar.item() for scalar in scalars)
    low, high = (2595 * math.log10(1 + hertz / 700) for hertz in edges)
    mels = low + xp.arange(filters + 2, dtype=FLOAT64) * ((high - low) / (filters + 2))
    corners = xp.floor((length + 1) * 700 * (10 ** (mels / 2595) - 1) / rate)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    distances = xp.arange(length // 2 + 1, dtype=FLOAT64)[:, None] - peak
    widths = xp.maximum(xp.where(distances < 0, peak - left, right - peak), 1)
    return xp.maximum(1 - xp.abs(distances) / widths, 0).astype(op.output_datatype)
