"""A job is one stage on one batch. It needs nothing but its own fields, so it can run in any process."""

import pickle
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, Self

import cloudpickle
import pyarrow as pa

from audiotok.audio.decoded_cache import DecodedAudioCache
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.errors import BadInput, wrap_plugin_errors
from audiotok.io import files
from audiotok.recipe.plugins import LOADED_PLUGINS, Plugin, catching_plugin_errors, is_audiotok_code
from audiotok.runtime.workers.process import ReportProgress
from audiotok.runtime.workers.user_stages import process_with_checks
from audiotok.stages.base import AudioStage, Result, Stage, StageOutput
from audiotok.store.shards import RowReader, read_shard_index, write_shard

AUDIO_COLUMNS = ("path", "size", "mark", "cell", "start_s", "end_s", "archive_key", "channel")
AUDIO_CACHE_COLUMNS = ("digest", "content")

_loaded_stages: dict[tuple[str, str], Stage[Any]] = {}
_resident_code: dict[tuple[str, str], tuple[str, tuple[Plugin, ...]]] = {}


@dataclass(frozen=True)
class PickledStage:
    """A stage on its way to a worker, with the plug-ins that define it. Only a worker that lacks it unpacks it."""

    name: str
    class_name: str
    fingerprint: str
    has_model: bool
    guards_decoder: bool
    memory_bytes: int
    is_probing: bool  # it reads audio before any stage of the recipe
    pickled: bytes
    plugins: tuple[Plugin, ...]

    @classmethod
    def from_stage(cls, stage: Stage[Any]) -> Self:
        about = stage.name, type(stage).__name__, stage.fingerprint, stage.has_model, stage.guards_decoder
        is_probing = "audio" in stage.reads and not isinstance(stage, AudioStage)
        with wrap_plugin_errors(f"The stage {stage.name} cannot be sent to a worker"):
            pickled = cloudpickle.dumps(stage)
        plugins = tuple(it for name, it in LOADED_PLUGINS.items() if name.encode() in pickled)
        return cls(*about, stage.memory_bytes, is_probing, pickled, plugins)

    def get_loaded(self, device: str) -> Stage[Any]:
        """Give this process's loaded copy. A cluster's worker outlives a run, so it holds one of each name."""
        slot = self.name, self.class_name
        code = self.fingerprint, self.plugins  # an edited plug-in may keep its fingerprint
        if slot not in _loaded_stages or _resident_code[slot] != code:
            _loaded_stages.pop(slot, None)
            for plugin in self.plugins:
                if plugin.module_name not in LOADED_PLUGINS:
                    plugin.run()
            stage = pickle.loads(self.pickled)
            with catching_plugin_errors(type(stage), f"The stage {self.name} failed to load"):
                stage.load(device)
            _loaded_stages[slot], _resident_code[slot] = stage, code
        return _loaded_stages[slot]


@dataclass(frozen=True)
class JobResult:
    index: pa.Table  # each result's key, scalars and place; never an array
    device: str
    seconds: float  # with the model already loaded
    waited_seconds: float  # of those, for audio to be fetched and decoded
    warnings: Sequence[str]
    idle_seconds: float = 0  # before it, while its GPU waited for the cores to decode


@dataclass
class Job:
    stage: PickledStage
    prefix: str  # of its shards' URIs
    # A `key`, and for what the stage reads: `AUDIO_COLUMNS` and any `STASH_COLUMNS` and `gain_db`; `caption`;
    # `captions`; or for its Nth input, `value_N`, or if that is an array, `shard_N` and `row_N`.
    inputs: pa.Table
    audio_cache: DecodedAudioCache | None = None
    decode_jobs: Sequence["DecodeJob"] = ()  # for the cores to do first, where the job is for a GPU
    resume: bool = False  # an earlier attempt may have finished some shards
    crashing_inputs: dict[int, BadInput] = field(default_factory=dict)  # inputs known to bring a worker down

    def run(self, device: str, report: ReportProgress) -> JobResult:
        stage = self.stage.get_loaded(device)
        pa.array([0])  # Arrow's first array imports pandas, which is no part of the stage's rate
        started, waited = time.perf_counter(), stage.waited_seconds
        earlier = files.list_with_prefix(f"{self.prefix}-") if self.resume else []
        indexes = [read_shard_index(uri, stage.schema) for uri in earlier]
        written = len({key for index in indexes for key in index["key"].to_pylist()})  # shards are written in order
        report(written)
        with closing(self._outcomes(stage, written, report)) as outcomes:
            while written < len(self.inputs):
                indexes.append(write_shard(self.prefix, stage.schema, outcomes))
                written += len(indexes[-1])
        seconds = time.perf_counter() - started
        return JobResult(pa.concat_tables(indexes), device, seconds, stage.waited_seconds - waited, stage.warnings)

    def _outcomes(
        self, stage: Stage[Any], first: int, report: ReportProgress
    ) -> Generator[tuple[str, Result | BadInput]]:
        left = self.inputs.slice(first)
        inputs = zip(
            *(_values(left, nth, reads, self.audio_cache) for nth, reads in enumerate(stage.reads)), strict=True
        )
        batch = [it if len(it) > 1 else it[0] for at, it in enumerate(inputs, first) if at not in self.crashing_inputs]
        outcomes = stage.process(batch) if is_audiotok_code(type(stage)) else process_with_checks(stage, batch)
        for at, key in enumerate(left["key"].to_pylist(), first):
            outcome = self.crashing_inputs.get(at) or next(outcomes)
            report(at + 1)
            yield key, outcome


@dataclass(frozen=True)
class DecodeJob:
    """Clips to decode and resample, and to leave in the stash for the one stage that it names."""

    inputs: pa.Table
    audio_cache: DecodedAudioCache

    def run(self, _device: str, _report: ReportProgress) -> None:
        [want], opener = self.audio_cache.specs, AudioOpener(batch := _references(self.inputs, self.audio_cache))
        for reference in batch:
            assert reference.content
            with suppress(BadInput):  # the stage meets it in its turn
                deque(self.audio_cache.tee(opener.blocks(reference, want.max_seconds), reference.content), maxlen=0)


def _rows(inputs: pa.Table, *names: str) -> "zip[tuple[Any, ...]]":
    known = inputs.column_names
    return zip(*(inputs[name].to_pylist() if name in known else [None] * len(inputs) for name in names), strict=True)


def _references(inputs: pa.Table, stash: DecodedAudioCache | None) -> list[AudioRef]:
    rows = _rows(inputs, *AUDIO_COLUMNS, *AUDIO_CACHE_COLUMNS, "gain_db")
    return [AudioRef(path, (size, mark), *rest, cache=stash) for path, size, mark, *rest in rows]  # type: ignore[misc]


def _values(inputs: pa.Table, nth: int, reads: str | StageOutput, stash: DecodedAudioCache | None) -> list[Any]:
    if f"value_{nth}" in inputs.column_names:
        return list(inputs[f"value_{nth}"].to_pylist())
    if isinstance(reads, StageOutput):
        reader = RowReader()
        return [reader.array(shard, row, reads.field) for shard, row in _rows(inputs, f"shard_{nth}", f"row_{nth}")]
    return _references(inputs, stash) if reads == "audio" else list(inputs[reads].to_pylist())
