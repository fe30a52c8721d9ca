"""Apply a recipe's filters to a table of records.

A *record* is one use of a piece of audio: a row of a user's table gives one, or two for a preference vote. A *source*
is one of the recipe's inputs, such as a table or a folder. A *stage* is a computation that runs on every clip, and may
add columns for filters to read.

Each filter sees each record once. A rejection is stored in the record's `verdict` column, and stays with the record.
That column is null for an accepted record. A table of `records` has the columns that `FilterSet.columns` lists.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from audiotok.errors import AudiotokError
from audiotok.io.parquet_batches import BATCH_ROWS
from audiotok.io.scratch_tables import REJECTION_TYPE
from audiotok.recipe.conditions import describe_failed_condition
from audiotok.recipe.filters.clip_view import ClipView
from audiotok.recipe.filters.registry import FILTERS, Clip, Filter

# What every filter sees, as {the name that the filter uses: the column of the records}.
_BASE_COLUMNS = {
    "id": "id",
    "source": "source",
    "audio": "audio",
    "captions": "captions",
    "speaker": "speaker",
    "split": "split",
    "extras": "extras",  # The other columns of the user's table, as a JSON object. A filter sees them unpacked.
    "group": "group_name",
}


@dataclass(frozen=True)
class FilterSet:
    """The filters that run at one point of a run, and the columns that they can see.

    Attributes:
        settings: `{source: {filter name: its value in the recipe}}`, with the filters in the order in which they run.
        aliases: `{source: {table column: "audio" or "captions"}}`, for the columns of a user's table that were taken
            as the audio or the captions. A filter can read them by either name.
        visible_columns: `{the name that a filter uses: the column of the records}`, in addition to `_BASE_COLUMNS`.
        stage_groups: The keys of the recipe's `stages` whose columns these filters read.
        definitions: The registered filters, by name.
        renamed: `{table column: "table_NAME"}`, a second name for a table's column whose name audiotok also uses.
        shadowed: `{source: names}`, the `visible_columns` that give way to a column of the same name in that source.
        withheld: `{column: advice on how to get it}`, for the columns that exist but are not visible at this point.
        absent_reads: `(filter name, column)` for each other absent column that a user's filter asked for. This set
            grows while the filters run, and the run warns about what is in it.
        error_rate_columns: The columns of the records that compare a clip's caption with its transcript.
    """

    settings: Mapping[str, Mapping[str, Any]]
    aliases: Mapping[str, Mapping[str, str]]
    visible_columns: Mapping[str, str] = field(default_factory=dict)
    stage_groups: Collection[str] = ()
    definitions: Mapping[str, Filter] = field(default_factory=lambda: FILTERS)
    renamed: Mapping[str, str] = field(default_factory=dict)
    shadowed: Mapping[str, Collection[str]] = field(default_factory=dict)
    withheld: Mapping[str, str] = field(default_factory=dict)
    absent_reads: set[tuple[str, str]] = field(default_factory=set)
    error_rate_columns: Collection[str] = ()

    @property
    def columns(self) -> list[str]:
        """Return the columns that a table of records must have for `rejections`."""
        if not any(self.settings.values()):  # No source has a filter.
            return ["verdict"]
        return ["verdict", *_BASE_COLUMNS.values(), *self.visible_columns.values()]

    def rejections(self, records: pa.Table, skip: pa.ChunkedArray | None = None) -> pa.ChunkedArray:
        """Run the filters, and return the records' new `verdict` column.

        A record that was already rejected keeps its rejection. Any other record gets the rejection of the first filter
        that rejects it, or null. Records for which the mask `skip` is true are not filtered.
        """
        filtered_sources = [source for source, filters in self.settings.items() if filters]
        if not filtered_sources:
            return records["verdict"]
        # A rejection is (reason, detail, broken), as `_first_rejection` explains.
        new_rejections: list[tuple[str, str, bool] | None] = [None] * len(records)
        for row_index, record, clip in self.clip_views(records, filtered_sources, skip):
            new_rejections[row_index] = self._first_rejection(record, clip)
        # `coalesce` keeps each earlier rejection, and takes the new one only where there was none.
        return pc.coalesce(records["verdict"], pa.array(new_rejections, REJECTION_TYPE))

    def clip_views(
        self, records: pa.Table, sources: Sequence[str], skip: pa.ChunkedArray | None = None
    ) -> Iterator[tuple[int, Clip, ClipView]]:
        """Yield `(row index, audiotok's own columns, what a filter sees)` for each accepted record of these sources.

        Records for which the mask `skip` is true are left out.
        """
        is_in_sources = pc.is_in(records["source"], pa.array(sources, pa.string()))
        is_selected = pc.and_(records["verdict"].is_null(), is_in_sources)
        if skip is not None:
            is_selected = pc.and_not(is_selected, skip)
        selected_rows = np.flatnonzero(is_selected)

        column_by_name = {**_BASE_COLUMNS, **self.visible_columns}
        visible_table = pa.table({name: records[column] for name, column in column_by_name.items()})
        # When a recording is cut into clips, `extras` may be null in all but the first clip, to save space. A record
        # with a null therefore uses the value of the nearest earlier record that has one.
        extras_column = records["extras"].combine_chunks()
        extras_index_by_row = _last_non_null_rows(extras_column)

        for start in range(0, len(selected_rows), BATCH_ROWS):
            batch_rows = selected_rows[start : start + BATCH_ROWS]
            for row_index, record in zip(batch_rows, visible_table.take(batch_rows).to_pylist(), strict=True):
                extras_json = record.pop("extras") or extras_column[extras_index_by_row[row_index]].as_py()
                table_cells = self._table_cells(record, extras_json)
                # For these names, the filter sees the user's column and not audiotok's.
                for name in self.shadowed.get(record["source"], ()):
                    record.pop(name, None)
                yield row_index, record, ClipView(table_cells, record)

    def _table_cells(self, record: Clip, extras_json: str) -> dict[str, Any]:
        """Rebuild a record's row of the user's table, with each cell under every name that a filter may use for it.

        `extras_json` has the row's cells except the audio and the captions, which are copied back from `record`. A cell
        whose name audiotok also uses is added again as table_NAME.
        """
        cells: dict[str, Any] = json.loads(extras_json)
        for table_column, record_column in self.aliases[record["source"]].items():
            cells[table_column] = record[record_column]
        cells |= {second_name: cells[name] for name, second_name in self.renamed.items() if name in cells}
        return cells

    def _first_rejection(self, record: Clip, clip: ClipView) -> tuple[str, str, bool] | None:
        """Run the filters of the record's source in order, until one rejects it. Return None if all of them keep it.

        A rejection is `(reason, detail, broken)`. `broken` is always False, since the record was dropped on purpose.

        `record` has audiotok's own columns, and `clip` is what the filters see. Raise AudiotokError if a filter fails,
        or returns something other than None or a string.
        """
        for filter_name, setting in self.settings[record["source"]].items():
            definition = self.definitions[filter_name]
            # The `where` filter gets a plain dict, in which `id` and `source` each have several equivalent values.
            is_where_filter = definition.check is describe_failed_condition
            try:
                detail = definition.check(clip.for_conditions() if is_where_filter else clip, setting)
            except Exception as error:
                # If the filter read a withheld column, this raises an error with a more helpful message.
                self._report_absent_reads(filter_name, clip)
                raise AudiotokError(f"The filter {filter_name} failed on {record['id']}: {error!r}.") from error
            if clip.absent_names:
                self._report_absent_reads(filter_name, clip)
            if isinstance(detail, str):
                return definition.reason, detail, False
            if detail is not None:
                raise AudiotokError(
                    f"The filter {filter_name} gave {detail!r}. It should give None to keep a row, or say why not."
                )
        return None

    def _report_absent_reads(self, filter_name: str, clip: ClipView) -> None:
        """Check the columns that a filter just asked `clip` for and did not find, and clear `clip.absent_names`.

        Raise if such a column exists but was withheld from the filter. Otherwise add it to `absent_reads`, for a
        warning. Built-in filters are exempt, because they look for optional columns on purpose.
        """
        absent_columns = clip.absent_names
        clip.absent_names = []
        if self.definitions[filter_name].is_built_in:
            return
        for column in absent_columns:
            if column in self.withheld:
                advice = self.withheld[column]
                raise AudiotokError(f"The filter {filter_name} read {column}, which it was not given. {advice}")
            self.absent_reads.add((filter_name, column))


def _last_non_null_rows(column: pa.Array) -> NDArray[np.int64]:
    """Return, for each row, the index of the nearest row at or before it whose value is not null.

    For example, ["a", null, "b", null] gives [0, 0, 2, 2]. Rows before the first value get 0.
    """
    own_index_or_zero = np.where(np.asarray(column.is_valid()), np.arange(len(column)), 0)
    return np.maximum.accumulate(own_index_or_zero)
