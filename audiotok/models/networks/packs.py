"""The base class of our codec encoders, which batches clips of any length.

Each clip is cut into *chunks*, at positions that depend only on the clip's own length. Chunks of many clips are then
laid end to end in a *pack*, which is the batch that the network runs on. A pack is filled up to a number of frames,
whatever number of chunks that takes. A *frame* is the stretch of audio that gives one token in each codebook.

A clip arrives as *blocks*, which are consecutive arrays of its samples. *Latents* are the network's output vectors,
before they are quantized to tokens. A chunk's *context* is the extra audio around it, whose tokens are discarded.
"""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from audiotok.audio.chunking import Samples
from audiotok.errors import BadInput
from audiotok.models.networks.kernel_selection import KernelMismatchError, check_close
from audiotok.models.networks.precision import exact_float32
from audiotok.models.networks.transfers import start_copy_to_host
from audiotok.models.networks.weights import Weights

Tokens = NDArray[np.int32]  # [frames, codebooks]
# What causal layers carry from one pack to the next, under keys of their choice. A layer may replace its value, but
# must never change the value in place: a pack that runs out of memory is retried from a shallow copy.
CausalState = dict[Any, Any]
# A function that waits for a running pack, and then stores the pack's tokens in its chunks.
_Collector = Callable[[], None]

CPU_PACK_FRAMES = 256
GPU_PACK_FRAMES = 4096
TRIAL_FRAMES = 2.5, 35.25  # the lengths of the two clips on which the Triton kernels are checked
# The trial clips are short, and one near tie in the first codebook changes all the tokens of its frame.
MIN_TOKEN_AGREEMENT = 0.9

log = logging.getLogger("audiotok")


@dataclass
class PackChunk:
    """A part of one clip, which goes into a pack as a whole."""

    samples: Samples
    frames: int  # how many frames the chunk takes in a pack, with its padding and context
    kept: slice  # which of those frames give the clip's tokens
    start: int = 0  # the position in the clip of the chunk's first frame; negative if the chunk starts with padding
    tokens: Tokens | None = None  # set once the chunk's pack has run


@dataclass
class _PendingClip:
    """A clip whose result has not been yielded yet."""

    chunks: list[PackChunk] = field(default_factory=list)
    error: BadInput | None = None  # raised while the clip's audio was decoded
    fully_read: bool = False

    def is_done(self) -> bool:
        """Return True if the clip has been read to its end and all its chunks have their tokens."""
        if not self.fully_read:
            return False
        # Chunks get their tokens in order, so it is enough to check the last chunk.
        return not self.chunks or self.chunks[-1].tokens is not None

    def result(self) -> Tokens | BadInput:
        """Return the error that reading the clip raised, or otherwise the tokens of all its chunks, end to end."""
        if self.error is not None:
            return self.error
        return np.concatenate([chunk.tokens for chunk in self.chunks if chunk.tokens is not None])


