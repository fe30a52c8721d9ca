"""A shortcut that reuses the results that a stage has stored under other settings.

A stage's *fingerprint* is the hash of its revision and settings, under which its results are stored. A *shortcut* is a
cheap stage that derives those results from others.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from audiotok.stages.base import Result, Stage, StageOutput


class CopyingShortcut(Stage[tuple[Any, ...]]):
    """A shortcut that copies the results of `source` to `stage`. A field that `source` lacks is None."""

    def __init__(self, stage: Stage[Any], source: Stage[Any]) -> None:
        self.kind = stage.kind
        self.name = stage.name
        self.fingerprint = stage.fingerprint
        self.schema = stage.schema
        self._copied_fields = source.schema.names
        self.reads = tuple(StageOutput(source, name) for name in self._copied_fields)

    def process(self, batch: Sequence[tuple[Any, ...]]) -> Iterator[Result]:
        for values in batch:
            stored = dict(zip(self._copied_fields, values, strict=True))
            yield {name: stored.get(name) for name in self.schema.names}

    def _stored_values(self, inputs: pa.Table, field: str) -> pa.ChunkedArray:
        """Return the value that `source` stored in `field` for each of the inputs that `accepts` is given."""
        return inputs[f"value_{self._copied_fields.index(field)}"]
