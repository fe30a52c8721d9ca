"""The arrays that a version's rows point at."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from audiotok.store.shards import RowReader
from audiotok.store.stage_columns import LEGACY_COLUMNS
from audiotok.store.versions import Version

LEGACY_ARRAY_STAGES = {
    column.name: column.stage for column in LEGACY_COLUMNS if column.is_array
}  # those that `Results` knows


class ArrayReader:
    def __init__(self, version: Version, cache_bytes: int = 8 << 20) -> None:
        self.columns = {column.name: column for column in version.columns if column.is_array}
        self._version = version
        self._reader = RowReader(cache_bytes)

    def at(self, stage: str, at: dict[str, Any], field: str) -> NDArray[Any]:
        return self._reader.array(*self._version.place(stage, at), field)

    def of(self, clip: dict[str, Any], name: str) -> NDArray[Any]:
        """A column's array for a row of `clips`. Those of its captions are stacked."""
        column = self.columns[name]
        at = clip[f"{column.stage}_at"]
        if column.per_caption:
            each = [self.at(column.stage, one, column.field) for one in at]
            return np.stack(each) if each else self.of_empty_caption(name)[None][:0]
        array = self.at(column.stage, at, column.field)
        # Tokens are stored narrower, but users add offsets to them, and torch has no arithmetic on uint16.
        return array.astype(np.int32) if column.field == "tokens" and array.dtype.kind == "u" else array

    def of_empty_caption(self, name: str) -> NDArray[Any]:
        column = self.columns[name]
        return self.at(column.stage, self._version.stages[column.stage]["empty_caption_at"], column.field)


class Results(ArrayReader):
    """`Arrays` as it was first released, for the exports that users wrote then."""

    @property
    def names(self) -> list[str]:
        return [name for name in LEGACY_ARRAY_STAGES if name in self.columns]
