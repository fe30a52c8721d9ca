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

from audiotok.audio.pieces import Samples, in_pieces
from audiotok.encoders import packs
from audiotok.encoders.layers import Conv, Weights, sent
from audiotok.encoders.mimi.seanet import Seanet
from audiotok.encoders.mimi.transformer import Transformer
from audiotok.encoders.packs import Piece, State

ALONE_PIECE_FRAMES = 126  # enough for the late layers, whose weights do not fit the cache, to read them seldom
PACKED_PIECE_FRAMES = 32


class _ResidualQuantizer:
    """Always in float32."""

    def __init__(self, weights: Weights, name: str, codebooks: int) -> None:
        prefix = f"quantizer.{name}_residual_vector_quantizer"
        self._project = Conv(weights[f"{prefix}.input_proj.weight"], tiled=weights.packed)
        self._codebooks = []
        for index in range(codebooks):
            codebook = f"{prefix}.layers.{index}.codebook"
            codes = weights[f"{codebook}.embed_sum"] / weights[f"{codebook}.cluster_usage"].clamp(min=1e-5)[:, None]
            norms = codes.square().sum(dim=1, keepdim=True)
            terms = torch.cat([-2 * codes, torch.ones_like(norms), norms], dim=1)
            self._codebooks.append((codes, Conv(terms, tiled=weights.packed)))
        self._sum = Conv(torch.ones_like(codes[:1]), tiled=True) if codebooks and weights.packed else None

    def __call__(self, latents: Tensor) -> list[Tensor]:
        residual = self._project(latents)
        tokens = []
        for codes, squared_distances in self._codebooks:
            # The |x|² and the root change no ranking in exact arithmetic. They are here because the reference has them,
            # and near ties must round as they do there. A GPU's own sum picks its order by the number of rows.
            norms = self._sum(residual.square()) if self._sum else residual.square().sum(dim=1, keepdim=True)
            terms = torch.cat([residual, norms, torch.ones_like(norms)], dim=1)
            tokens.append(squared_distances(terms).clamp_(min=0).sqrt_().argmin(dim=1))
            residual -= codes[tokens[-1]]
        return tokens


class Encoder(packs.Encoder):
    def __init__(self, weights: Weights, config: Any, codebooks: int) -> None:
        """`config` has the attributes of transformers' MimiConfig."""
        super().__init__(weights)
        strides = config.upsampling_ratios[::-1]
        self._hop = 2 * math.prod(strides)
        if self.packed:
            self._seanet: Any = Seanet(weights, strides)
        else:
            from audiotok.encoders.mimi import seanet_cpu  # a GPU needs no Numba

            self._seanet = seanet_cpu.CpuSeanet(weights, strides)
        self._transformer = Transformer(weights, config, 2 * PACKED_PIECE_FRAMES if self.packed else None)
        self._downsample = weights.conv(weights["downsample.conv.weight"].mT.flatten(1))
        semantic = min(config.num_semantic_quantizers, codebooks)
        self._semantic = _ResidualQuantizer(weights, "semantic", semantic)
        self._acoustic = _ResidualQuantizer(weights, "acoustic", codebooks - semantic)

    def cut(self, blocks: Iterable[Samples]) -> Iterator[Piece]:
        size = PACKED_PIECE_FRAMES if self.packed else ALONE_PIECE_FRAMES
        for nth, samples in enumerate(in_pieces(blocks, size * self._hop)):
            frames, gap = math.ceil(len(samples) / self._hop), int(self.packed and nth == 0)
            room = gap + frames + -frames % self._seanet.frames_together
            yield Piece(samples, room, slice(gap, gap + frames), nth * size - gap)

    def run(self, pack: list[Piece], state: State) -> Tensor:
        if pack[0].start <= 0:
            state.clear()
        places = np.concatenate([np.arange(piece.frames) + piece.start for piece in pack])  # each frame's, in its clip
        audio = np.zeros((len(places), self._hop), np.float32)
        real = np.zeros(len(places), np.int64)  # how many of each frame's samples are audio
        spans, at = [], 0
        for piece in pack:
            first, last = at + piece.kept.start, at + piece.kept.stop
            audio[first:last].reshape(-1)[: len(piece.samples)] = piece.samples
            real[first:last] = np.minimum(len(piece.samples) - self._hop * np.arange(last - first), self._hop)
            at += piece.frames
            spans.append((2 * first, 2 * (at - first), 2 * places[first]))

        steps = self._seanet(sent(audio, self.device), real, state)  # [2 * frames, width]
        steps = self._transformer(steps, np.array(spans), state)
        latents = self._halve(steps, places == 0, real <= self._hop // 2, state)
        return torch.stack(self._semantic(latents) + self._acoustic(latents), dim=1)

    def _halve(self, steps: Tensor, is_first: NDArray[np.bool_], is_half: NDArray[np.bool_], state: State) -> Tensor:
        """A frame sees its two steps and the two before. This layer alone pads by replication, at a clip's two ends."""
        seen = 2 * np.arange(len(is_first))[:, None] + np.arange(4)
        seen[is_first, :2] = seen[is_first, 2:3]
        seen[is_half, 3] = seen[is_half, 2]
        steps = torch.cat([state.get(self, steps[:2]), steps])
        state[self] = steps[-2:]
        return self._downsample(steps[sent(seen, self.device)].flatten(1))
