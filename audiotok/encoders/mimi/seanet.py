"""The causal convolution stack in plain torch: samples in, steps at 25 Hz out. This is what a GPU runs."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from audiotok.encoders.layers import Conv, Weights, sent
from audiotok.encoders.packs import State

Layer = tuple[Tensor, Tensor]  # weight [out, in, taps] and bias


def read_layers(weights: Weights, stages: int) -> tuple[Layer, list[tuple[Layer, Layer, Layer]], Layer]:
    """The first layer; each stage's two in its residual block, and its strided one; and the last."""

    def layer(name: object) -> Layer:
        return weights[f"encoder.layers.{name}.conv.weight"], weights[f"encoder.layers.{name}.conv.bias"]

    middle = [(layer(f"{at}.block.1"), layer(f"{at}.block.3"), layer(at + 2)) for at in range(1, 3 * stages, 3)]
    return layer(0), middle, layer(3 * stages + 2)


def causal(conv: Conv, x: Tensor, state: State) -> Tensor:
    if overlap := conv.taps - conv.stride:
        x = torch.cat([state[conv] if conv in state else x.new_zeros(overlap, x.shape[1]), x])
        state[conv] = x[-overlap:].clone()
    return conv(x)


class Seanet:
    frames_together = 1  # a piece's frames are a multiple of this

    def __init__(self, weights: Weights, strides: list[int]) -> None:
        first, stages, last = read_layers(weights, len(strides))
        self._first, self._last = weights.conv(*first), weights.conv(*last)
        self._stages = [
            (weights.conv(*narrow), weights.conv(*widen), weights.conv(*down, stride))
            for (narrow, widen, down), stride in zip(stages, strides, strict=True)
        ]

    def __call__(self, audio: Tensor, real: NDArray[np.int64], state: State) -> Tensor:
        """`audio` is [frames, samples], of which `real` are a clip's. Returns [steps, width]."""
        frames, hop = audio.shape
        partial = np.flatnonzero(real < hop)

        def padding(x: Tensor) -> Tensor:
            """The rows outside every clip. The reference pads each layer's own input with zeros, not just the audio."""
            rows = len(x) // frames
            outside = np.arange(rows) * (hop // rows) >= real[partial, None]
            return sent((partial[:, None] * rows + np.arange(rows))[outside], x.device)

        x = causal(self._first, audio.view(-1, 1), state)
        for narrow, widen, down in self._stages:
            outside = padding(x)
            x += widen(functional.elu(causal(narrow, functional.elu(x).index_fill_(0, outside, 0), state)))
            x = causal(down, functional.elu_(x).index_fill_(0, outside, 0), state)
        return causal(self._last, functional.elu_(x).index_fill_(0, padding(x), 0), state)
