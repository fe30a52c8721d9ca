"""SEANet, the stack of causal convolutions that turns Mimi's audio into *steps*, which are vectors at 25 Hz.

This implementation runs on a *pack*: chunks of several clips, laid end to end. It is the one that a GPU uses.
`seanet_cpu.py` has a faster one for a single clip on a CPU. Activations are [time, channels].

A *frame* is the stretch of audio that gives one token in each codebook. A *row* is one position in time, and *taps* is
the kernel size. A convolution applies `before` to its input, adds `add` to its output, and then applies `after`.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import elu

from audiotok.models.networks.conv import Conv
from audiotok.models.networks.packs import CausalState
from audiotok.models.networks.transfers import copy_to_device
from audiotok.models.networks.weights import Weights

STEPS_PER_FRAME = 2


class ConvWeights(NamedTuple):
    weight: Tensor  # [out, in, taps]
    bias: Tensor  # [out]


class SeanetStageWeights(NamedTuple):
    """The weights of one stage, which is a residual block of two convolutions and then a strided convolution."""

    narrow: ConvWeights  # 3 taps, to fewer channels
    widen: ConvWeights  # 1 tap, back to the stage's channels
    downsample: ConvWeights


def read_seanet_weights(weights: Weights, num_stages: int) -> tuple[ConvWeights, list[SeanetStageWeights], ConvWeights]:
    """Return the weights of the first convolution, of each stage, and of the last convolution."""

    def read_conv(layer: int | str) -> ConvWeights:
        prefix = f"encoder.layers.{layer}.conv"
        return ConvWeights(weights[f"{prefix}.weight"], weights[f"{prefix}.bias"])

    # The checkpoint numbers three layers in each stage: the residual block, an ELU, and the strided convolution.
    stages = [
        SeanetStageWeights(read_conv(f"{layer}.block.1"), read_conv(f"{layer}.block.3"), read_conv(layer + 2))
        for layer in range(1, 3 * num_stages, 3)
    ]
    return read_conv(0), stages, read_conv(3 * num_stages + 2)


class Seanet:
    """The convolutions for a pack.

    They carry no state from one pack to the next. Instead, the caller puts the last `context_frames` frames of the
    previous pack in front of the audio, and those frames are computed again.
    """

    frame_multiple = 1  # A chunk's number of frames must be a multiple of this.

    def __init__(self, weights: Weights, strides: list[int]) -> None:
        first_weights, stage_weights, last_weights = read_seanet_weights(weights, len(strides))
        self._first_conv = weights.conv(*first_weights)
        self._last_conv = weights.conv(*last_weights)
        self._stages = [
            (weights.conv(*stage.narrow), weights.conv(*stage.widen), weights.conv(*stage.downsample, stride))
            for stage, stride in zip(stage_weights, strides, strict=True)
        ]
        self.context_frames = self._count_context_frames()

    def _count_context_frames(self) -> int:
        """Return how many earlier frames of audio can affect a frame's output."""
        stage_convs = [conv for stage in self._stages for conv in stage]
        context_samples = 0
        samples_per_row = 1
        for conv in (self._first_conv, *stage_convs, self._last_conv):
            left_padding, _ = _causal_padding(conv)
            context_samples += left_padding * samples_per_row
            samples_per_row *= conv.stride
        return math.ceil(context_samples / (STEPS_PER_FRAME * samples_per_row))

    def __call__(self, audio: Tensor, valid_samples: NDArray[np.int64], state: CausalState) -> Tensor:
        """Turn `audio` [frames, samples per frame] into steps [steps, width], leaving out those of the context frames.

        `valid_samples` [frames] says how many of each frame's samples belong to a clip. `state` is not used.
        """
        num_frames, samples_per_frame = audio.shape
        partial_frames = np.flatnonzero(valid_samples < samples_per_frame)

        def find_padding_rows(x: Tensor) -> Tensor:
            """Return the indices of the rows of a layer's input that lie outside every clip.

            transformers' Mimi pads the input of each layer with zeros, so these rows must be zeroed in each layer too.
            """
            rows_per_frame = len(x) // num_frames
            first_sample_of_row = np.arange(rows_per_frame) * (samples_per_frame // rows_per_frame)
            is_padding = first_sample_of_row >= valid_samples[partial_frames, None]  # [partial frames, rows per frame]
            rows = partial_frames[:, None] * rows_per_frame + np.arange(rows_per_frame)
            return copy_to_device(rows[is_padding], x.device)

        x = self._first_conv(audio.view(-1, 1), padding=_causal_padding(self._first_conv))
        for narrow, widen, downsample in self._stages:
            padding_rows = find_padding_rows(x)
            x.index_fill_(0, padding_rows, 0)
            hidden = narrow(x, before=elu, padding=_causal_padding(narrow), after=elu)
            x = widen(hidden, add=[x], after=elu)
            x.index_fill_(0, padding_rows, 0)
            x = downsample(x, padding=_causal_padding(downsample))
        x.index_fill_(0, find_padding_rows(x), 0)
        steps = self._last_conv(x, before=elu, padding=_causal_padding(self._last_conv))
        return steps[STEPS_PER_FRAME * self.context_frames :]


def _causal_padding(conv: Conv) -> tuple[int, int]:
    """Return the rows of padding, before and after the input, that make a convolution causal."""
    return conv.taps - conv.stride, 0
