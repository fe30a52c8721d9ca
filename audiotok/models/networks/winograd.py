"""Short convolutions by Winograd's minimal filtering, and the loops around their products, compiled by Numba.

Four rows of input give two outputs of a 3-tap convolution, or three of a 2-tap one, from four matrix products instead
of six. A layer with a kernel of twice its stride is a 2-tap convolution over whole strides. These two smallest forms
only add and halve, so they round no worse than the plain sum.
"""

import platform
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from audiotok.models.networks.conv import PlainConv
from audiotok.models.networks.numba_jit import FloatArray, f32, numba_compiled
from audiotok.models.networks.packs import CausalState

MAX_BMM_WEIGHTS = 1 << 20


@numba_compiled
def _elu(x: np.float32) -> np.float32:
    """exp(x) - 1 is 2^n (exp(r) - 1) + 2^n - 1, with |r| < 0.35 and a Taylor series that a compiler can vectorise."""
    t = max(min(x, f32(0)), f32(-20))
    n = np.rint(t * f32(1.442695041))
    r = t - n * f32(0.6931471806)
    series = f32(1 / 6) + r * (f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040))))
    power = np.int32((np.int32(n) + 127) << 23).view(f32)
    return max(x, power * (r + r * r * (f32(0.5) + r * series)) + (power - f32(1)))


@numba_compiled
def elu(x: FloatArray, out: FloatArray) -> None:
    for at in range(len(x)):
        out[at] = _elu(x[at])


@numba_compiled
def add_elu(x: FloatArray, y: FloatArray, bias: FloatArray, out: FloatArray) -> None:
    for row in range(len(x)):
        for at in range(len(bias)):
            out[row, at] = _elu(x[row, at] + (y[row, at] + bias[at]))


@numba_compiled
def _spread(x: FloatArray, step: int, out: FloatArray) -> None:
    for tile in range(out.shape[1]):
        a, b, c, d = x[tile * step], x[tile * step + 1], x[tile * step + 2], x[tile * step + 3]
        for at in range(len(a)):
            out[0, tile, at] = a[at] - c[at]
        for at in range(len(a)):
            out[1, tile, at] = b[at] + c[at]
        for at in range(len(a)):
            out[2, tile, at] = c[at] - b[at]
        for at in range(len(a)):
            out[3, tile, at] = b[at] - d[at]


@numba_compiled
def _gather(
    a: FloatArray, b: FloatArray, c: FloatArray, d: FloatArray, bias: FloatArray, step: int, out: FloatArray
) -> None:
    for tile in range(len(a)):
        for at in range(len(bias)):
            out[tile * step, at] = a[tile, at] + (b[tile, at] + c[tile, at]) + bias[at]
        if step == 2:
            for at in range(len(bias)):
                out[tile * 2 + 1, at] = (b[tile, at] - c[tile, at]) - d[tile, at] + bias[at]
        else:
            for at in range(len(bias)):
                out[tile * 3 + 1, at] = (b[tile, at] - c[tile, at]) + bias[at]
            for at in range(len(bias)):
                out[tile * 3 + 2, at] = (b[tile, at] + c[tile, at]) - d[tile, at] + bias[at]


def _mkl_is_tuned() -> bool:
    return platform.system() == "Linux" and "GenuineIntel" in Path("/proc/cpuinfo").read_text()


class BatchedMatmul:
    """Several matrix products side by side: [count, rows, in] by weights [count, out, in].

    A call to oneDNN costs 20 µs, which small tiles feel. torch's own costs 2, but is as fast only on Intel's chips.
    """

    def __init__(self, weights: Tensor) -> None:
        self._plain = weights.mT.contiguous() if weights.numel() <= MAX_BMM_WEIGHTS and _mkl_is_tuned() else None
        self._packed = [PlainConv(it).matmul for it in weights] if self._plain is None else []

    def __call__(self, x: FloatArray) -> Any:
        if self._plain is not None:
            return torch.bmm(torch.from_numpy(x), self._plain).numpy()
        return [product(torch.from_numpy(part)).numpy() for product, part in zip(self._packed, x, strict=True)]


class WinogradConv:
    """A causal convolution of 3 taps, or of twice its stride."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int = 1) -> None:
        self.width, self._channels, taps = weight.shape
        self.stride, self._overlap = stride, taps - stride
        self._step = 5 - taps // stride  # outputs from four rows
        g = weight.double().mT.reshape(self.width, taps // stride, -1).unbind(1)
        transformed = [g[0], (sum(g[::2]) + g[1]) / 2, (sum(g[::2]) - g[1]) / 2, g[-1]]
        self._products, self._bias = BatchedMatmul(torch.stack(transformed).float()), bias.numpy()

    def allocate_input(self, rows: int, state: CausalState) -> tuple[FloatArray, FloatArray]:
        """A buffer that starts with the end of the last input, and the part of it for the caller to fill."""
        padded = np.empty((self._overlap + rows, self._channels), f32)
        padded[: self._overlap] = state.get(self, 0)
        return padded, padded[self._overlap :]

    def __call__(self, padded: FloatArray, out: FloatArray, state: CausalState) -> FloatArray:
        state[self] = padded[-self._overlap :].copy()
        spread = np.empty((4, len(out) // self._step, self.stride * self._channels), f32)
        _spread(padded.reshape(-1, spread.shape[2]), self._step, spread)
        a, b, c, d = self._products(spread)
        _gather(a, b, c, d, self._bias, self._step, out)
        return out
