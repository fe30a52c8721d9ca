"""NanoCodec's encoder: a HiFi-GAN generator run backwards, then finite scalar quantization.

It is not causal, and every layer pads a clip's two ends. So each stage lays its pieces end to end with a margin around
each, and before every convolution those margins are filled with what the padding would be.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from audiotok.audio.chunking import Samples, context_windows
from audiotok.errors import AudiotokError
from audiotok.models.networks import packs
from audiotok.models.networks.conv import Activation, apply_epilogue, has_onednn
from audiotok.models.networks.depthwise import snake
from audiotok.models.networks.packs import CausalState, PackChunk
from audiotok.models.networks.transfers import allocate_host_buffer, copy_to_device
from audiotok.models.networks.weights import Weights

CHUNK_FRAMES = 256
TILE_CELLS = 1 << 17  # on CPU a stage runs on overlapping tiles of about this size, which stay in the cache


def stage_context_rows(config: Any) -> int:
    """How far a stage's widest branch sees, either way."""
    return int(max(config.resblock_kernel_sizes) // 2 * sum(it + 1 for it in config.resblock_dilation_sizes))


def encoder_context_frames(config: Any) -> int:
    samples, stride = config.in_kernel_size // 2, 1
    for rate in config.down_sample_rates:
        samples += (stage_context_rows(config) + rate) * stride
        stride *= rate
    return int(math.ceil(samples / stride) + config.out_kernel_size // 2)


def _snake(x: Tensor, alpha: Tensor) -> Tensor:
    """Snake on as many channels as `alpha` has, and leaky ReLU on any others."""
    return torch.cat([snake(x[:, : len(alpha)], alpha), functional.leaky_relu(x[:, len(alpha) :])], dim=1)


class _Line:
    """Pieces end to end, with margins."""

    def __init__(self, pieces: list[Tensor], margin: int, mode: str) -> None:
        self._mode = mode
        self._lengths = [len(piece) for piece in pieces]
        self._starts = list(accumulate((length + 2 * margin for length in self._lengths[:-1]), initial=margin))
        gap = pieces[0].new_zeros(margin, pieces[0].shape[1])
        self.x = torch.cat([part for piece in pieces for part in (gap, piece, gap)])
        self._mirrors: dict[int, Tensor] = {}

    def pad(self, x: Tensor, rows: int) -> Tensor:
        if rows not in self._mirrors:
            first, length, out = np.array(self._starts)[:, None], np.array(self._lengths)[:, None], np.arange(rows) + 1
            # NeMo raises on a clip of a few frames, which is too short to mirror. We repeat its edge.
            inside, last = np.where((self._mode == "reflect") & (length > rows), out, 0), first + length - 1
            places = [np.hstack([first - out, last + out]), np.hstack([first + inside, last - inside])]
            self._mirrors[rows] = copy_to_device(np.reshape(places, (2, -1)), x.device)
        margins, sources = self._mirrors[rows]
        return x.index_fill_(0, margins, 0) if self._mode == "zeros" else x.index_copy_(0, margins, x[sources])

    def pieces(self, x: Tensor, stride: int = 1) -> list[Tensor]:
        return [x[at // stride : (at + rows) // stride] for at, rows in zip(self._starts, self._lengths, strict=True)]


class _Conv:
    """Keeps a line's length, or divides it by the stride."""

    def __init__(
        self, weights: Weights, name: str, shape: tuple[int, int, int], stride: int = 1, dilation: int = 1
    ) -> None:
        prefix = f"audio_encoder.{name}.conv"
        weight, self._bias = weights.normed(prefix), weights[f"{prefix}.bias"]
        if weight.shape != shape:
            raise AudiotokError(f"{prefix} has the shape {list(weight.shape)}, where the config says {list(shape)}.")
        self.stride, self.padding = stride, (stride + 1) // 2 if stride > 1 else shape[2] // 2 * dilation
        self._geometry = [0, self.padding], [1, stride], [1, dilation], 1
        self._product = None
        if weights.packed or not has_onednn(weight):
            self._product = weights.conv(weight, self._bias, stride, dilation)
        else:
            usual = [1, shape[1], 1, 1024]
            self._weight = torch.ops.mkldnn._reorder_convolution_weight(weight[:, :, None], *self._geometry, usual)

    def __call__(
        self,
        x: Tensor,
        line: _Line,
        *,
        before: Activation | None = None,
        add: Sequence[Tensor] = (),
        divisor: int = 1,
        after: Activation | None = None,
    ) -> Tensor:
        """As `Conv`. It fills the margins of `x`."""
        line.pad(x, self.padding)
        if self._product:
            padding = self.padding, self.padding
            return self._product(x, before=before, padding=padding, add=add, divisor=divisor, after=after)
        is_fused = after is functional.leaky_relu and not add
        fused = ("leaky_relu", [0.01], "") if is_fused else ("none", [], "")
        image = (before(x) if before else x)[None, None].permute(0, 3, 1, 2)  # oneDNN's channels-last layout is ours
        y = torch.ops.mkldnn._convolution_pointwise.default(image, self._weight, self._bias, *self._geometry, *fused)
        return apply_epilogue(y[0, :, 0].T, add, divisor, None if is_fused else after)


def build_activation(weights: Weights, kind: str, name: str, part: str = "audio_encoder") -> Activation:
    if kind in ("lrelu", "elu"):
        return functional.leaky_relu if kind == "lrelu" else functional.elu
    alpha = "alpha" if kind == "snake" else "snake_act.alpha"
    return partial(_snake, alpha=weights[f"{part}.{name}.activation.{alpha}"].flatten())


class _Stage:
    """The mean of three branches of residual units, then a strided convolution that doubles the width."""

    def __init__(self, weights: Weights, config: Any, index: int) -> None:
        width, stride = config.base_channels << index, config.down_sample_rates[index]
        named = partial(build_activation, weights, config.activation)

        def unit(name: str, taps: int, dilation: int) -> tuple[Activation, _Conv, Activation, _Conv]:
            return (
                named(f"{name}.input_activation"),
                _Conv(weights, f"{name}.input_conv", (width, width, taps), dilation=dilation),
                named(f"{name}.skip_activation"),
                _Conv(weights, f"{name}.skip_conv", (width, width, taps)),
            )

        self._branches = [
            [
                unit(f"res_layers.{index}.res_blocks.{branch}.res_blocks.{at}", taps, dilation)
                for at, dilation in enumerate(config.resblock_dilation_sizes)
            ]
            for branch, taps in enumerate(config.resblock_kernel_sizes)
        ]
        self._activation = named(f"activations.{index}")
        self._down = _Conv(weights, f"down_sample_conv_layers.{index}", (2 * width, width, 2 * stride), stride)
        widest = max(self._down.padding, *(unit[1].padding for branch in self._branches for unit in branch))
        self._margin, self._mode = math.ceil(widest / stride) * stride, config.pad_mode
        self._halo = math.ceil(stage_context_rows(config) / stride + 1)  # in rows of the output, as is the tile
        self._tile = max(TILE_CELLS // width // stride, 32 * self._halo)

    def __call__(self, pieces: list[Tensor]) -> list[Tensor]:
        line = _Line(pieces, self._margin, self._mode)
        total: list[Tensor] = []  # of the branches so far
        for branch in self._branches:
            x = line.x
            for before, first, between, second in branch[:-1]:
                x = second(first(x, line, before=before, after=between), line, add=[x])
            before, first, between, second = branch[-1]
            divisor, after = (len(self._branches), self._activation) if branch is self._branches[-1] else (1, None)
            hidden = first(x, line, before=before, after=between)
            total = [second(hidden, line, add=[x, *total], divisor=divisor, after=after)]
        return line.pieces(self._down(total[0], line), self._down.stride)

    def in_tiles(self, x: Tensor) -> Tensor:
        stride, tiles = self._down.stride, []
        for start in range(0, len(x) // stride, self._tile):
            before = min(start, self._halo)
            [tile] = self([x[(start - before) * stride : (start + self._tile + self._halo) * stride]])
            tiles.append(tile[before : before + self._tile])
        return torch.cat(tiles)


class NanoEncoder(packs.ChunkedEncoder):
    def __init__(self, weights: Weights, config: Any, quantizer: Any, codebooks: int) -> None:
        """`config` has the arguments of NeMo's HiFiGANEncoder, and `quantizer` has `levels` and `eps`."""
        super().__init__(weights)
        self._config, self._eps, self._codebooks = config, quantizer.eps, codebooks
        self._levels = torch.tensor(quantizer.levels, device=self.device)
        self.hop = math.prod(config.down_sample_rates)
        self._first = _Conv(weights, "pre_conv", (config.base_channels, 1, config.in_kernel_size))
        self._stages = [_Stage(weights, config, index) for index in range(len(config.down_sample_rates))]
        self._activation = build_activation(weights, config.activation, "post_activation")
        width = config.base_channels << len(self._stages)
        self._last = _Conv(weights, "post_conv", (config.encoded_dim, width, config.out_kernel_size))

    def cut(self, blocks: Iterable[Samples]) -> Iterator[PackChunk]:
        for window, kept in context_windows(blocks, self.hop, CHUNK_FRAMES, encoder_context_frames(self._config)):
            yield PackChunk(window, math.ceil(len(window) / self.hop), kept)

    def latents(self, pack: list[PackChunk], state: CausalState) -> Tensor:
        sizes = [piece.frames * self.hop for piece in pack]
        room = allocate_host_buffer(sum(sizes), self.device)
        for piece, audio in zip(pack, np.split(room.numpy(), list(accumulate(sizes[:-1]))), strict=True):
            audio[: len(piece.samples)], audio[len(piece.samples) :] = piece.samples, 0
        pieces = self._alone(self._first, list(copy_to_device(room, self.device)[:, None].split(sizes)))
        for stage in self._stages:
            pieces = stage(pieces) if self.packed else list(map(stage.in_tiles, pieces))
        return torch.cat(self._alone(self._last, pieces, self._activation))

    def _alone(self, conv: _Conv, pieces: list[Tensor], before: Activation | None = None) -> list[Tensor]:
        line = _Line(pieces, conv.padding, self._config.pad_mode)
        return line.pieces(conv(line.x, line, before=before))

    def quantize(self, latents: Tensor) -> Tensor:
        latents = latents.view(len(latents), -1, len(self._levels))[:, : self._codebooks]  # [frames, codebooks, digits]
        levels = self._levels
        scale = (levels - 1) / 2 * (1 - self._eps)
        offset = torch.where(levels % 2 == 0, 0.5, 0)
        digits = (scale * (latents + (offset / scale).tan()).tanh() - offset).round().long() + levels // 2
        return torch.sum(digits * (levels.cumprod(0) // levels), dim=2)  # mixed radix, the first digit lowest
