"""A 3 x 3 convolution and its ReLU on a CPU, by Winograd's minimal filtering. Numba compiles the loops.

The form is F(6 x 6, 3 x 3), after Lavin and Gray (2016). A *tile* of 8 x 8 inputs gives 6 x 6 outputs with 64
multiplications for each pair of channels, where the direct sum takes 324. Each of the 64 is one matmul over all the
tiles of a few *bands*. A band is one row of tiles, and so six rows of the output.

Images are [rows, columns, channels], and are padded with one zero on every side.
"""

import math

import numpy as np
import torch

from audiotok.models.networks.numba_jit import FloatArray, f32, numba_compiled

TILE_OUTPUTS = 6
TILE_INPUTS = 8
BANDS_PER_MATMUL = 2  # With fewer, reading the weights takes longer. With more, the tiles leave the CPU's cache.
# The transforms evaluate polynomials at the points 0, 1, -1, 2, -2, 1/2, -1/2 and infinity, in that order.
_FILTER_TRANSFORM = (
    np.array(
        [[90, 0, 0], [-20, -20, -20], [-20, 20, -20], [1, 2, 4], [1, -2, 4], [64, 32, 16], [64, -32, 16], [0, 0, 90]]
    )
    / 90
)


@numba_compiled
def _transform_inputs(
    x: FloatArray, x_start: int, x_step: int, y: FloatArray, y_start: int, y_step: int, size: int
) -> None:
    """Apply the input transform along one axis, to eight vectors of length `size` in the flat arrays `x` and `y`.

    Input i starts at `x_start + i * x_step`, and output i at `y_start + i * y_step`. Each loop writes two outputs,
    because the compiler does not vectorize a loop with many more arrays.
    """
    x0, x1 = x[x_start:], x[x_start + x_step :]
    x2, x3 = x[x_start + 2 * x_step :], x[x_start + 3 * x_step :]
    x4, x5 = x[x_start + 4 * x_step :], x[x_start + 5 * x_step :]
    x6, x7 = x[x_start + 6 * x_step :], x[x_start + 7 * x_step :]
    y0, y1 = y[y_start:], y[y_start + y_step :]
    y2, y3 = y[y_start + 2 * y_step :], y[y_start + 3 * y_step :]
    y4, y5 = y[y_start + 4 * y_step :], y[y_start + 5 * y_step :]
    y6, y7 = y[y_start + 6 * y_step :], y[y_start + 7 * y_step :]
    for i in range(size):
        y0[i] = x0[i] - x6[i] + f32(5.25) * (x4[i] - x2[i])
        y7[i] = x7[i] - x1[i] + f32(5.25) * (x3[i] - x5[i])
    for i in range(size):
        even = x2[i] + x6[i] - f32(4.25) * x4[i]
        odd = x1[i] + x5[i] - f32(4.25) * x3[i]
        y1[i], y2[i] = even + odd, even - odd
    for i in range(size):
        even = f32(0.25) * x2[i] - f32(1.25) * x4[i] + x6[i]
        odd = f32(0.5) * x1[i] - f32(2.5) * x3[i] + f32(2) * x5[i]
        y3[i], y4[i] = even + odd, even - odd
    for i in range(size):
        even = f32(4) * x2[i] - f32(5) * x4[i] + x6[i]
        odd = f32(2) * x1[i] - f32(2.5) * x3[i] + f32(0.5) * x5[i]
        y5[i], y6[i] = even + odd, even - odd


@numba_compiled
def _transform_band(
    image: FloatArray, first_row: int, rows: FloatArray, halfway: FloatArray, out: FloatArray, band: int
) -> None:
    """Write the transformed tiles of the band whose outputs start at `first_row` to `out[:, band]`.

    `out` is [64, bands, tiles, channels]. `rows` and `halfway` are scratch arrays [8, padded columns * channels].
    `halfway` holds the band after the transform along the first of its two axes.
    """
    height, width, channels = image.shape
    _, bands, tiles, _ = out.shape
    row_size, padded_size = width * channels, rows.shape[1]
    flat_halfway = halfway.reshape(-1)
    if first_row > 0 and first_row + TILE_OUTPUTS < height:
        x_start = (first_row - 1) * row_size
        _transform_inputs(image.reshape(-1), x_start, row_size, flat_halfway, channels, padded_size, row_size)
    else:  # Some of the eight rows are padding.
        for index in range(TILE_INPUTS):
            row = first_row - 1 + index
            rows[index] = 0
            if 0 <= row < height:
                source, target = image[row].reshape(-1), rows[index]
                for i in range(row_size):
                    target[i] = source[i]
        _transform_inputs(rows.reshape(-1), 0, padded_size, flat_halfway, channels, padded_size, row_size)

    flat_out = out.reshape(-1)
    matrix_size = bands * tiles * channels  # of each of the 64 matrices
    for row in range(TILE_INPUTS):
        for tile in range(tiles):
            x_start = row * padded_size + tile * TILE_OUTPUTS * channels
            y_start = row * TILE_INPUTS * matrix_size + (band * tiles + tile) * channels
            _transform_inputs(flat_halfway, x_start, channels, flat_out, y_start, matrix_size, channels)


