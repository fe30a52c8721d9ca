"""From samples to codes. A *step* is a row of the latents, and a frame is the steps of one code of the first level.

It is not causal, and every layer pads a clip's two ends with zeros. So a pack lays its pieces end to end with gaps,
which every layer that looks sideways takes for zeros.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from audiotok.audio.chunking import Samples, context_windows
from audiotok.models.networks import packs
from audiotok.models.networks.conv import PlainConv
from audiotok.models.networks.packs import CausalState, PackChunk
from audiotok.models.networks.snac.layers import (
    CONV_CONTEXT_ROWS,
    UNITS_CONTEXT_ROWS,
    SnacBlock,
    WindowedAttention,
    build_depthwise,
)
from audiotok.models.networks.transfers import allocate_host_buffer, copy_to_device
from audiotok.models.networks.weights import Weights

CHUNK_FRAMES = 256


class _Level:
    """It is always in float32."""

    def __init__(self, weights: Weights, nth: int, stride: int) -> None:
        name, self._stride = f"quantizer.quantizers.{nth}", stride
        codes = weights[f"{name}.codebook.weight"]
        self._project = PlainConv(weights.normed(f"{name}.in_proj"), weights[f"{name}.in_proj.bias"], tiled=True)
        self._likeness = PlainConv(functional.normalize(codes), tiled=True)  # a step's own length changes no ranking
        self._back = PlainConv(weights.normed(f"{name}.out_proj"), weights[f"{name}.out_proj.bias"])(codes)

    def __call__(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Give the codes, and what they leave."""
        first, *others = steps.view(-1, self._stride, steps.shape[1]).unbind(1)
        codes = self._likeness(self._project(sum(others, first) / self._stride)).argmax(dim=1)
        return codes, steps - self._back[codes].repeat_interleave(self._stride, dim=0)


class SnacEncoder(packs.ChunkedEncoder):
    def __init__(self, weights: Weights, config: Any, slots: Sequence[tuple[int, int]]) -> None:
        """Each of a frame's `slots` is a level, and a place among that level's codes for the frame."""
        super().__init__(weights)
        self.pack_frames //= 2  # its first block is twice as wide as the other encoders'
        rates, window = config.encoder_rates, config.attn_window_size
        self._slots, self._frame_steps, self._step = slots, config.vq_strides[0], math.prod(rates)
        self.hop = self._frame_steps * self._step
        self._unit = math.lcm(self._frame_steps, window or 1)  # in steps. A clip is padded to a whole number of them.
        self._blocks = [SnacBlock(weights, nth, stride) for nth, stride in enumerate(rates)]
        self._attention = WindowedAttention(weights, f"encoder.block.{len(rates) + 1}", window) if window else None
        self._last = build_depthwise(weights, name=f"encoder.block.{len(rates) + 1 + bool(window)}")
        self._levels = [_Level(weights, nth, stride) for nth, stride in enumerate(config.vq_strides)]
        samples = CONV_CONTEXT_ROWS + sum(
            (UNITS_CONTEXT_ROWS + rate) * math.prod(rates[:nth]) for nth, rate in enumerate(rates)
        )
        self._reach = math.ceil(samples / self._step / self._unit) + math.ceil(
            CONV_CONTEXT_ROWS / self._unit
        )  # in units
        self._gap = (
            math.ceil(max(UNITS_CONTEXT_ROWS / rates[-1], CONV_CONTEXT_ROWS) / self._unit) * self._unit
        )  # in steps

    def cut(self, blocks: Iterable[Samples]) -> Iterator[PackChunk]:
        frames, samples = self._unit // self._frame_steps, self._unit * self._step  # of a unit
        for window, kept in context_windows(blocks, samples, CHUNK_FRAMES // frames, self._reach):
            own = slice(kept.start * frames, kept.stop and kept.stop * frames)
            yield PackChunk(window, math.ceil(len(window) / samples) * frames, own)

    def latents(self, pack: list[PackChunk], state: CausalState) -> Tensor:
        lengths = np.array([(piece.frames * self._frame_steps, self._gap * self.packed) for piece in pack])
        is_live = np.repeat(np.tile([True, False], len(pack)), lengths.ravel())  # of each step
        room = allocate_host_buffer(len(is_live) * self._step, self.device)
        for piece, audio in zip(pack, np.split(room.numpy(), lengths.sum(1).cumsum()[:-1] * self._step), strict=True):
            audio[: len(piece.samples)], audio[len(piece.samples) :] = piece.samples, 0
        x, live = copy_to_device(room, self.device)[:, None], copy_to_device(is_live, self.device)
        for block in self._blocks:
            x = block(x, live.repeat_interleave(len(x) // len(live))) if self.packed else block.in_tiles(x)
        x = self._last(self._attention(x) if self._attention else x, live)
        return x[copy_to_device(np.flatnonzero(is_live), self.device)].view(-1, self._frame_steps * x.shape[1])

    def quantize(self, latents: Tensor) -> Tensor:
        steps, levels = latents.view(len(latents) * self._frame_steps, -1), []
        for level in self._levels:
            codes, steps = level(steps)
            levels.append(codes.view(len(latents), -1))
        return torch.stack([levels[level][:, place] for level, place in self._slots], dim=1)
