"""Choose the clips that a `select` takes from a published version. Nothing is computed or stored.

A version is one published state of a dataset. In its table of clips, the column `extras` holds the other columns of the
user's own table as JSON. A *cap* is a limit on the minutes of all clips, or of those that have one value in a column.
"""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.parquet_batches import read_batches
from audiotok.io.scratch import scratch_folder
from audiotok.io.user_values import normalize_name, parse_number, short_repr
from audiotok.recipe.conditions import Aliases, Condition
from audiotok.recipe.filters.clip_ids import recording_id
from audiotok.recipe.selection import Cap, Selection
from audiotok.store.column_clashes import rename_clashing_columns
from audiotok.store.versions import Version

_ROUNDING_SECONDS = 1e-6


class SelectedClips(NamedTuple):
    """The result of a selection."""

    rows: NDArray[np.int64]  # of the version's table of clips, in order
    counts_by_split: dict[str, int]
    hours: float
    left_out: dict[str, int]  # how many clips, by the key of `select` that left them out
    warnings: list[str]


@dataclass(frozen=True)
class SelectedVersion(Version):
    """A view of a version that has only some of its clips, whose table is a temporary file."""

    clips_uri: str

    def table(self, name: str) -> str:
        return self.clips_uri if name == "clips" else super().table(name)


def find_selected_column(name: str, known_names: Collection[str]) -> str:
    """Return the known name that a selection means by `name`. Raise AudiotokError if there is none."""
    matches = [known for known in known_names if normalize_name(known) == normalize_name(name)]
    if not matches:
        raise AudiotokError(f"select: the clips have no column '{name}' (found: {', '.join(known_names)}).")
    return name if name in matches else matches[0]


def select_clips(version: Version, selection: Selection) -> SelectedClips:
    """Return the clips that meet `where` and fit in the caps.

    The caps are filled in order of `best_by`, and then of the hash of the audio. So the same version always gives the
    same clips, and a higher `max_minutes` gives those and more.
    """
    reader = _ColumnReader(version)
    clips = pa.Table.from_batches(read_batches(version.table("clips"), ["split", "seconds", "content"]))
    seconds = clips["seconds"].to_numpy()
    left_out: Counter[str] = Counter()
    is_selected = np.ones(len(clips), bool)
    for name, condition in selection.where.items():
        is_selected &= np.fromiter(reader.meets(name, condition), bool, len(clips))
    left_out["by select.where"] = int((~is_selected).sum())

    warnings: list[str] = []
    if selection.max_minutes or selection.max_minutes_per:
        order = _best_first(reader, selection, clips["content"])
        caps = [_SecondsLeft.of_column(reader, name, cap, warnings) for name, cap in selection.max_minutes_per.items()]
        if selection.max_minutes:
            caps.append(_SecondsLeft("by select.max_minutes", [0] * len(clips), [60 * selection.max_minutes]))
        candidates = order[is_selected[order]]
        for row, length in zip(candidates.tolist(), seconds[candidates].tolist(), strict=True):
            if full_cap := next((cap for cap in caps if not cap.has_room(row, length)), None):
                is_selected[row] = False
                left_out[full_cap.label] += 1
                continue
            for cap in caps:
                cap.take(row, length)

    rows = np.flatnonzero(is_selected)
    counts_by_split = dict(sorted(Counter(clips["split"].take(rows).to_pylist()).items()))
    hours = round(float(seconds[rows].sum()) / 3600, 6)
    nonzero_left_out = {label: count for label, count in left_out.items() if count}
    return SelectedClips(rows, counts_by_split, hours, nonzero_left_out, warnings)


@contextmanager
def open_selected_version(version: Version, selected: SelectedClips) -> Iterator[Version]:
    """Yield a view of the version that has only the selected clips. There must be at least one."""
    with scratch_folder() as scratch, files.open_read(version.table("clips")) as file:
        source = pq.ParquetFile(file)
        path = f"{scratch}/clips.parquet"
        with pq.ParquetWriter(path, source.schema_arrow, write_statistics=False, use_dictionary=False) as writer:
            start = 0
            for group in range(source.num_row_groups):
                end = start + source.metadata.row_group(group).num_rows
                rows = selected.rows[slice(*selected.rows.searchsorted([start, end]))]
                if len(rows):
                    writer.write_table(source.read_row_group(group, use_threads=False).take(rows - start))
                start = end
        manifest = version.manifest | {"clips": selected.counts_by_split, "hours": selected.hours}
        yield SelectedVersion(version.store, version.number, manifest, path)


