"""The step for one entry of a recipe's `stages`: a partition's results, as columns beside its records."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from attrs import frozen

from audiotok.io.array_cells import is_array
from audiotok.io.database import select_in_memory
from audiotok.io.scratch_tables import REJECTION_TYPE, RESULT_LOCATION_TYPE, Partition, with_columns, write_columns
from audiotok.runtime.audio_cache_space import clear_cache_subfolder
from audiotok.runtime.stage_inputs import result_keys
from audiotok.runtime.stage_runner import StageRunner
from audiotok.runtime.workers.jobs import AUDIO_COLUMNS
from audiotok.stages.base import Stage
from audiotok.store.stage_columns import Column, columns_from_schema


@dataclass(frozen=True)
class StageGroup:
    """One entry of a recipe's `stages`."""

    name: str
    kind: str
    stages: Sequence[Stage[Any]]
    sources: Sequence[str] = ()  # whose records it serves
    recompute: bool = False
    amends: str | None = None  # the records' column that one of its stages sets

    @property
    def columns(self) -> list[Column]:
        prefix = "" if self.name == self.kind else f"{self.name}_"
        return [
            it
            for stage in self.stages
            for it in columns_from_schema(stage.name, stage.schema, prefix, runs_per_caption(stage))
        ]


@frozen
class StageGroupResults(Partition):
    """An entry's results for a partition. Where a stage reads captions, a cell is a list.

    `STAGE_wanted` marks the records that a stage serves, and `ENTRY_fault` is the verdict on one that it refused.
    `STAGE_at` is where a result lies, and `STAGE_lacking` marks one that a dry run would compute. Each value that is
    no array is under its column's `in_records`, or if it is hidden, `STAGE_FIELD`.
    """

    group_name: str
    missing_columns: tuple[str, ...]  # those `STAGE_lacking` columns
    reused: bool  # nothing had to be computed
    empty_caption_at: dict[str, dict[str, Any] | None]  # for each stage that reads captions alone


def runs_per_caption(stage: Stage[Any]) -> bool:
    return stage.depends_on("caption")


def result_locations(found: pa.Table) -> pa.Array:
    shards, rows = found["shard"].combine_chunks(), found["shard_row"].combine_chunks()
    return pa.StructArray.from_arrays([shards, rows], type=RESULT_LOCATION_TYPE, mask=shards.is_null())


def result_rejections(found: pa.Table) -> pa.Array:
    reasons, details = found["reason"].combine_chunks(), found["detail"].combine_chunks()
    return pa.StructArray.from_arrays(
        [reasons, details, pa.repeat(True, len(found))], type=REJECTION_TYPE, mask=reasons.is_null()
    )


def run_stage_group(kept: Partition, group: StageGroup, runner: StageRunner, dry: bool = False) -> StageGroupResults:
    """Results that are stored are given for rejected records too, so that `gc` spares them."""
    records = kept.read(["source", "verdict", "role", "content", "seconds", "captions", "gain_db", *AUDIO_COLUMNS])
    wanted = pc.and_(records["verdict"].is_null(), pc.is_in(records["source"], pa.array(group.sources, pa.string())))
    records = with_columns(records, {"wanted": wanted})
    ingested = pc.count_distinct(kept.read(["position"])["position"]).as_py()  # a recording's clips share one
    names = {(column.stage, column.field): column.in_records for column in group.columns}
    columns, verdicts, empty_caption_at, computed = {f"{it.name}_wanted": wanted for it in group.stages}, [], {}, 0
    for stage in group.stages:
        inputs = _each_caption(records, stage) if runs_per_caption(stage) else records
        too_long = pc.and_(inputs["wanted"], pc.greater(inputs["seconds"], stage.longest_seconds).fill_null(False))
        inputs = with_columns(
            inputs, {"key": result_keys(stage, inputs), "wanted": pc.and_not(inputs["wanted"], too_long)}
        )
        if dry:
            found, lacking = runner.find_missing(stage, inputs, group.recompute)
        else:
            stash = (
                replace(runner.audio_cache_space.for_partition(kept.number), specs=(want,))
                if (want := stage.want)
                else None
            )
            found, count = runner.get_or_compute(stage, inputs, group.recompute, stash, ingested)
            if stash and want:
                clear_cache_subfolder(stash, want.subfolder)
            computed += count
        cells = {f"{stage.name}_at": result_locations(found)} | ({f"{stage.name}_lacking": lacking} if dry else {})
        for field in (field for field in stage.schema if not is_array(field)):
            cells[names.get((stage.name, field.name), f"{stage.name}_{field.name}")] = found[field.name]
        if stage.amends and stage.amends == group.amends:
            cells[stage.amends] = _amended(records, stage.amends, found[stage.amends], lacking if dry else None)
        limit = (
            "too_long",
            f"{stage.name} takes up to {stage.longest_seconds:,.0f} s. Cut it into spans or windows.",
            True,
        )
        fault = pc.if_else(pc.or_(inputs["wanted"], too_long), result_rejections(found), None)
        fault = pc.if_else(pc.and_(too_long, found["shard"].is_null()), pa.scalar(limit, REJECTION_TYPE), fault)
        if runs_per_caption(stage):
            if not stage.depends_on("audio"):
                empty_caption_at[stage.name] = (
                    None if dry and lacking[-1].as_py() else result_locations(found)[-1].as_py()
                )
            cells, fault = _by_record(records, cells, fault)
        columns |= cells
        verdicts.append(fault)
    columns[f"{group.name}_fault"] = pc.coalesce(*verdicts)
    file = write_columns(kept.scratch, pa.table(columns))
    marks = tuple(f"{stage.name}_lacking" for stage in group.stages if dry)
    return StageGroupResults(kept.number, (file,), group.name, marks, not computed, empty_caption_at)


