"""The contract that every codec keeps."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from audiotok.audio.decode import Samples
from audiotok.checkpoints import Checkpoint
from audiotok.errors import AudiotokError

Tokens = NDArray[np.int32]  # [frames, codebooks]


@dataclass(frozen=True)
class Geometry:
    sample_rate_hz: int
    frame_samples: int
    codebook_sizes: tuple[int, ...]

    @property
    def codebooks(self) -> int:
        return len(self.codebook_sizes)

    @property
    def frame_rate_hz(self) -> float:
        return self.sample_rate_hz / self.frame_samples

    def first(self, codebooks: int | None) -> "Geometry":
        """Keep the first codebooks, or all of them for None."""
        if codebooks is not None and not 1 <= codebooks <= self.codebooks:
            raise AudiotokError(f"codebooks is {codebooks}, but this codec has 1 to {self.codebooks}.")
        return replace(self, codebook_sizes=self.codebook_sizes[:codebooks])


class Codec(ABC):
    """Turns mono audio at `geometry.sample_rate_hz` into tokens that depend on that audio alone.

    Making a codec is cheap and imports no torch, because planning needs its geometry. `load` reads the weights.
    """

    kind: ClassVar[str]
    revision: ClassVar[int]  # raise it when the same audio would give other tokens
    geometry: Geometry
    checkpoint: Checkpoint | None = None

    def load(self, device: str) -> None:  # noqa: B027
        """Make the weights resident, if there are any."""

    @abstractmethod
    def encode_stream(self, blocks: Iterable[Samples]) -> Tokens:
        """Encode one clip, in memory that is flat in its length. Where its blocks end makes no difference."""

    def encode(self, clips: Iterable[ArrayLike]) -> list[Tokens]:
        """Give one array [frames, codebooks] for each clip."""
        return [self.encode_stream([checked(clip)]) for clip in clips]


def checked(clip: ArrayLike) -> Samples:
    samples = np.asarray(clip, dtype=np.float32)
    if samples.ndim != 1 or not len(samples):
        raise AudiotokError(f"encode takes a list of mono clips, each of shape [samples]; one has {samples.shape}.")
    if not np.isfinite(samples).all():
        raise AudiotokError("A clip to encode holds NaN or infinity.")
    return samples
