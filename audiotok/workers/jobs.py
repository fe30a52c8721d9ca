"""A job is one stage on one batch. It needs nothing but its own fields, so it can run in any process."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from audiotok.errors import BadInput
from audiotok.io import files
from audiotok.stages.base import Result, Stage
from audiotok.store.shards import RowReader, index_shard, write_shard

_resident: dict[str, Stage[Any]] = {}


def resident(stage: Stage[Any], device: str) -> Stage[Any]:
    """Give this process's loaded copy of a stage. A cluster's worker outlives a run, so it holds one of each name."""
    if stage.name not in _resident or _resident[stage.name].fingerprint != stage.fingerprint:
        _resident.pop(stage.name, None)
        stage.load(device)
        _resident[stage.name] = stage
    return _resident[stage.name]


@dataclass(frozen=True)
class StoredArray:
    """An input that is an earlier stage's result."""

    shard: str
    row: int
    column: str


@dataclass(frozen=True)
class Done:
    index: pa.Table  # each result's key, scalars and place; never an array
    device: str
    seconds: float  # with the model already loaded
    waited_seconds: float  # of those, for audio to be fetched and decoded


@dataclass
class Job:
    stage: Stage[Any]
    number: int
    prefix: str  # of its shards' URIs
    inputs: dict[str, Any]  # by key
    audio_seconds: float = 0
    faults: dict[str, BadInput] = field(default_factory=dict)  # inputs known to bring a worker down

    def run(self, device: str, report: Callable[[str], object]) -> Done:
        """Write the job's shards. A second attempt goes on from those that the first finished."""
        stage = resident(self.stage, device)
        started, waited = time.perf_counter(), stage.waited_seconds
        indexes = [index_shard(uri, stage.schema) for uri in files.starting_with(f"{self.prefix}-")]
        left = dict(self.inputs)
        for key in {key for index in indexes for key in index["key"].to_pylist()}:
            del left[key]
            report(key)
        unwritten = len(left)
        with closing(self._outcomes(stage, left, report)) as outcomes:
            while unwritten:
                indexes.append(write_shard(self.prefix, stage.schema, outcomes))
                unwritten -= len(indexes[-1])
        return Done(pa.concat_tables(indexes), device, time.perf_counter() - started, stage.waited_seconds - waited)

    def _outcomes(
        self, stage: Stage[Any], inputs: dict[str, Any], report: Callable[[str], object]
    ) -> Generator[tuple[str, Result | BadInput]]:
        batch = [value for key, value in inputs.items() if key not in self.faults]
        if stage.reads == "embeddings":
            reader = RowReader()
            batch = [[reader.array(array.shard, array.row, array.column) for array in arrays] for arrays in batch]
        outcomes = stage.process(batch)
        for key in inputs:
            outcome = self.faults.get(key) or next(outcomes)
            report(key)
            yield key, outcome
