"""SNAC's encoder, from audio to the codes of each quantizer level.

A *step* is one row of the network's output. Each *level* of the quantizer gives one code for every few steps, and the
first level is the coarsest. A *frame* is the steps that one code of the first level covers.

The encoder runs on a *pack*: chunks of one or more clips, laid end to end. The network is not causal, so the chunks of
a long clip overlap. Every layer pads both ends of a clip with zeros. So a pack has a gap after each chunk, and every
layer that reads neighbouring rows treats the gaps as zeros.

A *group* is the smallest number of steps that makes whole frames and whole attention windows. A *slot* is one column of
the tokens. *Context* is the extra audio on either side of a chunk, whose tokens are discarded. When `self.packed` is
False, which is the fast path on a CPU, a pack is a single chunk and has no gap.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from audiotok.audio.chunking import Samples, context_windows
from audiotok.models.networks.conv import PlainConv
from audiotok.models.networks.packs import CausalState, ChunkedEncoder, PackChunk
from audiotok.models.networks.snac.layers import (
    CONV_CONTEXT_ROWS,
    UNITS_CONTEXT_ROWS,
    SnacBlock,
    WindowedAttention,
    build_depthwise,
)
from audiotok.models.networks.transfers import allocate_host_buffer, copy_to_device
from audiotok.models.networks.weights import Weights

CHUNK_FRAMES = 256  # not counting the context on either side


class _QuantizerLevel:
    """One level of the residual quantizer, which gives a code for every `stride` steps. It always runs in float32."""

    def __init__(self, weights: Weights, index: int, stride: int) -> None:
        """Read the codebook and the two projections of level number `index`."""
        name = f"quantizer.quantizers.{index}"
        self._stride = stride
        codebook = weights[f"{name}.codebook.weight"]
        self._input_projection = PlainConv(
            weights.read_weight_norm(f"{name}.in_proj"), weights[f"{name}.in_proj.bias"], tiled=True
        )
        # The nearest code is chosen by cosine similarity. Normalizing the input too would not change the ranking.
        self._similarity = PlainConv(functional.normalize(codebook), tiled=True)
        output_projection = PlainConv(weights.read_weight_norm(f"{name}.out_proj"), weights[f"{name}.out_proj.bias"])
        self._projected_codebook = output_projection(codebook)  # [codebook size, width]

    def __call__(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Quantize `steps` [steps, width]. Return the codes [steps / stride] and the residual [steps, width]."""
        codes = self._similarity(self._input_projection(self._average_pool(steps))).argmax(dim=1)
        residual = steps - self._projected_codebook[codes].repeat_interleave(self._stride, dim=0)
        return codes, residual

    def _average_pool(self, steps: Tensor) -> Tensor:
        """Return the mean of every `stride` steps. They are added one by one, so the order of summation is fixed."""
        first_steps, *later_steps = steps.view(-1, self._stride, steps.shape[1]).unbind(1)
        return sum(later_steps, first_steps) / self._stride


