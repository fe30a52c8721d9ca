"""The units of work that are sent to worker processes.

A job runs one stage on one batch of inputs, and writes the results to shards, which are Parquet files in the store. A
job needs nothing but its own fields, so it can run in any process on any machine.

Terms:

- A stage computes one result for each clip or caption, such as a clip's tokens.
- A stage's fingerprint is a hash of everything that defines its results, such as its settings and model.
- A plug-in is a user's Python file that the recipe lists.
- A result's key is the hash of its input, under which it is stored.
- A shard's index is a table of its keys, scalar values and row numbers, without its arrays.
- A rejection (`BadInput`) is stored in place of a result when the stage cannot use an input.
"""

import pickle
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import cloudpickle
import pyarrow as pa

from audiotok.audio.decoded_cache import DecodedAudioCache
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.errors import BadInput, wrap_plugin_errors
from audiotok.io import files
from audiotok.recipe.plugins import LOADED_PLUGINS, Plugin, catching_plugin_errors, is_audiotok_code
from audiotok.runtime.workers.process import ReportProgress
from audiotok.runtime.workers.user_stages import process_with_checks
from audiotok.stages.base import AudioStage, InputKind, Result, Stage, StageOutput
from audiotok.stages.preprocessing import PreprocessingStage
from audiotok.store.shards import RowReader, read_shard_index, write_shard

# The input columns that say where a clip's audio is, in the order of the fields of `AudioRef`. "mark" is the file's
# etag, which changes when the file is rewritten.
AUDIO_COLUMNS = ("path", "size", "mark", "cell", "start_s", "end_s", "archive_key", "channel")
# The input columns that hold the keys of a file's bytes and of a clip's samples in the decoded-audio cache.
AUDIO_CACHE_COLUMNS = ("digest", "content")


class _LoadedStage(NamedTuple):
    """A stage that this process has loaded, and the values that show whether it is out of date."""

    stage: Stage[Any]
    fingerprint: str
    plugins: tuple[Plugin, ...]


# The key is the stage's name and the name of its class. A cluster's worker outlives a run, so a newer stage replaces
# the one with the same key, and memory does not grow.
_loaded_stages: dict[tuple[str, str], _LoadedStage] = {}


@dataclass(frozen=True)
class PickledStage:
    """A stage in the form in which it is sent to workers. A worker unpickles it only if it has not already loaded it.

    Most fields are copies of the stage's attributes, so that a job can be scheduled without unpickling the stage.
    """

    name: str
    class_name: str
    fingerprint: str
    has_model: bool  # True only if the model may also use a GPU
    guards_decoder: bool
    memory_bytes: int
    is_probing: bool  # True for an internal stage that reads the audio files before any of the recipe's stages do
    pickled: bytes
    plugins: tuple[Plugin, ...]  # the users' files that must be run before the stage can be unpickled

    @classmethod
    def from_stage(cls, stage: Stage[Any]) -> Self:
        """Pickle a stage that is not loaded, and find the plug-ins that it needs."""
        fingerprint = stage.fingerprint  # this is cached on the stage, so it is pickled with it
        with wrap_plugin_errors(f"The stage {stage.name} cannot be sent to a worker"):
            pickled = cloudpickle.dumps(stage)
        # A pickle holds the name of each module that it refers to.
        plugins = tuple(plugin for module_name, plugin in LOADED_PLUGINS.items() if module_name.encode() in pickled)
        return cls(
            name=stage.name,
            class_name=type(stage).__name__,
            fingerprint=fingerprint,
            has_model=stage.has_model and stage.may_use_gpu,
            guards_decoder=stage.guards_decoder,
            memory_bytes=stage.memory_bytes,
            is_probing="audio" in stage.reads and not isinstance(stage, AudioStage),
            pickled=pickled,
            plugins=plugins,
        )

    def get_loaded(self, device: str) -> Stage[Any]:
        """Return this process's loaded copy of the stage. Load it on `device` if it is missing or out of date."""
        name_and_class = (self.name, self.class_name)
        if not self._is_loaded(name_and_class):
            _loaded_stages.pop(name_and_class, None)  # free the old model before the new one is loaded
            _loaded_stages[name_and_class] = _LoadedStage(
                self._unpickle_and_load(device), self.fingerprint, self.plugins
            )
        return _loaded_stages[name_and_class].stage

    def _is_loaded(self, name_and_class: tuple[str, str]) -> bool:
        """Return True if this process has already loaded the stage, with the same fingerprint and plug-ins."""
        loaded = _loaded_stages.get(name_and_class)
        # The plug-ins are compared too, because an edit to a plug-in may leave the fingerprint unchanged.
        return loaded is not None and loaded.fingerprint == self.fingerprint and loaded.plugins == self.plugins

    def unpickle(self) -> Stage[Any]:
        """Run the plug-in files that this process has not yet run, and return the stage without loading it."""
        for plugin in self.plugins:
            if plugin.module_name not in LOADED_PLUGINS:
                plugin.run()
        stage: Stage[Any] = pickle.loads(self.pickled)
        return stage

    def _unpickle_and_load(self, device: str) -> Stage[Any]:
        stage = self.unpickle()
        with catching_plugin_errors(type(stage), f"The stage {self.name} failed to load"):
            stage.load(device)
        return stage


