"""Mimi's encoder: convolutions, transformer, a halving of the rate, then two residual quantizers.

A clip goes through alone, in pieces, each layer carrying its causal state from one to the next. Every shape
follows from the clip's length, so no token depends on another clip and memory is flat in the length.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from audiotok.audio.decode import Samples, in_pieces
from audiotok.codecs.base import Geometry, Tokens
from audiotok.codecs.layers import Conv, Weights
from audiotok.codecs.mimi.config import MimiConfig
from audiotok.codecs.mimi.seanet import Seanet, Tails
from audiotok.codecs.mimi.transformer import Past, Transformer

CPU_PIECE_FRAMES = 64
GPU_PIECE_FRAMES = 512
# A last piece is padded to a multiple of this, because oneDNN builds a kernel for each new shape.
SHAPE_FRAMES = 4


class _ResidualQuantizer:
    def __init__(self, weights: Weights, name: str, codebooks: int) -> None:
        prefix = f"quantizer.{name}_residual_vector_quantizer"
        self._project = Conv(weights[f"{prefix}.input_proj.weight"])
        self._codebooks = []
        for index in range(codebooks):
            codebook = f"{prefix}.layers.{index}.codebook"
            codes = weights[f"{codebook}.embed_sum"] / weights[f"{codebook}.cluster_usage"].clamp(min=1e-5)[:, None]
            norms = codes.square().sum(dim=1, keepdim=True)
            self._codebooks.append((codes, Conv(torch.cat([-2 * codes, torch.ones_like(norms), norms], dim=1))))

    def __call__(self, latents: Tensor) -> list[Tensor]:
        residual = self._project(latents)
        tokens = []
        for codes, squared_distances in self._codebooks:
            # The |x|² and the root change no ranking in exact arithmetic. They are here because the reference has them,
            # and near ties must round as they do there.
            norms = residual.square().sum(dim=1, keepdim=True)
            terms = torch.cat([residual, norms, torch.ones_like(norms)], dim=1)
            tokens.append(squared_distances(terms).clamp_(min=0).sqrt_().argmin(dim=1))
            residual -= codes[tokens[-1]]
        return tokens


class Encoder:
    def __init__(self, weights: Weights, config: MimiConfig, geometry: Geometry) -> None:
        self._device = weights.device
        frames = CPU_PIECE_FRAMES if self._device.type == "cpu" else GPU_PIECE_FRAMES
        self._frame_samples = geometry.frame_samples
        self._piece_samples = frames * geometry.frame_samples
        self._seanet = Seanet(weights, config.upsampling_ratios[::-1], self._piece_samples)
        self._transformer = Transformer(weights, config)
        self._downsample = Conv(weights["downsample.conv.weight"], stride=2)
        semantic = min(config.num_semantic_quantizers, geometry.codebooks)
        self._semantic = _ResidualQuantizer(weights, "semantic", semantic)
        self._acoustic = _ResidualQuantizer(weights, "acoustic", geometry.codebooks - semantic)

    def __call__(self, blocks: Iterable[Samples]) -> Tokens:
        tails: Tails = {}
        past = Past()
        before = None  # the two steps that precede this piece
        tokens = []
        for piece in in_pieces(blocks, self._piece_samples):
            padded = np.pad(piece, (0, -len(piece) % (SHAPE_FRAMES * self._frame_samples)))
            steps = self._seanet(torch.from_numpy(padded).to(self._device), len(piece), tails)
            steps = self._transformer(steps, past)  # [2 * frames, width]

            # This layer alone pads by replication, at both ends of the clip.
            real_steps = math.ceil(2 * len(piece) / self._frame_samples)
            steps[real_steps:] = steps[real_steps - 1]
            latents = self._downsample(torch.cat([steps[:1].expand(2, -1) if before is None else before, steps]))
            before = steps[-2:]

            frames = torch.stack(self._semantic(latents) + self._acoustic(latents), dim=1)
            tokens.append(frames[: math.ceil(real_steps / 2)].to("cpu", torch.int32).numpy().copy())
        return np.concatenate(tokens)
