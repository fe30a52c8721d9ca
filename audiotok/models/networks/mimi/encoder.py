"""Mimi's encoder: convolutions (SEANet), a transformer, downsampling by two, and two residual quantizers.

A *frame* is the stretch of audio that gives one token in each codebook. The transformer runs on *steps*, two per frame.

The encoder runs on a *pack*: chunks of one or more clips, laid end to end as a single sequence. Every layer is causal
and carries its state from one pack to the next, so memory does not grow with a clip's length. When clips share a pack,
each clip starts with a gap of one frame, which every layer treats as its own zero padding.

When `self.packed` is False, which is the fast path on a CPU, a pack is a single chunk and has no gap. `self.hop` is the
number of samples in a frame. A chunk (`PackChunk`) has its `samples`, the number of `frames` that it takes in a pack,
the slice `kept` of the frames that hold audio, and `start`, the position of its first frame in the clip. `state` is the
dict in which the layers save what the next pack needs.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from audiotok.audio.chunking import Samples, rechunk
from audiotok.models.networks.mimi.quantizer import ResidualQuantizer
from audiotok.models.networks.mimi.seanet import STEPS_PER_FRAME, Seanet
from audiotok.models.networks.mimi.transformer import MimiTransformer
from audiotok.models.networks.packs import CausalState, ChunkedEncoder, PackChunk
from audiotok.models.networks.transfers import allocate_host_buffer, copy_to_device
from audiotok.models.networks.weights import Weights

# On a CPU, the weights of the late layers do not fit in the cache. A long chunk means that they are read less often.
UNPACKED_CHUNK_FRAMES = 126
PACKED_CHUNK_FRAMES = 32


class MimiEncoder(ChunkedEncoder):
    """Mimi's encoder for the first `codebooks` codebooks. `config` has the attributes of transformers' MimiConfig."""

    def __init__(self, weights: Weights, config: Any, codebooks: int) -> None:
        """Build the convolutions (for packs, or for one clip on a CPU), the transformer and the quantizers."""
        super().__init__(weights)
        strides = config.upsampling_ratios[::-1]
        self.hop = STEPS_PER_FRAME * math.prod(strides)
        if self.packed:
            self._seanet: Any = Seanet(weights, strides)
            max_chunk_steps = STEPS_PER_FRAME * PACKED_CHUNK_FRAMES
        else:
            from audiotok.models.networks.mimi.seanet_cpu import CpuSeanet  # imported late, because it needs Numba

            self._seanet = CpuSeanet(weights, strides)
            max_chunk_steps = None
        self._transformer = MimiTransformer(weights, config, max_chunk_steps)
        # The downsampling convolution runs as a linear layer, on windows that `_downsample` gathers.
        self._downsample_linear = weights.conv(weights["downsample.conv.weight"].mT.flatten(1))

        semantic_codebooks = min(config.num_semantic_quantizers, codebooks)
        codebook_counts = {"semantic": semantic_codebooks, "acoustic": codebooks - semantic_codebooks}
        self._quantizers = [ResidualQuantizer(weights, name, count) for name, count in codebook_counts.items() if count]

    def cut(self, blocks: Iterable[Samples]) -> Iterator[PackChunk]:
        """Cut one clip into chunks that do not overlap. In a pack, the first chunk starts with the gap frame."""
        chunk_frames = PACKED_CHUNK_FRAMES if self.packed else UNPACKED_CHUNK_FRAMES
        for index, samples in enumerate(rechunk(blocks, chunk_frames * self.hop)):
            gap_frames = 1 if self.packed and index == 0 else 0
            audio_frames = math.ceil(len(samples) / self.hop)
            padding_frames = -audio_frames % self._seanet.frame_multiple  # up to the next multiple
            yield PackChunk(
                samples,
                frames=gap_frames + audio_frames + padding_frames,
                kept=slice(gap_frames, gap_frames + audio_frames),
                start=index * chunk_frames - gap_frames,
            )

    def latents(self, pack: list[PackChunk], state: CausalState) -> Tensor:
        """Return the latents [frames, width] of a pack, and update `state` for the next pack."""
        if pack[0].start <= 0:  # The pack starts with a new clip.
            state.clear()
        audio, valid_samples = self._assemble_audio(pack, state)
        x = self._seanet(copy_to_device(audio, self.device).view(-1, self.hop), valid_samples, state)  # [steps, width]
        x = self._transformer(x, _step_spans(pack), state)

        # Mark the frames that the downsampling must pad: a clip's first frame, and a frame with no audio in its second
        # step.
        clip_positions = np.concatenate([np.arange(chunk.frames) + chunk.start for chunk in pack])
        is_first_frame = clip_positions == 0
        has_one_step = valid_samples[self._seanet.context_frames :] <= self.hop // STEPS_PER_FRAME
        return self._downsample(x, is_first_frame, has_one_step, state)

    def quantize(self, latents: Tensor) -> Tensor:
        """Turn latents [frames, width] into tokens [frames, codebooks], with the semantic codebooks first."""
        return torch.cat([quantizer(latents) for quantizer in self._quantizers], dim=1)

    def _assemble_audio(self, pack: list[PackChunk], state: CausalState) -> tuple[Tensor, NDArray[np.int64]]:
        """Lay out the pack's audio in one host buffer, with zeros in the gaps and the padding.

        The buffer starts with the last frames of the previous pack, which the convolutions need as context. This pack's
        last frames are saved in `state` for the same purpose.

        Returns:
            The buffer [frames * hop], and for each of its frames, how many of the samples belong to a clip.
        """
        context_frames = self._seanet.context_frames
        pack_frames = sum(chunk.frames for chunk in pack)
        buffer = allocate_host_buffer((context_frames + pack_frames) * self.hop, self.device)
        audio = buffer.numpy()
        valid_samples = np.zeros(context_frames + pack_frames, np.int64)

        # A new clip has no saved context, so its context is filled with zeros.
        context_audio, context_valid_samples = state.get("context", (0, 0))
        samples_written = context_frames * self.hop
        audio[:samples_written] = context_audio
        valid_samples[:context_frames] = context_valid_samples

        # Copy each chunk's samples to its frames, and zero the space between it and the previous chunk's samples.
        chunk_start = context_frames
        for chunk in pack:
            first_frame = chunk_start + chunk.kept.start
            end_frame = chunk_start + chunk.kept.stop
            first_sample = first_frame * self.hop
            audio[samples_written:first_sample] = 0
            samples_written = first_sample + len(chunk.samples)
            audio[first_sample:samples_written] = chunk.samples
            samples_left = len(chunk.samples) - self.hop * np.arange(end_frame - first_frame)  # at each frame's start
            valid_samples[first_frame:end_frame] = np.minimum(samples_left, self.hop)
            chunk_start += chunk.frames
        audio[samples_written:] = 0

        state["context"] = audio[pack_frames * self.hop :].copy(), valid_samples[pack_frames:]
        return buffer, valid_samples

    def _downsample(
        self, steps: Tensor, is_first_frame: NDArray[np.bool_], has_one_step: NDArray[np.bool_], state: CausalState
    ) -> Tensor:
        """Turn steps [2 * frames, width] into latents [frames, width], by a convolution with 4 taps and a stride of 2.

        A frame's window holds the two steps before the frame, and then its own two. This is the only layer that pads by
        repeating a step instead of with zeros. The two masks [frames] say where: in the first frame of a clip, and in a
        last frame whose audio ends within its first step.
        """
        # Frame f reads the rows 2f to 2f + 3 of `steps`, once two earlier steps have been put in front of it below.
        window_rows = 2 * np.arange(len(is_first_frame))[:, None] + np.arange(4)  # [frames, 4]
        window_rows[is_first_frame, :2] = window_rows[is_first_frame, 2:3]
        window_rows[has_one_step, 3] = window_rows[has_one_step, 2]
        # Put the previous pack's last two steps in front. A new clip has none, so it gets two rows that are never read.
        steps = torch.cat([state.get(self, steps[:2]), steps])
        state[self] = steps[-2:]
        return self._downsample_linear(steps[copy_to_device(window_rows, self.device)].flatten(1))


def _step_spans(pack: list[PackChunk]) -> NDArray[np.int64]:
    """Return [chunks, 3]: each chunk's first row in the pack, its length, and its position in its clip.

    All three are counted in steps, and leave out the gap frame at the start of a clip.
    """
    frame_spans = []
    chunk_start = 0
    for chunk in pack:
        gap_frames = chunk.kept.start
        frame_spans.append((chunk_start + gap_frames, chunk.frames - gap_frames, chunk.start + gap_frames))
        chunk_start += chunk.frames
    return STEPS_PER_FRAME * np.array(frame_spans, np.int64)
