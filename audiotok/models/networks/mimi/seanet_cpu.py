"""SEANet, Mimi's stack of causal convolutions, for a single clip on one CPU core.

It computes the same function as `seanet.py`, but faster. Winograd's method saves a third of the multiplications, and
each stage runs on one *tile* (a short stretch of time) after another, so that its activations stay in the CPU's cache.
Activations are [time, channels]. A *frame* is the stretch of audio that gives one token in each codebook.

A *row* is one position in time, and *taps* is the kernel size. A *chunk* is the part of the clip that one call takes.
`state` is a dict in which each layer saves its last input rows for its next call, with the layer itself as the key.
"""

import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from audiotok.models.networks.conv import PlainConv
from audiotok.models.networks.mimi.seanet import SeanetStageWeights, read_seanet_weights
from audiotok.models.networks.numba_jit import FloatArray
from audiotok.models.networks.packs import CausalState
from audiotok.models.networks.weights import Weights
from audiotok.models.networks.winograd import BatchedMatmul, WinogradConv, add_elu, elu

# The size of a tile in each stage. Early stages have long activations, and need small tiles to keep those in the cache.
# Late stages have large weights, and need large tiles so that those are read less often.
TILE_FRAMES = (1, 3, 63, 126)
# Winograd's two forms compute 2 and 3 output rows at a time, so a tile's output rows must be a multiple of both.
_OUTPUT_ROWS_MULTIPLE = 6


class _CpuSeanetStage:
    """A residual block of two convolutions, `narrow` and `widen`, followed by a strided convolution."""

    def __init__(self, weights: SeanetStageWeights, stride: int) -> None:
        self._narrow = WinogradConv(*weights.narrow)
        self.downsample = WinogradConv(*weights.downsample, stride)
        self._widen = BatchedMatmul(weights.widen.weight.permute(2, 0, 1))  # One tap makes a batch of one matmul.
        self._widen_bias = weights.widen.bias.numpy()

    def __call__(self, x: FloatArray, valid_rows: int, out: FloatArray, state: CausalState) -> None:
        """Write `downsample(elu(x + widen(elu(narrow(elu(x))))))` to `out`, for one tile `x`.

        Only the first `valid_rows` rows lie inside the clip. The strided convolution sees the others as zero padding.
        """
        # `new_rows` is the part of `buffer` that follows the previous tile's last rows. `elu(a, b)` writes to `b`.
        buffer, new_rows = self._narrow.allocate_input(len(x), state)
        elu(x.ravel(), new_rows.ravel())
        hidden = np.empty((len(x), self._narrow.out_channels), np.float32)
        self._narrow(buffer, hidden, state)
        activated = np.empty_like(hidden)
        elu(hidden.ravel(), activated.ravel())

        buffer, new_rows = self.downsample.allocate_input(len(x), state)
        add_elu(x, self._widen(activated[None])[0], self._widen_bias, new_rows)  # elu(x + widened + bias)
        new_rows[max(valid_rows, 0) :] = 0
        self.downsample(buffer, out, state)


class CpuSeanet:
    """The convolutions for one clip, which is passed in one chunk after another."""

    frame_multiple = 3  # A chunk's frames must be a multiple of this, since a strided layer makes three rows at a time.
    context_frames = 0  # The caller repeats no earlier audio, because each layer carries its own state.

    def __init__(self, weights: Weights, strides: list[int]) -> None:
        first_weights, stage_weights, last_weights = read_seanet_weights(weights, len(strides))
        self._first_taps = first_weights.weight.shape[2]
        # The first convolution runs as one matmul, with its bias as an extra tap whose input is always 1.
        weight_and_bias = torch.cat([first_weights.weight[:, 0], first_weights.bias[:, None]], dim=1)  # [out, taps + 1]
        self._first_matmul = BatchedMatmul(weight_and_bias[None])
        self._stages = [_CpuSeanetStage(stage, stride) for stage, stride in zip(stage_weights, strides, strict=True)]
        self._last_conv = PlainConv(*last_weights)

    def __call__(self, audio: Tensor, valid_samples: NDArray[np.int64], state: CausalState) -> Tensor:
        """Turn one chunk's `audio` [frames, samples per frame] into the transformer's input [2 * frames, width].

        `valid_samples` [frames] says how many of each frame's samples belong to the clip. `state` carries each layer's
        last input rows to the next chunk.
        """
        # Put the previous chunk's last samples in front, or zeros at the start of a clip.
        history_length = self._first_taps - 1
        history = state.get(self, np.zeros(history_length, np.float32))
        samples = np.concatenate([history, audio.numpy().ravel()])
        state[self] = samples[-history_length:]

        x = sliding_window_view(samples, self._first_taps)  # the first convolution's windows, [samples, taps]
        valid_rows = int(valid_samples.sum())
        for index, stage in enumerate(self._stages):
            stride = stage.downsample.stride
            # Convert the stage's tile size from frames to input rows, and round it up to a size that Winograd's method
            # can take.
            tile_frames = TILE_FRAMES[min(index, len(TILE_FRAMES) - 1)]
            tile_rows = tile_frames * len(x) // len(audio)
            tile_rows += -tile_rows % (_OUTPUT_ROWS_MULTIPLE * stride)
            stage_output = np.empty((len(x) // stride, stage.downsample.out_channels), np.float32)
            for start in range(0, len(x), tile_rows):
                end = start + tile_rows
                tile = self._apply_first_conv(x[start:end]) if index == 0 else x[start:end]
                stage(tile, valid_rows - start, stage_output[start // stride : end // stride], state)
            x = stage_output
            valid_rows = math.ceil(valid_rows / stride)
        return self._apply_last_conv(x, state)

    def _apply_first_conv(self, windows: FloatArray) -> FloatArray:
        """Turn windows of audio [samples, taps] into activations [samples, channels].

        This runs tile by tile with the first stage, because its output for a whole chunk would not fit in the cache.
        """
        columns = np.ones((self._first_taps + 1, len(windows)), np.float32)  # The final ones multiply the bias.
        columns[:-1] = windows.T
        activations: FloatArray = self._first_matmul(columns.T[None])[0]
        return activations

    def _apply_last_conv(self, x: FloatArray, state: CausalState) -> Tensor:
        """Apply ELU and the last convolution, whose input starts with the last rows of the previous chunk."""
        rows = torch.nn.functional.elu(torch.from_numpy(x))
        history = state.get(self._last_conv, rows.new_zeros(self._last_conv.taps - 1, x.shape[1]))
        rows = torch.cat([history, rows])
        state[self._last_conv] = rows[len(x) :].clone()
        return self._last_conv(rows)
