"""The same stack for one clip on one core, with a third fewer multiplications and its activations in the cache."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from audiotok.encoders.layers import Conv, Weights
from audiotok.encoders.mimi.seanet import Seanet, causal, read_layers
from audiotok.encoders.packs import State
from audiotok.encoders.winograd import Products, WinogradConv, add_elu, elu

# A stage runs a tile at a time. Early ones have long activations, which should stay in the cache. Late ones have
# large weights, which should be read seldom.
TILE_FRAMES = (1, 3, 63, 126)


class CpuSeanet(Seanet):
    frames_together = 3  # a strided layer makes three rows at a time

    def __init__(self, weights: Weights, strides: list[int]) -> None:
        first, stages, last = read_layers(weights, len(strides))
        self._first, self._last = Conv(*first), Conv(*last)
        self._fast_stages = [
            (WinogradConv(*narrow), Products(widen[0].permute(2, 0, 1)), widen[1].numpy(), WinogradConv(*down, stride))
            for (narrow, widen, down), stride in zip(stages, strides, strict=True)
        ]
        self._first_product = Products(torch.cat([first[0][:, 0], first[1][:, None]], dim=1)[None])

    def __call__(self, audio: Tensor, real: NDArray[np.int64], state: State) -> Tensor:
        frames, rows = len(audio), int(real.sum())
        taps = self._first.taps
        samples = np.concatenate([state.get(self, np.zeros(taps - 1, np.float32)), audio.numpy().ravel()])
        state[self] = torch.from_numpy(samples[1 - taps :])
        x = np.lib.stride_tricks.sliding_window_view(samples, taps)
        for stage, (narrow, widen, bias, down) in enumerate(self._fast_stages):
            unit = 6 * down.stride
            size = math.ceil(TILE_FRAMES[min(stage, len(TILE_FRAMES) - 1)] * len(x) / frames / unit) * unit
            y = np.empty((len(x) // down.stride, down.width), np.float32)
            for start in range(0, len(x), size):
                tile = x[start : start + size]
                if stage == 0:
                    columns = np.ones((taps + 1, len(tile)), np.float32)  # the last one is for the bias
                    columns[:taps] = tile.T
                    tile = self._first_product(columns.T[None])[0]
                padded, inner = narrow.room(len(tile), state)
                elu(tile.ravel(), inner.ravel())
                hidden = narrow(padded, np.empty((len(tile), narrow.width), np.float32), state)
                activated = np.empty_like(hidden)
                elu(hidden.ravel(), activated.ravel())
                padded, inner = down.room(len(tile), state)
                add_elu(tile, widen(activated[None])[0], bias, inner)
                inner[max(rows - start, 0) :] = 0
                down(padded, y[start // down.stride :][: len(tile) // down.stride], state)
            x, rows = y, math.ceil(rows / down.stride)
        return causal(self._last, torch.nn.functional.elu(torch.from_numpy(x)), state)
