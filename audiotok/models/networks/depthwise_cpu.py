"""`Depthwise` in loops that Numba compiles, which pass over memory twice where torch does thirty times."""

import numpy as np
import torch
from torch import Tensor

from audiotok.models.networks.depthwise import Depthwise
from audiotok.models.networks.numba_jit import FloatArray, f32, numba_compiled

TAPS = 7


@numba_compiled
def _snake(x: np.float32, alpha: np.float32, reciprocal: np.float32) -> np.float32:
    """sin² has the period π, and within π/2 of zero its Taylor series is exact to float32. π comes in two parts."""
    angle = alpha * x
    turns = np.rint(angle * f32(1 / np.pi))
    r = angle - turns * f32(3.140625) - turns * f32(np.pi - 3.140625)
    s = r * r
    series = f32(1 / 120) + s * (f32(-1 / 5040) + s * (f32(1 / 362_880) + s * f32(-1 / 40_530_000)))
    sine = r + r * s * (f32(-1 / 6) + s * series)
    return f32(x + reciprocal * (sine * sine))


@numba_compiled
def _snakes(x: FloatArray, alpha: FloatArray, reciprocal: FloatArray, out: FloatArray) -> None:
    for start in range(0, len(x), len(alpha)):
        some, result = x[start : start + len(alpha)], out[start : start + len(alpha)]
        for at in range(len(some)):
            result[at] = _snake(some[at], alpha[at], reciprocal[at])


@numba_compiled
def _convolve(
    x: FloatArray,
    step: int,
    w: FloatArray,
    bias: FloatArray,
    alpha: FloatArray,
    reciprocal: FloatArray,
    out: FloatArray,
) -> None:
    w0, w1, w2, w3, w4, w5, w6 = w[0], w[1], w[2], w[3], w[4], w[5], w[6]
    for start in range(0, len(out), len(bias)):
        result = out[start : start + len(bias)]
        a, b, c, d = x[start:], x[start + step :], x[start + 2 * step :], x[start + 3 * step :]
        e, f, g = x[start + 4 * step :], x[start + 5 * step :], x[start + 6 * step :]
        for at in range(len(result)):
            early = bias[at] + w0[at] * a[at] + w1[at] * b[at] + w2[at] * c[at]
            late = w3[at] * d[at] + w4[at] * e[at] + w5[at] * f[at] + w6[at] * g[at]
            result[at] = _snake(early + late, alpha[at], reciprocal[at])


class CompiledDepthwise(Depthwise):
    """For one clip. Rows are taken several at a time, as one long one, so that the loops fill the vectors."""

    def __init__(self, plain: Depthwise) -> None:
        super().__init__(**vars(plain))
        self._tiled = {
            name: it.repeat(*[1] * (it.ndim - 1), max(384 // it.shape[-1], 1)).numpy()
            for name, it in vars(plain).items()
            if isinstance(it, Tensor)
        }
        self._snakes = {
            name: (alpha, 1 / (alpha + f32(1e-9))) for name, alpha in self._tiled.items() if name in ("before", "after")
        }

    def __call__(self, x: Tensor, live: Tensor | None = None) -> Tensor:
        if live is not None or self.before is None:
            return super().__call__(x, live)
        rows, step = x.contiguous().numpy().ravel(), self.dilation * x.shape[1]
        out = np.empty_like(rows)
        if self.weight is None:
            _snakes(rows, *self._snakes["before"], out)
        else:
            padded, reach = np.empty(len(rows) + (TAPS - 1) * step, f32), TAPS // 2 * step
            padded[:reach] = padded[-reach:] = 0
            _snakes(rows, *self._snakes["before"], padded[reach:-reach])
            _convolve(padded, step, self._tiled["weight"], self._tiled["bias"], *self._snakes["after"], out)
        return torch.from_numpy(out).view(x.shape)
