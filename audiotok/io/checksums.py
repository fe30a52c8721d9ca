"""A digest of a table's values, whatever its batches and however a library lays them out."""

import hashlib
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audiotok.io.digests import digest_of


class Checksum:
    """Each column's values, lengths and nulls are digested apart, each as one stream."""

    def __init__(self) -> None:
        self._streams: dict[str, Any] = defaultdict(hashlib.sha256)

    def add(self, batch: pa.RecordBatch) -> None:
        """Where results lie is left out: two runs that raced have the same dataset in different shards."""
        for name in (name for name in batch.schema.names if not name.endswith("_at")):
            self._add(name, batch[name])

    def _add(self, name: str, column: pa.Array) -> None:
        if column.null_count:
            valid, column = np.asarray(column.is_valid()), column.drop_null()
        else:
            valid = np.ones(len(column), bool)
        self._streams[f"{name} valid"].update(valid)
        if not len(column):
            return
        if pa.types.is_struct(column.type):
            for field, part in zip(column.type, column.flatten(), strict=True):
                self._add(f"{name}.{field.name}", part)
        elif pa.types.is_list(column.type):
            self._streams[f"{name} lengths"].update(pc.list_value_length(column).to_numpy())
            if len(items := column.flatten()):
                self._add(f"{name}[]", items)
        elif column.type in (pa.string(), pa.binary()):
            _, offsets, content = column.buffers()
            bounds = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
            self._streams[f"{name} lengths"].update(np.diff(bounds))
            self._streams[name].update(content[bounds[0] : bounds[-1]])
        else:
            self._streams[name].update(column.to_numpy(zero_copy_only=False))

    def __str__(self) -> str:
        return digest_of({name: it.hexdigest() for name, it in self._streams.items()})
