"""The one central abstraction: a pure function from content to a result."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, Generic, Literal, TypeVar

import pyarrow as pa

from audiotok.audio.ahead import read_ahead
from audiotok.audio.decode import Block, resampled
from audiotok.audio.pieces import Samples
from audiotok.audio.references import AudioRef, Opener
from audiotok.errors import BadInput
from audiotok.io.digests import digest_of

Input = TypeVar("Input")
Result = dict[str, Any]
# "new audio" has not met the filters yet. "audio" has passed them; of that, "training audio" leaves out what only a
# pair table names, and "audio to score" takes back in the takes that are ranked by `clap_score`.
Reads = Literal["file", "new audio", "token file", "audio", "training audio", "audio to score", "caption", "embeddings"]

DECODE_THREADS_A_GPU = 4


class Stage(ABC, Generic[Input]):
    """A stage's result depends on one input's content and on the stage's fingerprint, and on nothing else.

    It knows nothing of Prefect or the store. Making one is cheap. It is pickled to each worker, which calls
    `load` once and then `process` for each batch.
    """

    name: ClassVar[str]
    revision: ClassVar[int]  # raise it when the same input would give another result
    reads: ClassVar[Reads]
    has_model = False  # a stage with a model runs on a GPU where there is one
    waited_seconds = 0.0  # so far, for audio to be decoded
    schema: pa.Schema  # of a result. Arrays are declared with `array_field`.

    def identity(self) -> dict[str, Any]:
        """Every setting and model digest that bears on a result."""
        return {}

    def description(self) -> dict[str, Any]:
        """What a version records for its readers."""
        return self.identity()

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(self.name, self.revision, self.identity())

    def load(self, device: str) -> None:
        self.device = device

    @abstractmethod
    def process(self, batch: Sequence[Input]) -> Iterator[Result | BadInput]:
        """Yield each input's result, or its fault, in order. Raise only for a fault that is not the input's."""


class AudioStage(Stage[AudioRef]):
    """A stage that hears each clip as a stream of mono blocks, decoded ahead of it."""

    rate_hz: int
    max_seconds: float | None = None  # how much of a clip it needs

    def resample(self, blocks: Iterator[Block]) -> Iterator[Samples]:
        return resampled(blocks, self.rate_hz)

    def clips(self, batch: Sequence[AudioRef]) -> Iterator[Iterator[Samples]]:
        def waited(seconds: float) -> None:
            self.waited_seconds += seconds

        opener = Opener(batch)
        clips = (self.resample(opener.blocks(reference, self.max_seconds)) for reference in batch)
        return read_ahead(clips, 1 if self.device == "cpu" else DECODE_THREADS_A_GPU, waited)


class ClipStage(AudioStage):
    """One that takes a clip at a time."""

    @abstractmethod
    def process_clip(self, blocks: Iterator[Samples]) -> Result | BadInput: ...

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        for blocks in self.clips(batch):
            try:
                yield self.process_clip(blocks)
            except BadInput as fault:
                yield fault
