"""The base classes of every stage. A stage is a pure function from a clip's audio or captions to a result.

To add a stage with one function, use `audiotok.register_stage`. To add one that loads a model, takes whole batches, or
reads captions or another stage's results, write two classes:

- a subclass of `Stage`, `AudioStage` or `ClipStage`, which computes the results;
- a subclass of `StageSettings`, which declares the stage's keys in the recipe (the user's YAML file) and builds it.

    class Words(Stage):
        kind = "words"
        revision = 1
        reads = ("caption",)
        schema = pa.schema({"words": pa.int64()})

        def process(self, batch):
            for caption in batch:
                yield {"words": len(caption.split())}

    @audiotok.register_stage("words")
    class WordsSettings(StageSettings):
        def build(self, pins):
            return [Words()]

A *result* is a dict with one input's value for each column. A stage's *fingerprint* is a hash of all that defines its
results, and they are stored under it. A *worker* is a process that runs stages. The *decoded-audio cache* is a folder
in shared memory, where one worker leaves decoded samples for another.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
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
Result = dict[str, Any]  # a value for each field of the stage's schema
# The cut step or the speaker step supplies each of these, as an input column of that name.
_StepInputKind = Literal["heard_words", "cut_guides", "sidecar_name", "reference", "clip_embeddings", "found_speech"]
InputKind = Literal["audio", "caption", "captions", "row_language", _StepInputKind]

DECODE_THREADS_PER_GPU = 4


@dataclass(frozen=True)
class StageOutput:
    """One field of another stage's result. A stage lists this in `reads` to receive that field as its input."""

    stage: "Stage[Any]"
    field: str


def mark_hidden(field: pa.Field) -> pa.Field:
    """Return a copy of a schema field that is stored for the run's own use and is not a column of the dataset."""
    metadata = field.metadata or {}
    return field.with_metadata({**metadata, b"hidden": b""})


def hidden_field(name: str, type: pa.DataType) -> pa.Field:
    """Return a schema field that is stored for the run's own use and is not a column of the dataset."""
    return mark_hidden(pa.field(name, type))


def score_field(name: str, better: Literal["higher", "lower"], title: str, *, optional: bool = False) -> pa.Field:
    """Return a schema field for a float that ranks clips. `title` is its label in the report.

    If the score is `optional`, a `where` filter on it keeps the clips that have no score.
    """
    metadata = {"better": better, "title": title, "optional": "yes" if optional else ""}
    return pa.field(name, pa.float64(), metadata=metadata)