@dataclass(frozen=True)
class JobResult:
    """The small summary that a finished job sends back. The full results are in the shards that it wrote."""

    index: pa.Table  # each result's key, its scalar values and its place in a shard, but none of its arrays
    device: str
    seconds: float  # how long the job ran, not counting the time to load the model
    waited_seconds: float  # the part of `seconds` that was spent waiting for audio to be fetched and decoded
    warnings: Sequence[str]
    idle_seconds: float = 0  # how long the GPU stood idle before this job, while CPU workers were decoding


@dataclass
class Job:
    """One stage to run on one batch of inputs.

    `inputs` has a row for each input. Its column "key" identifies the result. The other columns depend on what the
    stage reads:

    - audio: `AUDIO_COLUMNS`, and optionally `AUDIO_CACHE_COLUMNS` and "gain_db";
    - any other kind of input, such as "caption": the column of that name;
    - another stage's result, as item N of `stage.reads`: "value_N" for a scalar, or "shard_N" and "row_N" for an array.
    """

    stage: PickledStage
    prefix: str  # the start of the URI of each shard that the job writes
    inputs: pa.Table
    audio_cache: DecodedAudioCache | None = None
    decode_jobs: Sequence["DecodeJob"] = ()  # for a job on a GPU: the decoding that CPU workers should do first
    resume: bool = False  # True if an earlier attempt may already have written some shards
    # The inputs that are known to crash a worker, by row. The stage skips them, and these rejections are stored.
    crashing_inputs: dict[int, BadInput] = field(default_factory=dict)

    def run(self, device: str, report: ReportProgress) -> JobResult:
        """Compute the results and write them to shards. `report` receives the number of inputs that are finished.

        With `resume`, the inputs whose results an earlier attempt wrote are skipped. The return value has the index of
        all the job's shards, and its timings.
        """
        stage = self.stage.get_loaded(device)
        pa.array([0])  # Arrow imports pandas when it builds its first array, so do that before the timer starts
        start_time = time.perf_counter()
        waited_before = stage.waited_seconds

        shard_indexes = self._read_earlier_shards(stage.schema) if self.resume else []
        # Results are written in the order of the inputs, so the finished inputs are the first ones.
        finished_count = len({key for shard_index in shard_indexes for key in shard_index["key"].to_pylist()})
        report(finished_count)

        with closing(self._compute(stage, finished_count, report)) as outcomes:
            while finished_count < len(self.inputs):
                shard_index = write_shard(self.prefix, stage.schema, outcomes)  # this returns when the shard is full
                shard_indexes.append(shard_index)
                finished_count += len(shard_index)

        seconds = time.perf_counter() - start_time
        waited_seconds = stage.waited_seconds - waited_before
        return JobResult(pa.concat_tables(shard_indexes), device, seconds, waited_seconds, stage.warnings)

    def _read_earlier_shards(self, schema: pa.Schema) -> list[pa.Table]:
        """Return the index of each shard that an earlier attempt at this job wrote."""
        return [read_shard_index(uri, schema) for uri in files.list_with_prefix(f"{self.prefix}-")]

    def _compute(
        self, stage: Stage[Any], first_row: int, report: ReportProgress
    ) -> Generator[tuple[str, Result | BadInput]]:
        """Run the stage, and yield the key and the result (or rejection) of each input from `first_row` on.

        An input in `crashing_inputs` is not given to the stage, and its recorded rejection is yielded instead. The
        output of a user's stage is checked for mistakes. `report` is called after each input.
        """
        remaining_inputs = self.inputs.slice(first_row)
        stage_inputs = _read_stage_inputs(stage, remaining_inputs, self.audio_cache)
        batch = [
            stage_input for row, stage_input in enumerate(stage_inputs, first_row) if row not in self.crashing_inputs
        ]
        is_built_in = is_audiotok_code(type(stage))
        outcomes = stage.process(batch) if is_built_in else process_with_checks(stage, batch)

        for row, key in enumerate(remaining_inputs["key"].to_pylist(), first_row):
            outcome = self.crashing_inputs.get(row) or next(outcomes)
            report(row + 1)
            yield key, outcome