def _amended(
    records: pa.Table, column: str, found: pa.ChunkedArray, lacking: pa.ChunkedArray | None
) -> pa.ChunkedArray:
    """What a dry run lacks gets a stand-in that nothing is stored under, so that later stages count it as work."""
    if column == "gain_db":
        return found if lacking is None else pc.if_else(lacking, np.nan, found)
    if lacking is not None:
        found = pc.if_else(lacking, records["content"], found)
    given = with_columns(records.select(["wanted", "role", "captions"]), {"made": found})
    made = select_in_memory(
        "if(wanted AND role = 'clip' AND captions = [] AND made IS NOT NULL, [made], captions)", given
    )[0]
    return made.cast(records["captions"].type)


def _each_caption(records: pa.Table, stage: Stage[Any]) -> pa.Table:
    """A row for each caption. A stage that reads nothing else also gets the empty one, last, for guidance."""
    captions = records["captions"].combine_chunks()
    inputs = records.drop_columns(["captions", "verdict"]).take(pc.list_parent_indices(captions))
    inputs = with_columns(inputs, {"caption": captions.flatten()})
    if stage.depends_on("audio"):
        return inputs
    inputs = with_columns(inputs, {"seconds": pa.nulls(len(inputs), pa.float64())})
    return pa.concat_tables([inputs, pa.Table.from_pylist([{"caption": "", "wanted": True}], inputs.schema)])


def _by_record(
    records: pa.Table, cells: dict[str, Any], fault: pa.ChunkedArray
) -> tuple[dict[str, pa.Array], pa.Array]:
    """Gather each record's captions' cells in lists, and give it the first of their faults."""
    offsets = np.append(0, np.cumsum(pc.list_value_length(records["captions"]))).astype(np.int32)
    flat = pa.table(cells)
    lists = {name: pa.ListArray.from_arrays(offsets, flat[name].combine_chunks()) for name in cells}
    faulty = np.append(np.flatnonzero(fault.is_valid()), offsets[-1])
    first = faulty[faulty.searchsorted(offsets[:-1]).clip(max=len(faulty) - 1)]
    return lists, fault.take(pa.array(first, mask=first >= offsets[1:]))


def read_with_results(
    records: Partition, results: Sequence[StageGroupResults], names: Sequence[str] | None = None
) -> pa.Table:
    """A partition's columns and its results' as one table, in which a stage's fault has become the record's verdict."""
    faults = [f"{it.group_name}_fault" for it in results]
    paths = (*records.files, *(path for it in results for path in it.files))
    table = Partition(records.number, paths).read(names and [*names, *faults])
    return with_columns(table, {"verdict": pc.coalesce(*table.select(["verdict", *faults]).columns)})