class SnacEncoder(ChunkedEncoder):
    """SNAC's encoder, which lays out all the codes of a frame as one row of tokens.

    `config` has the keys of SNAC's config.json as attributes. `slots` has one pair for each column of the tokens: a
    level, and the index of a code among that level's codes for the frame.
    """

    def __init__(self, weights: Weights, config: Any, slots: Sequence[tuple[int, int]]) -> None:
        """Build the layers and the quantizer levels, and work out the sizes of the context and the gaps."""
        super().__init__(weights)
        self.pack_frames //= 2  # The first block is twice as wide as that of the other encoders.
        strides = config.encoder_rates
        attention_window = config.attn_window_size
        self._slots = slots
        self._steps_per_frame = config.vq_strides[0]
        self._samples_per_step = math.prod(strides)
        self.hop = self._steps_per_frame * self._samples_per_step
        # Clips are padded to a whole number of groups.
        self._steps_per_group = math.lcm(self._steps_per_frame, attention_window or 1)

        self._blocks = [SnacBlock(weights, index, stride) for index, stride in enumerate(strides)]
        next_layer = len(strides) + 1  # the checkpoint's number for the layer after the blocks
        self._attention = None
        if attention_window:
            self._attention = WindowedAttention(weights, f"encoder.block.{next_layer}", attention_window)
            next_layer += 1
        self._last = build_depthwise(weights, conv=f"encoder.block.{next_layer}")  # the last convolution
        self._levels = [_QuantizerLevel(weights, index, stride) for index, stride in enumerate(config.vq_strides)]

        self._context_groups = self._count_context_groups(strides)
        # A gap must be so wide that neither the last block nor the last convolution can see across it.
        min_gap_steps = max(UNITS_CONTEXT_ROWS / strides[-1], CONV_CONTEXT_ROWS)
        self._gap_steps = math.ceil(min_gap_steps / self._steps_per_group) * self._steps_per_group

    def _count_context_groups(self, strides: Sequence[int]) -> int:
        """Return how many groups of steps on either side can affect a step's output."""
        context_samples = CONV_CONTEXT_ROWS  # of the first convolution
        samples_per_row = 1
        for stride in strides:
            # Each block adds the rows that its residual units and its strided convolution see, converted to samples.
            context_samples += (UNITS_CONTEXT_ROWS + stride) * samples_per_row
            samples_per_row *= stride
        groups_for_blocks = math.ceil(context_samples / self._samples_per_step / self._steps_per_group)
        groups_for_last_conv = math.ceil(CONV_CONTEXT_ROWS / self._steps_per_group)
        return groups_for_blocks + groups_for_last_conv

    def cut(self, blocks: Iterable[Samples]) -> Iterator[PackChunk]:
        """Cut one clip into overlapping chunks, each of a whole number of groups.

        Each chunk has its samples, its length in frames, and the slice of those frames that is not context.
        """
        frames_per_group = self._steps_per_group // self._steps_per_frame
        samples_per_group = self._steps_per_group * self._samples_per_step
        groups_per_chunk = CHUNK_FRAMES // frames_per_group
        for window, kept_groups in context_windows(blocks, samples_per_group, groups_per_chunk, self._context_groups):
            frames = math.ceil(len(window) / samples_per_group) * frames_per_group
            kept_start = kept_groups.start * frames_per_group
            kept_stop = None if kept_groups.stop is None else kept_groups.stop * frames_per_group
            yield PackChunk(window, frames, slice(kept_start, kept_stop))

    def latents(self, pack: list[PackChunk], state: CausalState) -> Tensor:
        """Return the latents [frames, steps per frame * width] of a pack. `state` is not used."""
        audio, host_in_clip = self._assemble_audio(pack)
        x = copy_to_device(audio, self.device)[:, None]  # [samples, 1]
        in_clip = copy_to_device(host_in_clip, self.device)
        for block in self._blocks:
            if self.packed:
                rows_per_step = len(x) // len(in_clip)
                x = block(x, in_clip.repeat_interleave(rows_per_step))
            else:
                x = block.run_in_tiles(x)
        if self._attention:
            x = self._attention(x)
        x = self._last(x, in_clip)
        # Drop the gaps, and join the steps of each frame into one row.
        clip_rows = copy_to_device(np.flatnonzero(host_in_clip), self.device)
        return x[clip_rows].view(-1, self._steps_per_frame * x.shape[1])

    def _assemble_audio(self, pack: list[PackChunk]) -> tuple[Tensor, NDArray[np.bool_]]:
        """Lay out the pack's audio in one host buffer, with zeros in the padding and the gaps.

        Return the buffer [samples], and a mask [steps] that is False in the gaps.
        """
        gap_steps = self._gap_steps if self.packed else 0
        total_steps = sum(chunk.frames * self._steps_per_frame + gap_steps for chunk in pack)
        buffer = allocate_host_buffer(total_steps * self._samples_per_step, self.device)
        audio = buffer.numpy()
        in_clip = np.zeros(total_steps, np.bool_)
        first_step = 0
        for chunk in pack:
            gap_start = first_step + chunk.frames * self._steps_per_frame
            gap_end = gap_start + gap_steps
            in_clip[first_step:gap_start] = True
            chunk_audio = audio[first_step * self._samples_per_step : gap_end * self._samples_per_step]
            chunk_audio[: len(chunk.samples)] = chunk.samples
            chunk_audio[len(chunk.samples) :] = 0
            first_step = gap_end
        return buffer, in_clip

    def quantize(self, latents: Tensor) -> Tensor:
        """Turn latents [frames, steps per frame * width] into tokens [frames, slots]."""
        num_frames = len(latents)
        residual = latents.view(num_frames * self._steps_per_frame, -1)
        codes_by_level = []
        for level in self._levels:
            codes, residual = level(residual)
            codes_by_level.append(codes.view(num_frames, -1))
        return torch.stack([codes_by_level[level][:, index] for level, index in self._slots], dim=1)