@dataclass(frozen=True)
class DecodeJob:
    """Clips that a CPU worker decodes and resamples into the decoded-audio cache, for one stage on a GPU to take."""

    inputs: pa.Table  # with `AUDIO_COLUMNS` and `AUDIO_CACHE_COLUMNS`
    audio_cache: DecodedAudioCache  # its one `AudioSpec` gives the stage's sample rate
    preprocessing_stage: PickledStage | None = None  # If this is set, the cache gets that stage's items, not samples.

    def run(self, _device: str, _report: ReportProgress) -> None:
        """Decode each clip into the cache, skipping bad ones. The worker passes the two unused arguments."""
        if self.preprocessing_stage:
            stage = self.preprocessing_stage.unpickle()
            assert isinstance(stage, PreprocessingStage)
            stage.cache_preprocessed(_read_stage_inputs(stage, self.inputs, self.audio_cache), self.audio_cache)
            return
        [spec] = self.audio_cache.specs
        references = _audio_references(self.inputs, self.audio_cache)
        opener = AudioOpener(references)
        for reference in references:
            assert reference.content
            with suppress(BadInput):  # the stage will meet the same error when it decodes this clip itself
                blocks = opener.blocks(reference, spec.max_seconds)
                for _ in self.audio_cache.tee(blocks, reference.content):
                    pass  # `tee` writes each block to the cache as it is read


def _read_stage_inputs(stage: Stage[Any], inputs: pa.Table, audio_cache: DecodedAudioCache | None) -> list[Any]:
    """Return what `stage.process` takes for each row: one value, or a tuple if the stage reads several things."""
    columns = [_read_input_column(inputs, position, source, audio_cache) for position, source in enumerate(stage.reads)]
    if len(columns) == 1:
        return columns[0]
    return list(zip(*columns, strict=True))


def _read_input_column(
    inputs: pa.Table, position: int, what_to_read: InputKind | StageOutput, audio_cache: DecodedAudioCache | None
) -> list[Any]:
    """Return each row's value for `what_to_read`, which is the entry at `position` in a stage's `reads`."""
    if f"value_{position}" in inputs.column_names:  # a scalar from another stage
        return list(inputs[f"value_{position}"].to_pylist())
    if isinstance(what_to_read, StageOutput):  # an array from another stage, which must be read from its shard
        reader = RowReader()
        locations = _iter_rows(inputs, f"shard_{position}", f"row_{position}")
        return [reader.array(shard, row, what_to_read.field) for shard, row in locations]
    if what_to_read == "audio":
        return _audio_references(inputs, audio_cache)
    return list(inputs[what_to_read].to_pylist())  # such as "caption"


def _audio_references(inputs: pa.Table, audio_cache: DecodedAudioCache | None) -> list[AudioRef]:
    """Return an `AudioRef` for each row of a job's inputs. It says where the audio is, and nothing is read yet."""
    references = []
    rows = _iter_rows(inputs, *AUDIO_COLUMNS, *AUDIO_CACHE_COLUMNS, "gain_db")
    for path, size, etag, cell, start_s, end_s, archive_key, channel, digest, content, gain_db in rows:
        file_stat = (size, etag)
        references.append(
            AudioRef(path, file_stat, cell, start_s, end_s, archive_key, channel, digest, content, gain_db, audio_cache)
        )
    return references


def _iter_rows(table: pa.Table, *column_names: str) -> Iterator[tuple[Any, ...]]:
    """Return an iterator of tuples, one for each row. A column that the table does not have gives None."""
    columns = []
    for name in column_names:
        if name in table.column_names:
            columns.append(table[name].to_pylist())
        else:
            columns.append([None] * len(table))
    return zip(*columns, strict=True)