class Stage(ABC, Generic[Input]):
    """A pure function from one input, such as a clip's audio or a caption, to a dict of column values.

    A result is computed once and stored. It is found again by a hash of the input's content and by the stage's
    fingerprint, which is a hash of `kind`, `revision` and `identity()`. A result must therefore depend on nothing
    else: not on the file's path, the other inputs in the batch, or the device. The caller does all lookups and storing.

    A subclass must define:

    - `kind`, `revision` and `schema`;
    - `process`, which yields one result for each input of a batch;
    - `reads`, if its input is not audio. To receive decoded samples, subclass `ClipStage` or `AudioStage`;
    - `identity`, if a setting or a model file affects the results;
    - `load`, if it has a model or other slow setup.

    A stage is used in this order:

    1. The main process constructs it, even when there is nothing to compute. `__init__` must be cheap.
    2. It is pickled and sent to each worker process, so it must not yet hold a model, an open file or a lock.
    3. Each worker calls `load` once, and then `process` once for each batch.

    To reject an input, yield `audiotok.BadInput(reason, detail)` in place of its result. The rejection is stored and
    the run continues. A programming error in a plug-in, or a result that does not fit `schema`, fails the run at once
    and names the clip. Other exceptions, such as a lost connection or a GPU error, are retried.
    """

    # The name of this type of stage, such as "mel".
    kind: str

    # Change this whenever the code would give a different result for the same input. Results are then recomputed.
    revision: int | str

    # The Arrow schema of one result. Each field becomes a column of the dataset, unless it is a `hidden_field`.
    # Declare a NumPy array with `audiotok.io.array_cells.array_field(name, dtype, shape)`.
    schema: pa.Schema

    # What each input of `process` is. If several things are listed, each input is a tuple of them in this order.
    #   "audio"                    an `AudioRef`, which says where a clip's audio is
    #   "caption"                  one caption, so a clip with three captions gets three results
    #   "captions"                 the list of all of a clip's captions
    #   "row_language"             the value of the row's `language` column in lower case, or None if it has none
    #   StageOutput(stage, field)  that field of another stage's result
    # The kinds in `_StepInputKind` are for audiotok's own stages only.
    reads: tuple[InputKind | StageOutput, ...] = ("audio",)

    # The name of a field of the result that changes the clip for later stages, if there is one.
    #   "captions"  a string that becomes the caption of a clip that has none
    #   "gain_db"   a gain that is applied to the clip's audio
    amends: Literal["captions", "gain_db"] | None = None

    # True if `schema` has a hidden string field named `warning`. The run's summary counts the clips with each text.
    warns = False

    # True if the stage should run on a GPU when there is one.
    has_model = False

    # False keeps a stage that has a model on the CPU workers, as when its library was installed without CUDA.
    may_use_gpu = True

    # The memory that one worker needs for this stage. Set it if that may be several GB, so that fewer workers run it.
    memory_bytes = 0

    # True if this stage is the first to decode each clip, and decodes one clip at a time. A crash of the worker can
    # then be blamed on that clip.
    guards_decoder = False

    # The stage needs only this much of the start of each clip. None means the whole clip.
    max_seconds: float | None = None

    # A clip that is longer than this is rejected without being decoded.
    longest_seconds = math.inf

    # Messages for the run's summary. `load` may set them.
    warnings: Sequence[str] = ()

    # The total time that this stage has waited for audio to be decoded. `AudioStage.clips` adds to it.
    waited_seconds = 0.0

    @cached_property
    def name(self) -> str:
        """Return the stage's name. A recipe may set a different one, which does not change the fingerprint."""
        return self.kind

    def identity(self) -> dict[str, Any]:
        """Return every setting and model digest (file hash) that affects a result, as values that JSON can hold."""
        return {}

    def description(self) -> dict[str, Any]:
        """Return the facts about this stage that are saved with the published dataset, as values that JSON can hold."""
        return self.identity()

    @cached_property
    def fingerprint(self) -> str:
        """Return the hash under which this stage's results are stored."""
        return digest_of(self.kind, self.revision, self.identity())

    def depends_on(self, input: InputKind) -> bool:
        """Return True if this stage reads that kind of input, either directly or through another stage's result."""
        for dependency in self.reads:
            if isinstance(dependency, StageOutput):
                if dependency.stage.depends_on(input):
                    return True
            elif dependency == input:
                return True
        return False

    def shortcuts(self) -> Sequence["Stage[Any]"]:
        """Return cheaper stages that derive this stage's results from results that another stage has stored.

        Each must have this stage's fingerprint and read only `StageOutput`s. They are tried before this stage.
        """
        return ()

    def accepts(self, inputs: pa.Table) -> pa.ChunkedArray:
        """Return a mask of the inputs whose results this shortcut can derive. By default, that is all of them.

        This is called only on a stage that `shortcuts` returned. `inputs` has each clip's `seconds`, `rms`, `channels`,
        `channel` and `captions`. Its column `value_N` holds the stored value that item N of `reads` names.
        """
        return inputs["wanted"]

    @property
    def want(self) -> AudioSpec | None:
        """Return the sample rate and length at which another process may decode audio in advance for this stage.

        None means that the stage reads no audio, or must prepare the audio itself.
        """
        return None

    def load(self, device: str) -> None:
        """Prepare to run on `device`, such as "cpu" or "cuda:0". An override should call `super().load(device)`."""
        self.device = device

    @abstractmethod
    def process(self, batch: Sequence[Input]) -> Iterator[Result | BadInput]:
        """Yield exactly one result or `BadInput` for each input, in order.

        Raise an exception only for an error that is not caused by an input.
        """


