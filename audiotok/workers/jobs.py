"""A job is one stage on one batch. It needs nothing but its own fields, so it can run in any process."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from audiotok import files
from audiotok.errors import BadInput
from audiotok.stages.base import Result, Stage
from audiotok.store.shards import RowReader, index_shard, write_shard

_resident: dict[str, Stage[Any]] = {}


def resident(stage: Stage[Any], device: str) -> Stage[Any]:
    """Give this process's loaded copy of a stage."""
    if stage.fingerprint not in _resident:
        stage.load(device)
        _resident[stage.fingerprint] = stage
    return _resident[stage.fingerprint]


@dataclass(frozen=True)
class StoredArray:
    """An input that is an earlier stage's result."""

    shard: str
    row: int
    column: str


@dataclass
class Job:
    stage: Stage[Any]
    number: int
    prefix: str  # of its shards' URIs
    inputs: dict[str, Any]  # by key
    faults: dict[str, BadInput] = field(default_factory=dict)  # inputs known to bring a worker down

    def run(self, device: str, report: Callable[[str], object]) -> list[str]:
        """Write the job's shards and give their URIs. A second attempt goes on from those that the first finished."""
        left = dict(self.inputs)
        shards = []
        names = (f"{self.prefix}-{part:04d}.parquet" for part in count())
        while files.kind(uri := next(names)):
            shards.append(uri)
            for key in index_shard(uri, self.stage.schema)["key"].to_pylist():
                del left[key]
                report(key)
        unwritten = len(left)
        with closing(self._outcomes(left, device, report)) as outcomes:
            while unwritten:
                unwritten -= write_shard(uri, self.stage.schema, outcomes)
                shards.append(uri)
                uri = next(names)
        return shards

    def _outcomes(
        self, inputs: dict[str, Any], device: str, report: Callable[[str], object]
    ) -> Generator[tuple[str, Result | BadInput]]:
        batch = [value for key, value in inputs.items() if key not in self.faults]
        if self.stage.reads == "embeddings":
            reader = RowReader()
            batch = [[reader.array(array.shard, array.row, array.column) for array in arrays] for arrays in batch]
        outcomes = resident(self.stage, device).process(batch)
        for key in inputs:
            outcome = self.faults.get(key) or next(outcomes)
            report(key)
            yield key, outcome