@numba_compiled
def _transform_products(m: FloatArray, step: int, y: FloatArray, start: int, size: int) -> None:
    """Apply the output transform along one axis. Input i starts at `m[i * step]`, and output i at `y[i, start]`."""
    m0, m1, m2, m3 = m, m[step:], m[2 * step :], m[3 * step :]
    m4, m5, m6, m7 = m[4 * step :], m[5 * step :], m[6 * step :], m[7 * step :]
    y0, y1, y2, y3, y4, y5 = y[0, start:], y[1, start:], y[2, start:], y[3, start:], y[4, start:], y[5, start:]
    for i in range(size):
        at_one, at_two, at_half = m1[i] + m2[i], m3[i] + m4[i], m5[i] + m6[i]
        y0[i] = at_one + at_two + at_half + m0[i]
        y2[i] = at_one + f32(4) * at_two + f32(1 / 4) * at_half
        y4[i] = at_one + f32(16) * at_two + f32(1 / 16) * at_half
    for i in range(size):
        at_one, at_two, at_half = m1[i] - m2[i], m3[i] - m4[i], m5[i] - m6[i]
        y1[i] = at_one + f32(2) * at_two + f32(1 / 2) * at_half
        y3[i] = at_one + f32(8) * at_two + f32(1 / 8) * at_half
        y5[i] = at_one + f32(32) * at_two + f32(1 / 32) * at_half + m7[i]


@numba_compiled
def _finish_band(products: FloatArray, band: int, bias: FloatArray, first_row: int, out: FloatArray) -> None:
    """Turn one band of `products` [64, bands, tiles, channels] into rows of `out`, with the bias and the ReLU."""
    height, width, channels = out.shape
    _, bands, tiles, _ = products.shape
    size = tiles * channels  # of one band in one of the 64 matrices
    halfway = np.empty((TILE_OUTPUTS, TILE_INPUTS * size), f32)
    by_column = np.empty((TILE_OUTPUTS, size), f32)  # [column within a tile, tiles * channels]
    for column in range(TILE_INPUTS):
        first = (column * bands + band) * size
        _transform_products(products.reshape(-1)[first:], TILE_INPUTS * bands * size, halfway, column * size, size)
    for row in range(min(TILE_OUTPUTS, height - first_row)):
        _transform_products(halfway[row], size, by_column, 0, size)
        for column in range(width):
            source = by_column[column % TILE_OUTPUTS, column // TILE_OUTPUTS * channels :]
            target = out[first_row + row, column]
            for channel in range(channels):
                target[channel] = max(source[channel] + bias[channel], f32(0))


class WinogradConvRelu:
    """A 3 x 3 convolution with a padding of 1, followed by a ReLU. `weight` is [out, in, 3, 3]."""

    def __init__(self, weight: FloatArray, bias: FloatArray) -> None:
        transformed = np.einsum("ay,oiyx,bx->abio", _FILTER_TRANSFORM, weight.astype(np.float64), _FILTER_TRANSFORM)
        self._weights = torch.tensor(transformed, dtype=torch.float32).flatten(0, 1).contiguous()  # [64, in, out]
        self._bias = np.ascontiguousarray(bias)

    def __call__(self, image: FloatArray) -> FloatArray:
        height, width, channels = image.shape
        tiles = math.ceil(width / TILE_OUTPUTS)
        rows, halfway = np.zeros((2, TILE_INPUTS, (tiles * TILE_OUTPUTS + 2) * channels), f32)
        out = np.empty((height, width, len(self._bias)), f32)
        image = np.ascontiguousarray(image)
        all_first_rows = range(0, height, TILE_OUTPUTS)
        for first_band in range(0, len(all_first_rows), BANDS_PER_MATMUL):
            first_rows = all_first_rows[first_band : first_band + BANDS_PER_MATMUL]
            transformed = np.empty((len(self._weights), len(first_rows), tiles, channels), f32)
            for band, first_row in enumerate(first_rows):
                _transform_band(image, first_row, rows, halfway, transformed, band)
            products = torch.bmm(torch.from_numpy(transformed).flatten(1, 2), self._weights).numpy()
            products = products.reshape(*transformed.shape[:3], -1)
            for band, first_row in enumerate(first_rows):
                _finish_band(products, band, self._bias, first_row, out)
        return out


@numba_compiled
def _single_channel_conv_relu(padded: FloatArray, weight: FloatArray, bias: FloatArray, out: FloatArray) -> None:
    """Write a direct 3 x 3 convolution of one channel, with its ReLU, to `out`. Winograd's method is no faster here.

    `padded` is [rows + 2, columns + 2], and `weight` is [3, 3, output channels].
    """
    for row in range(out.shape[0]):
        above, level, below = padded[row], padded[row + 1], padded[row + 2]
        for column in range(out.shape[1]):
            a0, a1, a2 = above[column], above[column + 1], above[column + 2]
            b0, b1, b2 = level[column], level[column + 1], level[column + 2]
            c0, c1, c2 = below[column], below[column + 1], below[column + 2]
            for i in range(len(bias)):
                total = bias[i] + a0 * weight[0, 0, i] + a1 * weight[0, 1, i] + a2 * weight[0, 2, i]
                total = total + b0 * weight[1, 0, i] + b1 * weight[1, 1, i] + b2 * weight[1, 2, i]
                total = total + c0 * weight[2, 0, i] + c1 * weight[2, 1, i] + c2 * weight[2, 2, i]
                out[row, column, i] = max(total, f32(0))


class SingleChannelConvRelu:
    """The same layer as `WinogradConvRelu`, for an image of one channel."""

    def __init__(self, weight: FloatArray, bias: FloatArray) -> None:
        self._weight = np.ascontiguousarray(weight[:, 0].transpose(1, 2, 0))
        self._bias = np.ascontiguousarray(bias)

    def __call__(self, image: FloatArray) -> FloatArray:
        out = np.empty((*image.shape[:2], len(self._bias)), f32)
        _single_channel_conv_relu(np.pad(image[:, :, 0], 1), self._weight, self._bias, out)
        return out
