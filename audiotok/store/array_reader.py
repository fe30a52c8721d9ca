"""Read the arrays of a published version, such as tokens, mel spectrograms and embeddings.

A version's tables do not hold arrays. They hold the location of each array in a shard, which is a Parquet file of one
stage's results. A location is a dict `{"shard": file name, "row": row number}`, in a column named `STAGE_at`.

A version is one published state of a dataset. A stage is a computation that runs on every clip, such as a codec. A
`Column` describes one output of a stage: `name` is what users call it, and `field` is what the shards call it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from audiotok.store.shards import RowReader
from audiotok.store.stage_columns import LEGACY_COLUMNS
from audiotok.store.versions import Version

# The array columns of the first release, each with the name of the stage that computes it.
LEGACY_ARRAY_STAGES = {column.name: column.stage for column in LEGACY_COLUMNS if column.is_array}


class ArrayReader:
    """A reader of one version's arrays. It caches up to `cache_bytes` of recently read row groups."""

    def __init__(self, version: Version, cache_bytes: int = 8 << 20) -> None:
        self.columns = {column.name: column for column in version.columns if column.is_array}
        self._version = version
        self._reader = RowReader(cache_bytes)

    def at(self, stage: str, at: dict[str, Any], field: str) -> NDArray[Any]:
        """Return the array `field` of the stage's result that is stored at the location `at`.

        `at` is `{"shard": file name, "row": row number}`.
        """
        shard_uri, row = self._version.place(stage, at)
        return self._reader.array(shard_uri, row, field)

    def of(self, clip: dict[str, Any], name: str) -> NDArray[Any]:
        """Return the array in the column `name` for `clip`, which is a row of the version's `clips` table.

        If the column has one array per caption, the arrays are stacked along a new first axis. Unsigned tokens are
        converted to int32.
        """
        column = self.columns[name]
        if column.per_caption:
            return self._stack_caption_arrays(clip, name)
        array = self.at(column.stage, clip[f"{column.stage}_at"], column.field)
        if column.field == "tokens" and array.dtype.kind == "u":
            # Tokens are stored in a narrow type. But users add offsets to them, and torch has no arithmetic on uint16.
            return array.astype(np.int32)
        return array

    def of_empty_caption(self, name: str) -> NDArray[Any]:
        """Return the array in the column `name` for the caption "", which classifier-free guidance needs."""
        column = self.columns[name]
        location = self._version.stages[column.stage]["empty_caption_at"]
        return self.at(column.stage, location, column.field)

    def _stack_caption_arrays(self, clip: dict[str, Any], name: str) -> NDArray[Any]:
        """Return the arrays of all the clip's captions as one array of shape [captions, ...]."""
        column = self.columns[name]
        arrays = [self.at(column.stage, location, column.field) for location in clip[f"{column.stage}_at"]]
        if arrays:
            return np.stack(arrays)
        # The clip has no captions. The empty caption's array supplies the dtype and the other dimensions.
        template = self.of_empty_caption(name)
        return np.empty((0, *template.shape), template.dtype)


class Results(ArrayReader):
    """An `ArrayReader` with the first release's interface, for plug-in exports that were written against it."""

    @property
    def names(self) -> list[str]:
        """Return the names of the first release's array columns that this version has."""
        return [name for name in LEGACY_ARRAY_STAGES if name in self.columns]
