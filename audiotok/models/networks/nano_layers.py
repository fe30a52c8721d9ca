"""The convolutions and activations of NanoCodec. Activations are [time, channels], and a *row* is one position in time.

The encoder is not causal, and each of its convolutions pads both ends of a clip. To run several chunks of audio in one
call, they are laid end to end with a *margin* of spare rows around each chunk. Before each convolution, the margins are
filled with the values that its padding would have.

Snake is the activation x + sin²(alpha x) / alpha. oneDNN is the CPU library that torch calls mkldnn.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from audiotok.errors import AudiotokError
from audiotok.models.networks.conv import Activation, apply_epilogue, has_onednn
from audiotok.models.networks.depthwise import snake
from audiotok.models.networks.transfers import copy_to_device
from audiotok.models.networks.weights import Weights

_TYPICAL_INPUT_ROWS = 1024  # a hint from which oneDNN chooses its layout for the weights
_LEAKY_RELU_SLOPE = 0.01  # torch's default


def _snake_and_leaky_relu(x: Tensor, alpha: Tensor) -> Tensor:
    """Apply Snake to the first `len(alpha)` channels, and leaky ReLU to any others."""
    snake_channels = len(alpha)
    return torch.cat([snake(x[:, :snake_channels], alpha), functional.leaky_relu(x[:, snake_channels:])], dim=1)


def build_activation(weights: Weights, kind: str, name: str, part: str = "audio_encoder") -> Activation:
    """Build the activation that the checkpoint calls `{part}.{name}`.

    `kind` is NeMo's name for the function: "lrelu", "elu", "snake", or "half_snake" for Snake on half of the channels.
    """
    if kind == "lrelu":
        return functional.leaky_relu
    if kind == "elu":
        return functional.elu
    alpha_name = "alpha" if kind == "snake" else "snake_act.alpha"
    alpha = weights[f"{part}.{name}.activation.{alpha_name}"].flatten()
    return partial(_snake_and_leaky_relu, alpha=alpha)


class JoinedChunks:
    """Chunks that are joined into one tensor, `x`, with `margin` rows before and after each chunk.

    The methods work on any tensor that has the rows of `x`, such as the output of a later layer. `pad_mode` is
    "reflect", "replicate" or "zeros".
    """

    def __init__(self, chunks: list[Tensor], margin: int, pad_mode: str) -> None:
        self._pad_mode = pad_mode
        self._lengths = [len(chunk) for chunk in chunks]
        self._starts = []  # the first row of each chunk in `x`
        empty_margin = chunks[0].new_zeros(margin, chunks[0].shape[1])
        parts = []
        start = margin
        for chunk in chunks:
            parts += [empty_margin, chunk, empty_margin]
            self._starts.append(start)
            start += len(chunk) + 2 * margin
        self.x = torch.cat(parts)
        self._indices_by_padding: dict[int, Tensor] = {}  # results of `_padding_indices`, on the device

    def fill_margins(self, x: Tensor, padding: int) -> None:
        """Overwrite the `padding` rows on either side of each chunk of `x` with that chunk's padding."""
        if padding not in self._indices_by_padding:
            self._indices_by_padding[padding] = copy_to_device(self._padding_indices(padding), x.device)
        margin_rows, source_rows = self._indices_by_padding[padding]
        if self._pad_mode == "zeros":
            x.index_fill_(0, margin_rows, 0)
        else:
            x.index_copy_(0, margin_rows, x[source_rows])

    def _padding_indices(self, padding: int) -> NDArray[np.int64]:
        """Return an array [2, rows]: the margin rows to fill, and the row of the chunk that each is copied from.

        For example, take a chunk in rows 10 to 19 and a padding of 2. The margin rows are [9, 8, 20, 21]. Their source
        rows are [11, 12, 18, 17] with "reflect", and otherwise [10, 10, 19, 19].
        """
        first_row = np.array(self._starts)[:, None]  # [chunks, 1]
        length = np.array(self._lengths)[:, None]
        last_row = first_row + length - 1
        distance_outside = np.arange(padding) + 1
        # A clip of only a few frames is too short to reflect. NeMo raises an error there, but we repeat the edge row.
        reflects = (self._pad_mode == "reflect") & (length > padding)
        distance_inside = np.where(reflects, distance_outside, 0)
        margin_rows = np.hstack([first_row - distance_outside, last_row + distance_outside])
        source_rows = np.hstack([first_row + distance_inside, last_row - distance_inside])
        return np.reshape([margin_rows, source_rows], (2, -1))

    def split(self, x: Tensor, stride: int = 1) -> list[Tensor]:
        """Return each chunk's rows of `x`, without the margins. `stride` is that of the layer that gave `x`."""
        return [
            x[start // stride : (start + length) // stride]
            for start, length in zip(self._starts, self._lengths, strict=True)
        ]


class NanoConv:
    """One of the encoder's convolutions. Its output has as many rows as its input, divided by the stride.

    `shape` is the weight's shape [out, in, taps] according to the model's config. For a single clip on a CPU, the layer
    uses oneDNN's convolution. In every other case it is computed as a matmul.
    """

    def __init__(
        self, weights: Weights, name: str, shape: tuple[int, int, int], stride: int = 1, dilation: int = 1
    ) -> None:
        """Read the convolution `name`, check its shape, and prepare its weight for a matmul or for oneDNN."""
        prefix = f"audio_encoder.{name}.conv"
        weight = weights.read_weight_norm(prefix)
        self._bias = weights[f"{prefix}.bias"]
        if weight.shape != shape:
            raise AudiotokError(f"{prefix} has the shape {list(weight.shape)}, where the config says {list(shape)}.")
        _, in_channels, taps = shape
        self.stride = stride
        self.padding = (stride + 1) // 2 if stride > 1 else taps // 2 * dilation  # rows on either side

        self._matmul_conv = None
        if weights.packed or not has_onednn(weight):
            self._matmul_conv = weights.conv(weight, self._bias, stride, dilation)
        else:
            # oneDNN treats the input as an image of height 1. These are its padding, stride, dilation and groups.
            self._onednn_options = [0, self.padding], [1, stride], [1, dilation], 1
            typical_input_shape = [1, in_channels, 1, _TYPICAL_INPUT_ROWS]
            self._onednn_weight = torch.ops.mkldnn._reorder_convolution_weight(
                weight[:, :, None], *self._onednn_options, typical_input_shape
            )

    def __call__(
        self,
        x: Tensor,
        joined: JoinedChunks,
        *,
        before: Activation | None = None,
        add: Sequence[Tensor] = (),
        divisor: int = 1,
        after: Activation | None = None,
    ) -> Tensor:
        """Return `after((conv(before(x)) + sum(add)) / divisor)`.

        `joined` says where the chunks lie in `x`. The margins of `x` are overwritten with this convolution's padding.
        """
        joined.fill_margins(x, self.padding)
        if self._matmul_conv:
            padding = (self.padding, self.padding)
            return self._matmul_conv(x, before=before, padding=padding, add=add, divisor=divisor, after=after)

        if before:
            x = before(x)
        # A post-op is an activation that oneDNN applies to its output. It is given as (name, arguments, algorithm).
        post_op: tuple[str, list[float], str] = ("none", [], "")
        if after is functional.leaky_relu and not add:
            post_op = ("leaky_relu", [_LEAKY_RELU_SLOPE], "")  # oneDNN applies it as part of the convolution.
            after = None
        image = x[None, None].permute(0, 3, 1, 2)  # [1, channels, 1, time], in channels-last layout with no copy
        y = torch.ops.mkldnn._convolution_pointwise.default(
            image, self._onednn_weight, self._bias, *self._onednn_options, *post_op
        )
        return apply_epilogue(y[0, :, 0].T, add, divisor, after)