class ChunkedEncoder(ABC):
    """An encoder from audio to tokens that runs on packs of chunks.

    A subclass sets `hop`, and implements `cut`, `latents` and `quantize`. A chunk's tokens must be the same whichever
    other chunks share its pack.
    """

    hop: int  # samples per frame

    def __init__(self, weights: Weights) -> None:
        """Choose the size of a pack. `weights.packed` says whether several chunks may share a pack."""
        self.device = weights.device
        self.packed = weights.packed
        if not self.packed:
            self.pack_frames = 0  # so every chunk is a pack by itself
        elif self.device.type == "cpu":
            self.pack_frames = CPU_PACK_FRAMES
        else:
            self.pack_frames = GPU_PACK_FRAMES

    @abstractmethod
    def cut(self, blocks: Iterable[Samples]) -> Iterator[PackChunk]:
        """Cut one clip, given as consecutive blocks of samples, into chunks."""

    @abstractmethod
    def latents(self, pack: list[PackChunk], state: CausalState) -> Tensor:
        """Return the latents [frames, width] for all the frames of the pack's chunks, end to end."""

    @abstractmethod
    def quantize(self, latents: Tensor) -> Tensor:
        """Turn latents [frames, width] into tokens [frames, codebooks]."""

    def run(self, pack: list[PackChunk], state: CausalState) -> Tensor:
        """Return the tokens [frames, codebooks] for all the frames of the pack."""
        return self.quantize(self.latents(pack, state))

    def encode(self, clips: Iterable[Iterable[Samples]]) -> Iterator[Tokens | BadInput]:
        """Yield one result for each clip, in order: its tokens, or the error that decoding its audio raised.

        Each pack is started before the previous pack's tokens are collected, so that a GPU stays busy while the next
        pack is filled.
        """
        pending_clips: deque[_PendingClip] = deque()
        running_collectors: list[_Collector] = []
        state: CausalState = {}
        chunks = self._cut_clips(clips, pending_clips)  # a generator, which adds to `pending_clips` as it is read
        for pack in self._group_into_packs(chunks):
            previous_collectors = running_collectors
            running_collectors = self._start_pack(pack, state)
            for collect in previous_collectors:
                collect()
            yield from _pop_finished_clips(pending_clips)
        for collect in running_collectors:
            collect()
        yield from _pop_finished_clips(pending_clips)

    def _cut_clips(self, clips: Iterable[Iterable[Samples]], pending: deque[_PendingClip]) -> Iterator[PackChunk]:
        """Yield the chunks of all the clips, and record each clip with its chunks in `pending`."""
        for blocks in clips:
            clip = _PendingClip()
            pending.append(clip)
            try:
                for chunk in self.cut(blocks):
                    clip.chunks.append(chunk)
                    yield chunk
            except BadInput as error:
                clip.error = error
            clip.fully_read = True

    def _group_into_packs(self, chunks: Iterator[PackChunk]) -> Iterator[list[PackChunk]]:
        """Group consecutive chunks into packs of up to `pack_frames` frames. A longer chunk gets a pack to itself."""
        pack: list[PackChunk] = []
        frames = 0
        for chunk in chunks:
            if pack and frames + chunk.frames > self.pack_frames:
                yield pack
                pack = []
                frames = 0
            pack.append(chunk)
            frames += chunk.frames
        if pack:
            yield pack

    def _start_pack(self, pack: list[PackChunk], state: CausalState) -> list[_Collector]:
        """Queue a pack on the device, and return the functions that collect its tokens.

        If the device runs out of memory, this pack and all later ones are split to half the size. `state` is updated
        only by an attempt that succeeds.
        """
        new_state = dict(state)
        try:
            with torch.inference_mode(), exact_float32():
                wait_for_tokens = start_copy_to_host(self.run(pack, new_state).int())
        except torch.OutOfMemoryError:
            if len(pack) == 1:
                raise
        else:
            state.clear()
            state.update(new_state)
            return [lambda: _store_tokens_in_chunks(pack, wait_for_tokens())]

        # Retry outside the `except` block, where the traceback no longer holds the failed attempt's tensors.
        del new_state
        failed_frames = sum(chunk.frames for chunk in pack)
        self.pack_frames = min(self.pack_frames, failed_frames // 2)
        log.warning("Out of memory: going on with packs of %d frames.", self.pack_frames)
        collectors = []
        for smaller_pack in self._group_into_packs(iter(pack)):
            collectors += self._start_pack(smaller_pack, state)
        return collectors


def _pop_finished_clips(pending: deque[_PendingClip]) -> Iterator[Tokens | BadInput]:
    """Remove the finished clips from the front of the queue, and yield their results."""
    while pending and pending[0].is_done():
        yield pending.popleft().result()


def _store_tokens_in_chunks(pack: list[PackChunk], tokens: Tokens) -> None:
    """Give each chunk its own part of the pack's tokens, and free the chunk's samples."""
    first_frame = 0
    for chunk in pack:
        chunk_tokens = tokens[first_frame : first_frame + chunk.frames]
        chunk.tokens = chunk_tokens[chunk.kept].copy()
        chunk.samples = np.zeros(0, np.float32)
        first_frame += chunk.frames


def check_fused_encoder(fused: ChunkedEncoder, plain: ChunkedEncoder) -> None:
    """Raise KernelMismatchError unless the encoder on Triton kernels (`fused`) matches the one in plain torch.

    The latents must be close to the plain ones, and must be identical whether the chunks run in one pack or one by one.
    The two quantizers must also agree on nearly all tokens.
    """
    clips = _trial_clips(plain.hop)
    latents = _clip_latents(fused, clips, in_one_pack=True)
    check_close(latents, _clip_latents(plain, clips, in_one_pack=False))
    if not torch.equal(latents, _clip_latents(fused, clips, in_one_pack=False)):
        raise KernelMismatchError("their result depends on the pack")
    is_same_token = fused.quantize(latents) == plain.quantize(latents)
    agreement = float(is_same_token.float().mean())
    if agreement < MIN_TOKEN_AGREEMENT:
        raise KernelMismatchError(f"only {agreement:.0%} of their tokens are equal")


def _trial_clips(hop: int) -> list[Samples]:
    """Return fixed clips of noise that fades in, so that a check covers both quiet and loud audio."""
    rng = np.random.default_rng(0)
    clips = []
    for frames in TRIAL_FRAMES:
        length = int(frames * hop)
        fading_noise = rng.normal(size=length) * np.geomspace(1e-3, 0.3, length)
        clips.append(fading_noise.astype(np.float32))
    return clips


def _clip_latents(encoder: ChunkedEncoder, clips: list[Samples], in_one_pack: bool) -> Tensor:
    """Return the latents of the clips' own frames, end to end, without any frames of padding or context.

    With `in_one_pack`, all the chunks run together. Otherwise each chunk runs as a pack by itself.
    """
    chunks = [chunk for clip in clips for chunk in encoder.cut([clip])]
    packs = [chunks] if in_one_pack else [[chunk] for chunk in chunks]
    state: CausalState = {}
    all_latents = torch.cat([encoder.latents(pack, state) for pack in packs])
    chunk_latents = all_latents.split([chunk.frames for chunk in chunks])
    return torch.cat([latents[chunk.kept] for latents, chunk in zip(chunk_latents, chunks, strict=True)])
