"""A fast CPU implementation of `Depthwise`: Snake, a depthwise convolution with 7 taps, and Snake again.

The loops are compiled by Numba. They pass over memory twice, where torch's operations make thirty passes.

The loops take activations [time, channels] as one flat array. Each per-channel parameter is repeated to cover a group
of several rows, so that the inner loop is long enough to fill the CPU's vector registers.

Snake is the activation x + sin²(alpha x) / alpha. A *row* is one position in time, and a *tap* is one position of the
convolution's filter.
"""

import numpy as np
import torch
from torch import Tensor

from audiotok.models.networks.depthwise import Depthwise
from audiotok.models.networks.numba_jit import FloatArray, f32, numba_compiled

TAPS = 7
GROUP_VALUES = 384  # a group has as many whole rows as fit in this many values, and at least one row


@numba_compiled
def _snake(x: np.float32, alpha: np.float32, inverse_alpha: np.float32) -> np.float32:
    """Return x + sin²(alpha x) / alpha, computed in a way that the compiler can vectorize."""
    angle = alpha * x
    # sin² has the period π, so reduce the angle to within π/2 of zero. Subtracting π in two parts loses less precision.
    periods = np.rint(angle * f32(1 / np.pi))
    r = angle - periods * f32(3.140625) - periods * f32(np.pi - 3.140625)
    # In that range, this Taylor series of sin(r) is exact to float32's precision.
    r2 = r * r
    high_terms = f32(1 / 120) + r2 * (f32(-1 / 5040) + r2 * (f32(1 / 362_880) + r2 * f32(-1 / 40_530_000)))
    sine = r + r * r2 * (f32(-1 / 6) + r2 * high_terms)
    return f32(x + inverse_alpha * (sine * sine))


@numba_compiled
def _apply_snake(x: FloatArray, alpha: FloatArray, inverse_alpha: FloatArray, out: FloatArray) -> None:
    """Write Snake of the flat array `x` to `out`. The parameters cover one group of rows."""
    for start in range(0, len(x), len(alpha)):
        group = x[start : start + len(alpha)]
        group_out = out[start : start + len(alpha)]
        for i in range(len(group)):
            group_out[i] = _snake(group[i], alpha[i], inverse_alpha[i])


@numba_compiled
def _convolve_then_snake(
    x: FloatArray,
    tap_stride: int,
    weight: FloatArray,
    bias: FloatArray,
    alpha: FloatArray,
    inverse_alpha: FloatArray,
    out: FloatArray,
) -> None:
    """Convolve the flat, padded array `x` with 7 taps, apply Snake, and write the result to `out`.

    `tap_stride` is the distance in `x` between the inputs of two neighbouring taps. The parameters cover one group of
    rows. The taps are written out one by one, so that the compiler can vectorize the inner loop.
    """
    w0, w1, w2, w3, w4, w5, w6 = weight[0], weight[1], weight[2], weight[3], weight[4], weight[5], weight[6]
    for start in range(0, len(out), len(bias)):
        group_out = out[start : start + len(bias)]
        x0 = x[start:]
        x1 = x[start + tap_stride :]
        x2 = x[start + 2 * tap_stride :]
        x3 = x[start + 3 * tap_stride :]
        x4 = x[start + 4 * tap_stride :]
        x5 = x[start + 5 * tap_stride :]
        x6 = x[start + 6 * tap_stride :]
        for i in range(len(group_out)):
            first_taps = bias[i] + w0[i] * x0[i] + w1[i] * x1[i] + w2[i] * x2[i]
            last_taps = w3[i] * x3[i] + w4[i] * x4[i] + w5[i] * x5[i] + w6[i] * x6[i]
            group_out[i] = _snake(first_taps + last_taps, alpha[i], inverse_alpha[i])


def _repeat_for_group(parameter: Tensor) -> FloatArray:
    """Repeat a parameter [..., channels] along its last axis, once for each row of a group."""
    rows_per_group = max(GROUP_VALUES // parameter.shape[-1], 1)
    # The other axes are repeated once, which leaves them unchanged.
    leading_repeats = [1] * (parameter.ndim - 1)
    return parameter.repeat(*leading_repeats, rows_per_group).numpy()


def _snake_parameters(alpha: Tensor) -> tuple[FloatArray, FloatArray]:
    """Return Snake's alpha and its inverse, both repeated to cover a group of rows."""
    repeated = _repeat_for_group(alpha)
    return repeated, 1 / (repeated + f32(1e-9))


class CompiledDepthwise(Depthwise):
    """A `Depthwise` layer that runs a single clip on the compiled loops.

    The loops cover two cases: the first Snake alone, and all three steps. A layer without the first Snake, or a call
    with several clips, falls back to plain torch.
    """

    def __init__(self, plain: Depthwise) -> None:
        """Copy the layer `plain`, and repeat each of its parameters to cover a group of rows."""
        super().__init__(**vars(plain))
        if plain.alpha_before is not None:
            self._snake_before = _snake_parameters(plain.alpha_before)
        if plain.weight is not None and plain.bias is not None:
            self._group_weight = _repeat_for_group(plain.weight)
            self._group_bias = _repeat_for_group(plain.bias)
        if plain.alpha_after is not None:
            self._snake_after = _snake_parameters(plain.alpha_after)

    def __call__(self, x: Tensor, in_clip: Tensor | None = None) -> Tensor:
        """Apply the layer to `x` [time, channels]. `in_clip` [time] is given only when `x` holds several clips."""
        if in_clip is not None or self.alpha_before is None:
            return super().__call__(x, in_clip)
        flat_input = x.contiguous().numpy().ravel()  # [time * channels]
        out = np.empty_like(flat_input)
        if self.weight is None:
            _apply_snake(flat_input, *self._snake_before, out)
        else:
            # Write the first Snake's output into the middle of a zero-padded buffer, and then convolve that buffer.
            tap_stride = self.dilation * x.shape[1]
            padding = TAPS // 2 * tap_stride
            padded = np.empty(len(flat_input) + 2 * padding, f32)
            padded[:padding] = 0
            padded[-padding:] = 0
            _apply_snake(flat_input, *self._snake_before, padded[padding:-padding])
            _convolve_then_snake(padded, tap_stride, self._group_weight, self._group_bias, *self._snake_after, out)
        return torch.from_numpy(out).view(x.shape)
