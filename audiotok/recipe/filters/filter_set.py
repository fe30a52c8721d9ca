"""Put records to a recipe's filters. Each filter is asked once about a record, and the verdict then travels with it."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audiotok.errors import AudiotokError
from audiotok.io.parquet_batches import BATCH_ROWS
from audiotok.io.scratch_tables import REJECTION_TYPE
from audiotok.recipe.conditions import describe_failed_condition
from audiotok.recipe.filters.clip_view import ClipView
from audiotok.recipe.filters.registry import FILTERS, Clip, Filter

_ROW = {name: name for name in ("id", "source", "audio", "captions", "speaker", "split", "extras")} | {
    "group": "group_name"
}


@dataclass(frozen=True)
class FilterSet:
    """Those that are asked at one point of a run."""

    settings: Mapping[str, Mapping[str, Any]]  # for each source that they apply to: each filter's, in order
    aliases: Mapping[str, Mapping[str, str]]  # for each source: a column that became `audio` or `captions`, and which
    visible_columns: Mapping[str, str] = field(
        default_factory=dict
    )  # what a filter sees beyond the row, and from which column
    stage_groups: Collection[str] = ()  # those whose columns they read
    definitions: Mapping[str, Filter] = field(default_factory=lambda: FILTERS)
    renamed: Mapping[str, str] = field(default_factory=dict)  # tables' columns that also go by `table_NAME`
    # For each source: those of `shown` that give way to its table's column of the same name.
    shadowed: Mapping[str, Collection[str]] = field(default_factory=dict)
    withheld: Mapping[str, str] = field(default_factory=dict)  # columns that are not shown, and how to get each
    absent_reads: set[tuple[str, str]] = field(
        default_factory=set
    )  # gathers each filter's reads of other absent columns

    @property
    def columns(self) -> list[str]:
        """Those that `verdicts` needs."""
        return (
            ["verdict", *_ROW.values(), *self.visible_columns.values()] if any(self.settings.values()) else ["verdict"]
        )

    def rejections(self, records: pa.Table, unasked: pa.ChunkedArray | None = None) -> pa.ChunkedArray:
        """Each record's verdict: the one that it has, or that of the first filter to refuse it."""
        if not any(self.settings.values()):
            return records["verdict"]
        refusals: list[Any] = [None] * len(records)
        for row, record, clip in self.clip_views(
            records, [it for it, settings in self.settings.items() if settings], unasked
        ):
            refusals[row] = self._first_refusal(record, clip)
        return pc.coalesce(records["verdict"], pa.array(refusals, REJECTION_TYPE))

    def clip_views(
        self, records: pa.Table, sources: Sequence[str], unasked: pa.ChunkedArray | None = None
    ) -> Iterator[tuple[int, Clip, ClipView]]:
        """Each record that stands: its row, itself, and what a filter sees of it."""
        asked = pc.and_(records["verdict"].is_null(), pc.is_in(records["source"], pa.array(sources, pa.string())))
        rows = np.flatnonzero(asked if unasked is None else pc.and_not(asked, unasked))
        seen = pa.table({name: records[column] for name, column in {**_ROW, **self.visible_columns}.items()})
        # Of a recording's clips, only the first may hold its columns.
        extras = records["extras"].combine_chunks()
        holders = np.maximum.accumulate(np.arange(len(records)) * np.asarray(extras.is_valid()))
        for start in range(0, len(rows), BATCH_ROWS):
            batch = rows[start : start + BATCH_ROWS]
            for row, record in zip(batch, seen.take(batch).to_pylist(), strict=True):
                cells = json.loads(record.pop("extras") or extras[holders[row]].as_py())
                cells |= {column: record[name] for column, name in self.aliases[record["source"]].items()}
                cells |= {new_name: cells[name] for name, new_name in self.renamed.items() if name in cells}
                for name in self.shadowed.get(record["source"], ()):
                    record.pop(name, None)
                yield row, record, ClipView(cells, record)

    def _first_refusal(self, record: Clip, clip: ClipView) -> tuple[str, str, bool] | None:
        for name, setting in self.settings[record["source"]].items():
            definition = self.definitions[name]
            try:
                detail = definition.check(
                    clip.for_conditions() if definition.check is describe_failed_condition else clip, setting
                )
            except Exception as error:
                self._check_reads(name, clip)
                raise AudiotokError(f"The filter {name} failed on {record['id']}: {error!r}.") from error
            if clip.missed:
                self._check_reads(name, clip)
            if isinstance(detail, str):
                return definition.reason, detail, False
            if detail is not None:
                raise AudiotokError(
                    f"The filter {name} gave {detail!r}. It should give None to keep a row, or say why not."
                )
        return None

    def _check_reads(self, name: str, clip: ClipView) -> None:
        """Raise if a user's filter asked for a column that exists, but that it was not given."""
        columns, clip.missed = clip.missed, []
        for column in () if self.definitions[name].is_built_in else columns:
            if column in self.withheld:
                raise AudiotokError(f"The filter {name} read {column}, which it was not given. {self.withheld[column]}")
            self.absent_reads.add((name, column))
