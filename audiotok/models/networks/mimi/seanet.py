"""The causal convolution stack: samples in, steps at 25 Hz out. This is what a GPU runs."""

import math
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import elu

from audiotok.models.networks.conv import Conv
from audiotok.models.networks.packs import CausalState
from audiotok.models.networks.transfers import copy_to_device
from audiotok.models.networks.weights import Weights

ConvWeights = tuple[Tensor, Tensor]  # weight [out, in, taps] and bias


def read_seanet_weights(
    weights: Weights, stages: int
) -> tuple[ConvWeights, list[tuple[ConvWeights, ConvWeights, ConvWeights]], ConvWeights]:
    """The first layer; each stage's two in its residual block, and its strided one; and the last."""

    def layer(name: object) -> ConvWeights:
        return weights[f"encoder.layers.{name}.conv.weight"], weights[f"encoder.layers.{name}.conv.bias"]

    middle = [(layer(f"{at}.block.1"), layer(f"{at}.block.3"), layer(at + 2)) for at in range(1, 3 * stages, 3)]
    return layer(0), middle, layer(3 * stages + 2)


class Seanet:
    """It carries no state. The frames that a pack's first one sees come before it, and are taken again."""

    frames_together = 1  # a piece's frames are a multiple of this

    def __init__(self, weights: Weights, strides: list[int]) -> None:
        first, stages, last = read_seanet_weights(weights, len(strides))
        self._first, self._last = weights.conv(*first), weights.conv(*last)
        self._stages = [
            (weights.conv(*narrow), weights.conv(*widen), weights.conv(*down, stride))
            for (narrow, widen, down), stride in zip(stages, strides, strict=True)
        ]
        reach, row_samples = 0, 1
        for conv in (self._first, *chain(*self._stages), self._last):
            reach, row_samples = reach + _causal(conv)[0] * row_samples, row_samples * conv.stride
        self.lead_frames = math.ceil(reach / (2 * row_samples))

    def __call__(self, audio: Tensor, real: NDArray[np.int64], state: CausalState) -> Tensor:
        """`audio` is [frames, samples], of which `real` are a clip's. Gives [steps, width] after the lead."""
        frames, hop = audio.shape
        partial = np.flatnonzero(real < hop)

        def padding(x: Tensor) -> Tensor:
            """The rows outside every clip. The reference pads each layer's own input with zeros, not just the audio."""
            rows = len(x) // frames
            outside = np.arange(rows) * (hop // rows) >= real[partial, None]
            return copy_to_device((partial[:, None] * rows + np.arange(rows))[outside], x.device)

        x = self._first(audio.view(-1, 1), padding=_causal(self._first))
        for narrow, widen, down in self._stages:
            outside = padding(x)
            hidden = narrow(x.index_fill_(0, outside, 0), before=elu, padding=_causal(narrow), after=elu)
            x = widen(hidden, add=[x], after=elu)
            x = down(x.index_fill_(0, outside, 0), padding=_causal(down))
        steps = self._last(x.index_fill_(0, padding(x), 0), before=elu, padding=_causal(self._last))
        return steps[2 * self.lead_frames :]


def _causal(conv: Conv) -> tuple[int, int]:
    return conv.taps - conv.stride, 0
