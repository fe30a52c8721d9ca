"""Feed an encoder. A clip is cut into pieces by its own length alone, and a pack is filled by frames, not by count."""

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
CausalState = dict[Any, Any]  # what causal layers carry from one pack to the next. Values are replaced, never changed.

CPU_PACK_FRAMES, GPU_PACK_FRAMES = 256, 4096
TRIAL_FRAMES = 2.5, 35.25  # of the two clips on which kernels are checked
MIN_TOKEN_AGREEMENT = 0.9  # on so few frames, one near tie in a first codebook turns a whole frame's tokens

log = logging.getLogger("audiotok")


@dataclass
class PackChunk:
    samples: Samples
    frames: int  # the room that it takes in a pack, padding included
    kept: slice  # which of those frames are the clip's tokens
    start: int = 0  # its first frame's place in the clip; negative if it leads with padding
    tokens: Tokens | None = None


@dataclass
class _Clip:
    pieces: list[PackChunk] = field(default_factory=list)
    fault: BadInput | None = None
    ended: bool = False

    def is_done(self) -> bool:
        return self.ended and (not self.pieces or self.pieces[-1].tokens is not None)


class ChunkedEncoder(ABC):
    """A subclass says how to cut a clip and how to run a pack. Which pieces share a pack must change no token."""

    hop: int  # samples in a frame

    def __init__(self, weights: Weights) -> None:
        self.device, self.packed = weights.device, weights.packed
        self.pack_frames = 0 if not self.packed else CPU_PACK_FRAMES if self.device.type == "cpu" else GPU_PACK_FRAMES

    @abstractmethod
    def cut(self, blocks: Iterable[Samples]) -> Iterator[PackChunk]: ...

    @abstractmethod
    def latents(self, pack: list[PackChunk], state: CausalState) -> Tensor:
        """Of all the pieces' frames, end to end."""

    @abstractmethod
    def quantize(self, latents: Tensor) -> Tensor: ...

    def run(self, pack: list[PackChunk], state: CausalState) -> Tensor:
        return self.quantize(self.latents(pack, state))

    def encode(self, clips: Iterable[Iterable[Samples]]) -> Iterator[Tokens | BadInput]:
        """Yield each clip's tokens, or the fault that its decoding raised. While one pack runs, the next is filled."""
        waiting: deque[_Clip] = deque()
        running: list[Callable[[], None]] = []
        state: CausalState = {}

        def finished() -> Iterator[Tokens | BadInput]:
            while waiting and waiting[0].is_done():
                clip = waiting.popleft()
                yield clip.fault or np.concatenate([it.tokens for it in clip.pieces if it.tokens is not None])

        for pack in self._packs(self._pieces(clips, waiting)):
            earlier, running = running, self._start(pack, state)
            for collect in earlier:
                collect()
            yield from finished()
        for collect in running:
            collect()
        yield from finished()

    def _pieces(self, clips: Iterable[Iterable[Samples]], waiting: deque[_Clip]) -> Iterator[PackChunk]:
        for blocks in clips:
            waiting.append(clip := _Clip())
            try:
                for piece in self.cut(blocks):
                    clip.pieces.append(piece)
                    yield piece
            except BadInput as fault:
                clip.fault = fault
            clip.ended = True

    def _packs(self, pieces: Iterator[PackChunk]) -> Iterator[list[PackChunk]]:
        pack: list[PackChunk] = []
        frames = 0
        for piece in pieces:
            if pack and frames + piece.frames > self.pack_frames:
                yield pack
                pack, frames = [], 0
            pack.append(piece)
            frames += piece.frames
        if pack:
            yield pack

    def _start(self, pack: list[PackChunk], state: CausalState) -> list[Callable[[], None]]:
        """Queue a pack, in halves if it does not fit. Gives functions that wait for its tokens and hand them out."""
        after = dict(state)
        try:
            with torch.inference_mode(), exact_float32():
                wait = start_copy_to_host(self.run(pack, after).int())
        except torch.OutOfMemoryError:
            if len(pack) == 1:
                raise
        else:
            state.clear()
            state.update(after)
            return [lambda: _hand_out(pack, wait())]
        del after  # and out here, the traceback no longer holds the failed attempt's tensors
        self.pack_frames = min(self.pack_frames, sum(piece.frames for piece in pack) // 2)
        log.warning("Out of memory: going on with packs of %d frames.", self.pack_frames)
        return [collect for half in self._packs(iter(pack)) for collect in self._start(half, state)]


def check_fused_encoder(fused: ChunkedEncoder, plain: ChunkedEncoder) -> None:
    """On noise that fades in, as one pack and piece by piece."""
    rng = np.random.default_rng(0)
    lengths = [int(frames * plain.hop) for frames in TRIAL_FRAMES]
    clips = [(rng.normal(size=it) * np.geomspace(1e-3, 0.3, it)).astype(np.float32) for it in lengths]

    def kept(encoder: ChunkedEncoder, together: bool) -> Tensor:
        pieces = [piece for clip in clips for piece in encoder.cut([clip])]
        state: CausalState = {}
        latents = torch.cat([encoder.latents(it, state) for it in ([pieces] if together else [[it] for it in pieces])])
        each = latents.split([piece.frames for piece in pieces])
        return torch.cat([own[piece.kept] for own, piece in zip(each, pieces, strict=True)])

    check_close(ours := kept(fused, together=True), kept(plain, together=False))
    if not torch.equal(ours, kept(fused, together=False)):
        raise KernelMismatchError("their result depends on the pack")
    if (equal := float((fused.quantize(ours) == plain.quantize(ours)).float().mean())) < MIN_TOKEN_AGREEMENT:
        raise KernelMismatchError(f"only {equal:.0%} of their tokens are equal")


def _hand_out(pack: list[PackChunk], tokens: Tokens) -> None:
    for piece in pack:
        piece.tokens, piece.samples = tokens[: piece.frames][piece.kept].copy(), np.zeros(0, np.float32)
        tokens = tokens[piece.frames :]