class AudioStage(Stage[Any]):
    """A stage that reads the samples of a whole batch of clips.

    A subclass sets `rate_hz`, and its `process` calls `self.clips(batch)`. Each clip arrives as a stream of mono
    float32 blocks. Block sizes vary, so a result must not depend on where one block ends and the next begins.
    """

    rate_hz: int  # the sample rate at which the stage receives audio

    def resample(self, blocks: Iterator[AudioBlock]) -> Iterator[Samples]:
        """Convert one clip's decoded blocks to mono at `rate_hz`. Override this if a model needs its own resampler."""
        return resample_to_mono(blocks, self.rate_hz, self.max_seconds)

    @property
    def want(self) -> AudioSpec | None:
        """Return the sample rate and length at which another worker may decode audio in advance for this stage.

        This is None if a subclass overrides `resample`, because other workers use only the default resampler. It is
        also None while `rate_hz` is not set.
        """
        uses_default_resampler = type(self).resample is AudioStage.resample
        if uses_default_resampler and hasattr(self, "rate_hz"):
            return AudioSpec(self.name, self.rate_hz, self.max_seconds)
        return None

    def clips(self, batch: Sequence[AudioRef]) -> Iterator[Iterator[Samples]]:
        """Yield an iterator of sample blocks for each clip, in order, with the clip's gain applied.

        A clip that another worker has already decoded comes from the decoded-audio cache in shared memory. Background
        threads decode the other clips ahead of the caller. Reading a clip's blocks may raise `BadInput`.
        """
        cached_clip_hashes = self._cached_clip_hashes(batch)
        uncached = [reference for reference in batch if reference.content not in cached_clip_hashes]
        prefetched = read_ahead(self.sample_streams(uncached), self.decode_threads, self.add_waiting_time)
        for reference in batch:
            if reference.content in cached_clip_hashes:
                yield self._clip_samples(reference, opener=None)
            else:
                yield next(prefetched)

    def sample_streams(self, batch: Sequence[AudioRef]) -> Iterator[Iterator[Samples]]:
        """Yield the same streams as `clips`, without background threads. Any thread may read a stream."""
        cached_clip_hashes = self._cached_clip_hashes(batch)
        opener = AudioOpener([reference for reference in batch if reference.content not in cached_clip_hashes])
        for reference in batch:
            yield self._clip_samples(reference, None if reference.content in cached_clip_hashes else opener)

    @property
    def decode_threads(self) -> int:
        return 1 if self.device == "cpu" else DECODE_THREADS_PER_GPU

    def add_waiting_time(self, seconds: float) -> None:
        self.waited_seconds += seconds

    def _cached_clip_hashes(self, batch: Sequence[AudioRef]) -> set[str]:
        """Return the `content` of each clip whose samples are in the cache. All clips of a batch share one cache."""
        cache = batch[0].cache if batch else None
        return set(cache.list_entries(self.want.subfolder)) if cache and self.want else set()

    def _clip_samples(self, reference: AudioRef, opener: AudioOpener | None) -> Iterator[Samples]:
        """Yield a clip's blocks with its gain. With no `opener`, take them from the cache if they are still there."""
        blocks = None
        if opener is None and reference.cache and reference.content and self.want:
            blocks = reference.cache.take(self.want, reference.content)
        if blocks is None:
            blocks = _decode_clip(self, opener or AudioOpener([reference]), reference)
        for block in blocks:
            yield apply_gain(block, reference.gain_db)


def _decode_clip(stage: AudioStage, opener: AudioOpener, reference: AudioRef) -> Iterator[Samples]:
    """Decode one clip and yield its samples, resampled for the stage."""
    try:
        yield from stage.resample(opener.blocks(reference, stage.max_seconds))
    except BadInput as error:
        # An earlier step has already decoded these same bytes, so a decoder error now is a failed read and not a bad
        # clip. An OSError is retried, whereas a BadInput would be stored as a rejection.
        if error.reason in DECODER_REASONS:
            raise OSError(f"Reading {reference.uri} failed: {error.detail}") from error
        raise


class ClipStage(AudioStage):
    """An audio stage that handles one clip at a time. A subclass sets `rate_hz` and implements `process_clip`."""

    @abstractmethod
    def process_clip(self, blocks: Iterator[Samples]) -> Result | BadInput:
        """Return the result for one clip's mono float32 blocks. To reject the clip, return or raise `BadInput`."""

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        """Yield the result of `process_clip` for each clip, or the `BadInput` that decoding or processing it raised."""
        for blocks in self.clips(batch):
            try:
                yield self.process_clip(blocks)
            except BadInput as rejection:
                yield rejection


class StageSettings(Settings, ABC):
    """The keys that a user may write under one name in the `stages` section of a recipe.

    This is a frozen pydantic model that refuses unknown keys. A subclass declares a field for each key, implements
    `build`, and is registered with `@audiotok.register_stage(KIND)`:

        @audiotok.register_stage("pitch")
        class PitchSettings(StageSettings):
            floor_hz: float = 50

            def build(self, pins):
                return [PitchStage(self.floor_hz)]

    A recipe that lists the file under `plugins` can then say `stages: {pitch: {floor_hz: 60}}`.

    Settings are not part of the fingerprint by themselves. The stage must return each setting that affects its results
    from `Stage.identity`, or old results will be reused after that setting changes.
    """

    # The dataset's columns are sorted by this number of their stage, and then by the stage's name.
    order: ClassVar[int] = 100

    # Maps a column's name to the recipe text that would produce the column. It is shown in the error message when a
    # recipe uses the column without producing it.
    hints: ClassVar[dict[str, str]] = {}

    # The registered kind. A user sets it to list the stage under another name, as in `low: {kind: pitch}`.
    kind: str | None = None

    @abstractmethod
    def build(self, pins: ModelPins) -> list[Stage[Any]]:
        """Return the stage for these settings in a list, or several stages whose results are stored separately.

        Each stage's `kind` must start with the registered kind, as "clap" and "clap_audio" do. A stage must come after
        any stage whose results it reads.

        This is called in every run, so it should not load a model. `pins` remembers slow lookups between runs:
        `pins.find(kind, model, revision, audiotok.models.checkpoints.find_checkpoint)` returns a `Checkpoint`, whose
        `digest` belongs in `Stage.identity` and whose `folder()` holds the files for `Stage.load`.
        """