class _ColumnReader:
    """A reader of the columns of a version's clips, under the names that `open_dataset` gives them."""

    def __init__(self, version: Version) -> None:
        self._version = version
        with files.open_read(version.table("clips")) as file:
            stored_names = pq.read_schema(file).names
        self._own_names = [name for name in stored_names if name != "extras" and not name.endswith("_at")]
        extra_names = version.manifest["columns"]
        taken = {*self._own_names, *(column.name for column in version.columns)}
        new_names = rename_clashing_columns(extra_names, taken.__contains__)
        self._extra_by_name = {new_names.get(name, name): name for name in extra_names}
        self.stage_columns = {column.name: column for column in version.columns}

    def find(self, name: str) -> str:
        return find_selected_column(name, [*self._own_names, *self._extra_by_name])

    def values(self, name: str) -> Iterator[Any]:
        """Yield each clip's value in a column."""
        name = self.find(name)
        stored_name = name if name in self._own_names else "extras"
        for batch in read_batches(self._version.table("clips"), [stored_name]):
            cells = batch[0].to_pylist()
            if stored_name == name:
                yield from cells
            else:
                yield from (json.loads(extras).get(self._extra_by_name[name]) for extras in cells)

    def meets(self, name: str, condition: Condition) -> Iterator[bool]:
        """Yield whether each clip meets a condition, by the same rules as a recipe's `filters.where`."""
        name = self.find(name)
        is_optional = name in self.stage_columns and self.stage_columns[name].optional
        for value in self.values(name):
            cell = Aliases([value, recording_id(value)]) if name == "id" else value
            yield (is_optional and value is None) or condition.holds(cell)


def _best_first(reader: _ColumnReader, selection: Selection, contents: pa.ChunkedArray) -> NDArray[np.int64]:
    """Return the rows in order of their score, with those that have none last, and then of the hash of their audio."""
    ranks = np.zeros(len(contents))
    if selection.best_by:
        column = reader.stage_columns.get(reader.find(selection.best_by))
        better = selection.better or (column and column.better)
        sign = 1 if better == "lower" else -1
        ranks = np.fromiter((_rank(value, sign) for value in reader.values(selection.best_by)), float, len(contents))
        if np.isinf(ranks).all():
            raise AudiotokError(f"select: no clip has a number in the column '{selection.best_by}' of best_by.")
    keys = pa.table({"rank": ranks, "content": contents, "row": np.arange(len(contents))})
    order: NDArray[np.int64] = keys.sort_by([(name, "ascending") for name in keys.column_names])["row"].to_numpy()
    return order


def _rank(value: Any, sign: int) -> float:
    """Return a number that is lower for a better score. Of the scores of several captions, the best counts."""
    numbers = map(parse_number, value if isinstance(value, list) else [value])
    return min((sign * number for number in numbers if number is not None), default=math.inf)


@dataclass
class _SecondsLeft:
    """How much room one cap still has for each value of its column."""

    label: str
    value_of_row: list[int]  # as an index into `seconds`
    seconds: list[float]

    @classmethod
    def of_column(cls, reader: _ColumnReader, name: str, cap: Cap, warnings: list[str]) -> "_SecondsLeft":
        """Return the cap on a column, and add to `warnings` if it lists a value that no clip has."""
        index_by_value: dict[str, int] = {}
        texts = ("" if value is None else str(value).strip() for value in reader.values(name))
        value_of_row = [index_by_value.setdefault(text, len(index_by_value)) for text in texts]
        if isinstance(cap, dict):
            minutes = [cap.get(value, math.inf) for value in index_by_value]
            if unknown := [value for value in cap if value not in index_by_value]:
                warnings.append(
                    f"select.max_minutes_per: no clip has the {name} {', '.join(map(short_repr, unknown))}."
                )
        else:
            minutes = [cap] * len(index_by_value)
        return cls(f"by select.max_minutes_per.{name}", value_of_row, [60 * amount for amount in minutes])

    def has_room(self, row: int, length: float) -> bool:
        """Return True if a clip fits. If not, mark its value as full, so that no worse clip takes its place."""
        index = self.value_of_row[row]
        if length > self.seconds[index] + _ROUNDING_SECONDS:
            self.seconds[index] = -math.inf
        return self.seconds[index] > -math.inf

    def take(self, row: int, length: float) -> None:
        self.seconds[self.value_of_row[row]] -= length
