"""The same stack for one clip on one core, with a third fewer multiplications and its activations in the cache."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from audiotok.models.networks.conv import PlainConv
from audiotok.models.networks.mimi.seanet import ConvWeights, read_seanet_weights
from audiotok.models.networks.numba_jit import FloatArray
from audiotok.models.networks.packs import CausalState
from audiotok.models.networks.weights import Weights
from audiotok.models.networks.winograd import BatchedMatmul, WinogradConv, add_elu, elu

# A stage runs a tile at a time. Early ones have long activations, which should stay in the cache. Late ones have
# large weights, which should be read seldom.
TILE_FRAMES = (1, 3, 63, 126)


class _Stage:
    def __init__(self, narrow: ConvWeights, widen: ConvWeights, down: ConvWeights, stride: int) -> None:
        self._narrow, self.down = WinogradConv(*narrow), WinogradConv(*down, stride)
        self._widen, self._widen_bias = BatchedMatmul(widen[0].permute(2, 0, 1)), widen[1].numpy()

    def __call__(self, x: FloatArray, real: int, out: FloatArray, state: CausalState) -> None:
        """Run a tile, of which the first `real` rows lie inside the clip."""
        padded, inner = self._narrow.allocate_input(len(x), state)
        elu(x.ravel(), inner.ravel())
        hidden = self._narrow(padded, np.empty((len(x), self._narrow.width), np.float32), state)
        activated = np.empty_like(hidden)
        elu(hidden.ravel(), activated.ravel())
        padded, inner = self.down.allocate_input(len(x), state)
        add_elu(x, self._widen(activated[None])[0], self._widen_bias, inner)
        inner[max(real, 0) :] = 0
        self.down(padded, out, state)


class CpuSeanet:
    frames_together = 3  # a strided layer makes three rows at a time
    lead_frames = 0  # each layer carries its own state

    def __init__(self, weights: Weights, strides: list[int]) -> None:
        (weight, bias), stages, last = read_seanet_weights(weights, len(strides))
        self._taps, self._first = weight.shape[2], BatchedMatmul(torch.cat([weight[:, 0], bias[:, None]], dim=1)[None])
        self._stages = [_Stage(*layers, stride) for layers, stride in zip(stages, strides, strict=True)]
        self._last = PlainConv(*last)

    def __call__(self, audio: Tensor, real: NDArray[np.int64], state: CausalState) -> Tensor:
        samples = np.concatenate([state.get(self, np.zeros(self._taps - 1, np.float32)), audio.numpy().ravel()])
        state[self] = samples[1 - self._taps :]
        x, real_rows = np.lib.stride_tricks.sliding_window_view(samples, self._taps), int(real.sum())
        for nth, stage in enumerate(self._stages):
            stride = stage.down.stride
            rows = TILE_FRAMES[min(nth, len(TILE_FRAMES) - 1)] * len(x) // len(audio)
            rows += -rows % (6 * stride)  # whole groups for both of Winograd's forms
            y = np.empty((len(x) // stride, stage.down.width), np.float32)
            for start in range(0, len(x), rows):
                tile = x[start : start + rows] if nth else self._first_layer(x[start : start + rows])
                stage(tile, real_rows - start, y[start // stride : (start + rows) // stride], state)
            x, real_rows = y, math.ceil(real_rows / stride)
        steps = torch.nn.functional.elu(torch.from_numpy(x))
        steps = torch.cat([state.get(self._last, steps.new_zeros(self._last.taps - 1, x.shape[1])), steps])
        state[self._last] = steps[len(x) :].clone()
        return self._last(steps)

    def _first_layer(self, windows: FloatArray) -> FloatArray:
        """Taken with the first stage's tile, since it makes each sample a whole row."""
        columns = np.ones((self._taps + 1, len(windows)), np.float32)  # the last is for the bias
        columns[:-1] = windows.T
        rows: FloatArray = self._first(columns.T[None])[0]
        return rows
