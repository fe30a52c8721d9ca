"""Short causal convolutions on a CPU by Winograd's minimal filtering, and a fast ELU. Numba compiles the loops.

Winograd's method takes the input in tiles of four rows. A tile gives two outputs of a convolution with 3 taps, called
F(2, 3), or three outputs of a convolution with 2 taps, called F(3, 2). Either form needs four matmuls instead of six.
Their transforms only add and halve, so they round no worse than the direct sum.

A strided layer whose kernel size is twice its stride counts as 2 taps, once each `stride` rows are joined into one.
Activations are [time, channels].

A *row* is one position in time, and a *tap* is one position of the convolution's filter. oneDNN and MKL are two CPU
math libraries that come with torch.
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

TILE_INPUT_ROWS = 4
MAX_BMM_WEIGHTS = 1 << 20  # Weights with more values than this always go to oneDNN, and never to torch.bmm.


@numba_compiled
def _elu(x: np.float32) -> np.float32:
    """Return ELU of one value, computed without `exp` so that the compiler can vectorize it.

    Write a negative x as n ln(2) + r, with a whole number n and |r| < 0.35. Then exp(x) - 1 equals
    2^n (exp(r) - 1) + (2^n - 1), and a short Taylor series gives exp(r) - 1.
    """
    clamped = max(min(x, f32(0)), f32(-20))
    n = np.rint(clamped * f32(1.442695041))  # the constant is 1 / ln(2)
    r = clamped - n * f32(0.6931471806)  # the constant is ln(2)
    high_terms = f32(1 / 6) + r * (f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040))))
    exp_r_minus_1 = r + r * r * (f32(0.5) + r * high_terms)
    two_to_the_n = np.int32((np.int32(n) + 127) << 23).view(f32)  # writes n into the exponent bits of a float32
    return max(x, two_to_the_n * exp_r_minus_1 + (two_to_the_n - f32(1)))


@numba_compiled
def elu(x: FloatArray, out: FloatArray) -> None:
    """Write ELU of `x` to `out`. Both arrays are flat."""
    for i in range(len(x)):
        out[i] = _elu(x[i])


@numba_compiled
def add_elu(x: FloatArray, y: FloatArray, bias: FloatArray, out: FloatArray) -> None:
    """Write ELU of `x + y + bias` to `out`. `bias` is [channels], and the others are [time, channels]."""
    for row in range(len(x)):
        for channel in range(len(bias)):
            out[row, channel] = _elu(x[row, channel] + (y[row, channel] + bias[channel]))


@numba_compiled
def _transform_input(x: FloatArray, outputs_per_tile: int, out: FloatArray) -> None:
    """Apply Winograd's input transform to `x` [rows, channels], and write it to `out` [4, tiles, channels].

    A tile is four rows, x0 to x3, and a new tile starts every `outputs_per_tile` rows. Its transform is [x0 - x2, x1 +
    x2, x2 - x1, x1 - x3]. Each of these has a loop of its own, so that the compiler can vectorize it.
    """
    for tile in range(out.shape[1]):
        first_row = tile * outputs_per_tile
        x0, x1, x2, x3 = x[first_row], x[first_row + 1], x[first_row + 2], x[first_row + 3]
        for channel in range(len(x0)):
            out[0, tile, channel] = x0[channel] - x2[channel]
        for channel in range(len(x0)):
            out[1, tile, channel] = x1[channel] + x2[channel]
        for channel in range(len(x0)):
            out[2, tile, channel] = x2[channel] - x1[channel]
        for channel in range(len(x0)):
            out[3, tile, channel] = x1[channel] - x3[channel]


@numba_compiled
def _transform_output(
    m0: FloatArray,
    m1: FloatArray,
    m2: FloatArray,
    m3: FloatArray,
    bias: FloatArray,
    outputs_per_tile: int,
    out: FloatArray,
) -> None:
    """Apply Winograd's output transform, add the bias, and write the result to `out` [rows, channels].

    `m0` to `m3` are the results of the four matmuls, each [tiles, channels]. `outputs_per_tile` is 2 or 3.

    A tile's two outputs are [m0 + m1 + m2, m1 - m2 - m3]. Its three outputs are [m0 + m1 + m2, m1 - m2, m1 + m2 - m3].
    """
    for tile in range(len(m0)):
        for column in range(len(bias)):
            out[tile * outputs_per_tile, column] = (
                m0[tile, column] + (m1[tile, column] + m2[tile, column]) + bias[column]
            )
        if outputs_per_tile == 2:
            for column in range(len(bias)):
                out[tile * 2 + 1, column] = (m1[tile, column] - m2[tile, column]) - m3[tile, column] + bias[column]
        else:
            for column in range(len(bias)):
                out[tile * 3 + 1, column] = (m1[tile, column] - m2[tile, column]) + bias[column]
            for column in range(len(bias)):
                out[tile * 3 + 2, column] = (m1[tile, column] + m2[tile, column]) - m3[tile, column] + bias[column]


def _transform_weight(weight: Tensor, stride: int) -> Tensor:
    """Apply Winograd's filter transform, in float64, to `weight` [out, in, kernel]. Return [4, out, stride * in].

    Three taps [a, b, c] become [a, (a + c + b) / 2, (a + c - b) / 2, c]. Two taps [a, b] become [a, (a + b) / 2, (a -
    b) / 2, b].
    """
    out_channels, _, kernel_size = weight.shape
    taps = weight.double().mT.reshape(out_channels, kernel_size // stride, -1).unbind(1)  # 2 or 3 of [out, stride * in]
    even_taps = sum(taps[::2])
    transformed = [taps[0], (even_taps + taps[1]) / 2, (even_taps - taps[1]) / 2, taps[-1]]
    return torch.stack(transformed).float()


def _mkl_is_tuned() -> bool:
    """Return True on Linux with an Intel processor, where MKL, the library behind torch.bmm, runs at full speed."""
    return platform.system() == "Linux" and "GenuineIntel" in Path("/proc/cpuinfo").read_text()


class BatchedMatmul:
    """A batch of independent matmuls with fixed weights [batch, out, in].

    A call to oneDNN has 20 µs of overhead, which matters for small inputs. A call to torch.bmm has only 2 µs, but it
    computes as fast as oneDNN only on Intel's processors. So torch.bmm is used for small weights on those processors.
    """

    def __init__(self, weights: Tensor) -> None:
        self._bmm_weights = None
        self._onednn_matmuls = []
        if weights.numel() <= MAX_BMM_WEIGHTS and _mkl_is_tuned():
            self._bmm_weights = weights.mT.contiguous()
        else:
            self._onednn_matmuls = [PlainConv(weight).matmul for weight in weights]

    def __call__(self, x: FloatArray) -> Any:
        """Multiply `x` [batch, rows, in] by the weights. Return a sequence of `batch` arrays, each [rows, out]."""
        if self._bmm_weights is not None:
            return torch.bmm(torch.from_numpy(x), self._bmm_weights).numpy()
        return [matmul(torch.from_numpy(rows)).numpy() for matmul, rows in zip(self._onednn_matmuls, x, strict=True)]


class WinogradConv:
    """A causal convolution whose kernel size is either 3, with a stride of 1, or twice its stride.

    It runs on a stream, one part after another. For each part, get a buffer from `allocate_input`, fill it, and call
    the layer. The `state` dict carries the last input rows from one call to the next.
    """

    def __init__(self, weight: Tensor, bias: Tensor, stride: int = 1) -> None:
        self.out_channels, self._in_channels, kernel_size = weight.shape
        self.stride = stride
        self._history_rows = kernel_size - stride
        taps = kernel_size // stride
        self._outputs_per_tile = TILE_INPUT_ROWS - taps + 1
        self._matmuls = BatchedMatmul(_transform_weight(weight, stride))
        self._bias = bias.numpy()

    def allocate_input(self, rows: int, state: CausalState) -> tuple[FloatArray, FloatArray]:
        """Return an input buffer for the layer, and a view of the `rows` rows in it that the caller must fill.

        The buffer starts with the last rows of the previous input, or with zeros at the start of a clip.
        """
        padded = np.empty((self._history_rows + rows, self._in_channels), f32)
        # `state` holds each layer's last input rows, with the layer itself as the key.
        padded[: self._history_rows] = state.get(self, 0)
        return padded, padded[self._history_rows :]

    def __call__(self, padded: FloatArray, out: FloatArray, state: CausalState) -> FloatArray:
        """Convolve a filled buffer from `allocate_input` into `out` [rows / stride, out channels], and return `out`."""
        state[self] = padded[-self._history_rows :].copy()  # for the next call of `allocate_input`
        num_tiles = len(out) // self._outputs_per_tile
        joined_channels = self.stride * self._in_channels  # each `stride` rows count as one wide row
        transformed = np.empty((TILE_INPUT_ROWS, num_tiles, joined_channels), f32)
        _transform_input(padded.reshape(-1, joined_channels), self._outputs_per_tile, transformed)
        m0, m1, m2, m3 = self._matmuls(transformed)
        _transform_output(m0, m1, m2, m3, self._bias, self._outputs_per_tile, out)
        return out
