"""Convolutions, transformer, a halving of the rate, then two residual quantizers.

A pack is one stretch of time, with clips end to end. Each layer is causal and carries its state from pack to pack, so
memory is flat in a clip's length. Between two clips lies a frame that every layer sees as its own zero padding.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from audiotok.audio.chunking import Samples, rechunk
from audiotok.models.networks import packs
from audiotok.models.networks.mimi.quantizer import ResidualQuantizer
from audiotok.models.networks.mimi.seanet import Seanet
from audiotok.models.networks.mimi.transformer import MimiTransformer
from audiotok.models.networks.packs import CausalState, PackChunk
from audiotok.models.networks.transfers import allocate_host_buffer, copy_to_device
from audiotok.models.networks.weights import Weights

UNPACKED_CHUNK_FRAMES = 126  # enough for the late layers, whose weights do not fit the cache, to read them seldom
PACKED_CHUNK_FRAMES = 32


class MimiEncoder(packs.ChunkedEncoder):
    def __init__(self, weights: Weights, config: Any, codebooks: int) -> None:
        """`config` has the attributes of transformers' MimiConfig."""
        super().__init__(weights)
        strides = config.upsampling_ratios[::-1]
        self.hop = 2 * math.prod(strides)
        if self.packed:
            self._seanet: Any = Seanet(weights, strides)
        else:
            from audiotok.models.networks.mimi import seanet_cpu  # a GPU needs no Numba

            self._seanet = seanet_cpu.CpuSeanet(weights, strides)
        self._transformer = MimiTransformer(weights, config, 2 * PACKED_CHUNK_FRAMES if self.packed else None)
        self._downsample = weights.conv(weights["downsample.conv.weight"].mT.flatten(1))
        semantic = min(config.num_semantic_quantizers, codebooks)
        counts = {"semantic": semantic, "acoustic": codebooks - semantic}
        self._quantizers = [ResidualQuantizer(weights, name, count) for name, count in counts.items() if count]

    def cut(self, blocks: Iterable[Samples]) -> Iterator[PackChunk]:
        size = PACKED_CHUNK_FRAMES if self.packed else UNPACKED_CHUNK_FRAMES
        for nth, samples in enumerate(rechunk(blocks, size * self.hop)):
            frames, gap = math.ceil(len(samples) / self.hop), int(self.packed and nth == 0)
            room = gap + frames + -frames % self._seanet.frames_together
            yield PackChunk(samples, room, slice(gap, gap + frames), nth * size - gap)

    def latents(self, pack: list[PackChunk], state: CausalState) -> Tensor:
        if pack[0].start <= 0:
            state.clear()
        places = np.concatenate([np.arange(piece.frames) + piece.start for piece in pack])  # each frame's, in its clip
        lead = self._seanet.lead_frames
        room = allocate_host_buffer((lead + len(places)) * self.hop, self.device)
        audio = room.numpy()
        real = np.zeros(lead + len(places), np.int64)  # how many of each frame's samples are audio
        audio[: lead * self.hop], real[:lead] = state.get("lead", (0, 0))
        spans, at, filled = [], 0, lead * self.hop
        for piece in pack:
            first, last = lead + at + piece.kept.start, lead + at + piece.kept.stop
            audio[filled : first * self.hop] = 0
            audio[first * self.hop : (filled := first * self.hop + len(piece.samples))] = piece.samples
            real[first:last] = np.minimum(len(piece.samples) - self.hop * np.arange(last - first), self.hop)
            spans.append((first - lead, piece.frames - piece.kept.start, piece.start + piece.kept.start))
            at += piece.frames
        audio[filled:] = 0
        state["lead"] = audio[len(places) * self.hop :].copy(), real[len(places) :]

        steps = self._seanet(copy_to_device(room, self.device).view(-1, self.hop), real, state)  # [2 * frames, width]
        steps = self._transformer(steps, 2 * np.array(spans), state)
        return self._halve(steps, places == 0, real[lead:] <= self.hop // 2, state)

    def quantize(self, latents: Tensor) -> Tensor:
        return torch.cat([quantizer(latents) for quantizer in self._quantizers], dim=1)

    def _halve(
        self, steps: Tensor, is_first: NDArray[np.bool_], is_half: NDArray[np.bool_], state: CausalState
    ) -> Tensor:
        """A frame sees its two steps and the two before. This layer alone pads by replication, at a clip's two ends."""
        seen = 2 * np.arange(len(is_first))[:, None] + np.arange(4)
        seen[is_first, :2] = seen[is_first, 2:3]
        seen[is_half, 3] = seen[is_half, 2]
        steps = torch.cat([state.get(self, steps[:2]), steps])
        state[self] = steps[-2:]
        return self._downsample(steps[copy_to_device(seen, self.device)].flatten(1))
