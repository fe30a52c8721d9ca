"""The one central abstraction: a pure function from content to a result."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Generic, Literal, TypeVar

import pyarrow as pa

from audiotok.audio.blocks import AudioBlock, resample_to_mono
from audiotok.audio.chunking import Samples
from audiotok.audio.decode import DECODER_REASONS
from audiotok.audio.decoded_cache import AudioSpec
from audiotok.audio.lufs import apply_gain
from audiotok.audio.prefetch import read_ahead
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.errors import BadInput
from audiotok.io.digests import digest_of
from audiotok.models.checkpoints import ModelPins
from audiotok.recipe import Settings

Input = TypeVar("Input")
Result = dict[str, Any]
InputKind = Literal["audio", "caption", "captions"]

DECODE_THREADS_PER_GPU = 4


@dataclass(frozen=True)
class StageOutput:
    """A field of another stage's result, as an input."""

    stage: "Stage[Any]"
    field: str


def mark_hidden(field: pa.Field) -> pa.Field:
    """A part of a result that is for the run's own use, and is no column of the dataset."""
    return field.with_metadata({**(field.metadata or {}), b"hidden": b""})


def hidden_field(name: str, type: pa.DataType) -> pa.Field:
    return mark_hidden(pa.field(name, type))


def score_field(name: str, better: Literal["higher", "lower"], title: str, *, optional: bool = False) -> pa.Field:
    """A number that ranks clips. If it is `optional`, a `where` on it lets through the clips that have none."""
    return pa.field(name, pa.float64(), metadata={"better": better, "title": title, "optional": "yes" * optional})


class Stage(ABC, Generic[Input]):
    """A stage's result depends on one input's content and on the stage's fingerprint, and on nothing else.

    It knows nothing of Prefect or the store. Making one is cheap. It is pickled to each worker, which calls
    `load` once and then `process` for each batch.
    """

    kind: str
    revision: int | str  # change it when the same input would give another result
    # An input is an `AudioRef`, a caption, a list of captions or another stage's field; of several, a tuple.
    # With "caption", each gets its own result.
    reads: tuple[InputKind | StageOutput, ...] = ("audio",)
    # A field of its result that later stages go by: the caption of a clip that has none, or the gain that they hear.
    amends: Literal["captions", "gain_db"] | None = None
    warns = False  # it has a hidden field `warning`, whose texts the summary counts
    schema: pa.Schema  # of a result; each field is a column. Arrays are declared with `array_field`.
    has_model = False  # a stage with a model runs on a GPU where there is one
    memory_bytes = 0  # that a worker needs for it, where that may be several GB
    guards_decoder = False  # it is the first to decode a clip, one at a time, so a crash can be laid to that clip
    max_seconds: float | None = None  # how much of a clip it needs
    longest_seconds = math.inf  # a longer clip is rejected without being decoded
    warnings: Sequence[str] = ()  # for the run's summary, once it is loaded
    waited_seconds = 0.0  # so far, for audio to be decoded

    @cached_property
    def name(self) -> str:
        """A recipe may give it another, which is no part of its fingerprint."""
        return self.kind

    def identity(self) -> dict[str, Any]:
        """Every setting and model digest that bears on a result."""
        return {}

    def description(self) -> dict[str, Any]:
        """What a version records for its readers."""
        return self.identity()

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(self.kind, self.revision, self.identity())

    def depends_on(self, input: InputKind) -> bool:
        return any(it.stage.depends_on(input) if isinstance(it, StageOutput) else it == input for it in self.reads)

    def shortcuts(self) -> Sequence["Stage[Any]"]:
        """Stages of this same fingerprint that read only another's stored output. They are tried first."""
        return ()

    @property
    def want(self) -> AudioSpec | None:
        """The form of its audio, if another process can bring a clip to it."""
        return None

    def load(self, device: str) -> None:
        self.device = device

    @abstractmethod
    def process(self, batch: Sequence[Input]) -> Iterator[Result | BadInput]:
        """Yield each input's result, or its fault, in order. Raise only for a fault that is not the input's."""


class AudioStage(Stage[AudioRef]):
    """A stage that gets each clip as a stream of mono blocks, decoded ahead of it. Where they end must not matter."""

    rate_hz: int

    def resample(self, blocks: Iterator[AudioBlock]) -> Iterator[Samples]:
        return resample_to_mono(blocks, self.rate_hz, self.max_seconds)

    @property
    def want(self) -> AudioSpec | None:
        is_plain = type(self).resample is AudioStage.resample and hasattr(self, "rate_hz")
        return AudioSpec(self.name, self.rate_hz, self.max_seconds) if is_plain else None

    def clips(self, batch: Sequence[AudioRef]) -> Iterator[Iterator[Samples]]:
        def waited(seconds: float) -> None:
            self.waited_seconds += seconds

        def decoded(opener: AudioOpener, reference: AudioRef) -> Iterator[Samples]:
            try:
                yield from self.resample(opener.blocks(reference, self.max_seconds))
            except BadInput as fault:
                if fault.reason in DECODER_REASONS:  # the probe decoded these very bytes, so it is not the clip's fault
                    raise OSError(f"Reading {reference.uri} failed: {fault.detail}") from fault
                raise

        stash, want = batch[0].cache if batch else None, self.want
        left = set(stash.list_entries(want.subfolder) if stash and want else ())
        opener = AudioOpener(others := [reference for reference in batch if reference.content not in left])
        threads = 1 if self.device == "cpu" else DECODE_THREADS_PER_GPU
        ahead = read_ahead((decoded(opener, reference) for reference in others), threads, waited)
        for reference in batch:
            if stash and want and reference.content and reference.content in left:
                blocks = stash.take(want, reference.content) or decoded(AudioOpener([reference]), reference)
            else:
                blocks = next(ahead)
            yield map(partial(apply_gain, gain_db=reference.gain_db), blocks)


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


class StageSettings(Settings, ABC):
    """The keys of one kind of entry in a recipe's `stages`. Register a subclass with `register_stage`."""

    order: ClassVar[int] = 100  # of its columns among a dataset's; equals go by name
    hints: ClassVar[dict[str, str]] = {}  # for a column that it gives only when asked: what to write in the recipe

    kind: str | None = None  # where it is not the entry's own key

    @abstractmethod
    def build(self, pins: ModelPins) -> list[Stage[Any]]:
        """Its stage, or several that are keyed apart, each after those it reads. Their kinds start with its own."""
