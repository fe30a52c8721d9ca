"""Run one stage group on one partition of the corpus, and write its results as columns beside the records.

A stage group is one key of a recipe's `stages`. Most groups have one stage, but `clap`, for example, has one for text
and one for audio. A record is one use of a piece of audio. Its `verdict` column holds the reason for rejecting it, and
is null while the record is accepted.

Terms:

- A stage computes one result for each clip or caption, such as a clip's tokens.
- A partition is a slice of the corpus that fits in memory.
- The store is the folder that holds the stages' results and the published datasets.
- A shard is a Parquet file of one stage's results.
- A dry run only looks results up, and computes none.
- A record is wanted if it is still accepted and its source (the table or folder that it came from) needs the stage.
- A result's key is the hash of its input, under which the store keeps it.
- A `results` table has one row for each input. `shard` and `shard_row` say where its result is stored, and are null if
  there is none. `reason` and `detail` are set if the stage rejected the input. The other columns are the result's
  scalar values.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from attrs import frozen

from audiotok.io.array_cells import is_array
from audiotok.io.database import select_in_memory
from audiotok.io.scratch_tables import REJECTION_TYPE, RESULT_LOCATION_TYPE, Partition, with_columns, write_columns
from audiotok.runtime.audio_cache_space import clear_cache_subfolder
from audiotok.runtime.row_language import row_languages
from audiotok.runtime.stage_inputs import result_keys
from audiotok.runtime.stage_runner import StageRunner
from audiotok.runtime.truncated_captions import TruncatingStage, count_whole_captions
from audiotok.runtime.workers.jobs import AUDIO_COLUMNS
from audiotok.stages.base import Stage
from audiotok.store.stage_columns import Column, columns_from_schema

# `role` is "clip" unless the record belongs to a table of pairs. `content` is a hash that identifies the audio.
_RECORD_COLUMNS = ["source", "verdict", "role", "content", "seconds", "captions", "gain_db", *AUDIO_COLUMNS]
_RECORD_COLUMNS += ["rms", "channels"]  # for `Stage.accepts`
_RECORD_COLUMNS += ["reference", "reference_content"]  # Only the speaker step supplies these.
# A wanted clip that has no caption gets its transcript as its caption. Every other record keeps its captions.
_FILL_EMPTY_CAPTIONS_SQL = """
    if(wanted AND role = 'clip' AND captions = [] AND transcript IS NOT NULL, [transcript], captions)"""
# This is the reason in the verdict of a record that `--only cpu` leaves for a GPU. The detail names the step.
WAITING_FOR_GPU = "waiting_for_gpu"


@dataclass(frozen=True)
class StageGroup:
    """The stages that one key of a recipe's `stages` stands for."""

    name: str  # the key in the recipe
    kind: str  # such as "codec"; the same as `name` unless the recipe gives a `kind`
    stages: Sequence[Stage[Any]]
    sources: Sequence[str] = ()  # the sources whose records need these stages
    recompute: bool = False  # ignore the results of earlier runs
    amends: str | None = None  # the record column that the group sets: "gain_db", "captions" or "speaker"
    waits_for_gpu: bool = False  # Compute no stage that has a model. A record that lacks such a result is set aside.

    @property
    def columns(self) -> list[Column]:
        """Return the dataset columns that the group's stages compute.

        If the group's name differs from its kind, the name is their prefix: `mimi: {kind: codec}` gives `mimi_tokens`.
        """
        prefix = "" if self.name == self.kind else f"{self.name}_"
        columns: list[Column] = []
        for stage in self.stages:
            columns += columns_from_schema(stage.name, stage.schema, prefix, runs_per_caption(stage))
        return columns

    @property
    def inner_stages(self) -> list[Stage[Any]]:
        """Return any further stages that the group runs, whose results are not published."""
        return [stage.length_stage for stage in self.stages if isinstance(stage, TruncatingStage)]


@frozen
class StageGroupResults(Partition):
    """The results of one stage group for one partition, as columns with one row for each record.

    - `STAGE_wanted` is True for the records that need the stage.
    - `STAGE_at` is the shard and row where the result is stored.
    - `STAGE_lacking`, in a dry run only, is True where a real run would compute the result.
    - Each scalar value is in the column that its `Column.in_records` names, or in `STAGE_FIELD` if it is hidden.
    - `row_language` is the language that the record's row names, if one of the stages reads it.
    - `GROUP_fault` is the rejection of a record that one of the stages refused.

    If a stage runs once for each caption, its locations, marks and values are lists with one item for each caption.
    """

    group_name: str
    missing_columns: tuple[str, ...]  # the names of the `STAGE_lacking` columns
    reused: bool  # nothing had to be computed
    # For each stage that reads only captions: where the empty caption's result is, or None if a dry run lacks it.
    empty_caption_at: dict[str, dict[str, Any] | None]


class _StageLookup(NamedTuple):
    """The results of one stage, with one row for each of its inputs."""

    results: pa.Table  # as `StageRunner.find` gives them
    rejections: pa.ChunkedArray  # null where the input was not rejected
    is_missing: pa.ChunkedArray | None  # set in a dry run only
    computed_count: int
    extra_columns: dict[str, pa.ChunkedArray]  # from an inner stage


def runs_per_caption(stage: Stage[Any]) -> bool:
    """Return True if the stage gives one result for each caption of a record, and not one for the record."""
    return stage.depends_on("caption")


def result_locations(results: pa.Table) -> pa.Array:
    """Return a {shard, row} struct for each row of a `results` table, or null where no result is stored."""
    shards = results["shard"].combine_chunks()
    rows = results["shard_row"].combine_chunks()
    return pa.StructArray.from_arrays([shards, rows], type=RESULT_LOCATION_TYPE, mask=shards.is_null())


def result_rejections(results: pa.Table) -> pa.Array:
    """Return a {reason, detail, broken} struct for each row of a `results` table, or null if it is no rejection."""
    reasons = results["reason"].combine_chunks()
    details = results["detail"].combine_chunks()
    is_broken = pa.repeat(True, len(results))  # a stage rejects only bad data, whereas a filter drops on purpose
    return pa.StructArray.from_arrays([reasons, details, is_broken], type=REJECTION_TYPE, mask=reasons.is_null())


def run_stage_group(
    partition: Partition, group: StageGroup, runner: StageRunner, dry: bool = False
) -> StageGroupResults:
    """Get or compute the group's results for a partition. With `dry`, only look them up and mark the missing ones.

    The columns that `StageGroupResults` describes are written to a temporary file, which the return value points at.
    A rejected record is not computed. Its stored results are still listed, so that `audiotok gc` keeps them.
    """
    records = partition.read(_RECORD_COLUMNS)
    source_needs_group = pc.is_in(records["source"], pa.array(group.sources, pa.string()))
    wanted = pc.and_(records["verdict"].is_null(), source_needs_group)
    records = with_columns(records, {"wanted": wanted})
    column_by_name = {f"{stage.name}_wanted": wanted for stage in group.stages}
    if any(stage.depends_on("row_language") for stage in group.stages):
        column_by_name["row_language"] = row_languages(partition.read(["extras"]))
        records = with_columns(records, {"row_language": column_by_name["row_language"]})
    # The progress display counts records as they were before any was cut into clips. The clips that were cut from one
    # recording share a `position`, so each recording counts once here.
    ingested_count = pc.count_distinct(partition.read(["position"])["position"]).as_py()

    rejections_by_stage = []
    empty_caption_at = {}
    computed_count = 0
    for stage in group.stages:
        lookup = _get_stage_results(stage, records, runner, partition.number, ingested_count, group, dry)
        computed_count += lookup.computed_count
        stage_columns = _result_columns(stage, group, records, lookup)
        rejections = lookup.rejections
        if runs_per_caption(stage):
            stage_columns, rejections = _group_by_record(records, stage_columns, rejections)
            if not stage.depends_on("audio"):
                empty_caption_at[stage.name] = _empty_caption_location(lookup)
        column_by_name |= stage_columns
        rejections_by_stage.append(rejections)
    first_rejections = pc.coalesce(*rejections_by_stage)
    column_by_name[f"{group.name}_fault"] = first_rejections
    if group.waits_for_gpu:  # A summary must not count a waiting record's results as stored.
        is_waiting = pc.equal(pc.struct_field(first_rejections, "reason"), WAITING_FOR_GPU).fill_null(False)
        column_by_name |= {f"{stage.name}_wanted": pc.and_not(wanted, is_waiting) for stage in group.stages}

    return StageGroupResults(
        number=partition.number,
        files=(write_columns(partition.scratch, pa.table(column_by_name)),),
        group_name=group.name,
        missing_columns=tuple(f"{stage.name}_lacking" for stage in group.stages) if dry else (),
        reused=not computed_count,
        empty_caption_at=empty_caption_at,
    )


def _get_stage_results(
    stage: Stage[Any],
    records: pa.Table,
    runner: StageRunner,
    partition_number: int,
    ingested_count: int,
    group: StageGroup,
    dry: bool,
) -> _StageLookup:
    """Look up one stage's results for a partition's records and, unless `dry`, compute the missing ones.

    A clip that is too long for the stage is never computed. It is rejected, unless the store already has its result.
    Afterwards, the decoded audio that was cached for this stage and partition is deleted. `ingested_count` is only for
    the progress display.
    """
    inputs = _one_row_per_caption(records, stage) if runs_per_caption(stage) else records
    needs_result = inputs["wanted"]
    exceeds_limit = pc.greater(inputs["seconds"], stage.longest_seconds).fill_null(False)
    is_too_long = pc.and_(needs_result, exceeds_limit)
    may_compute = pc.and_not(needs_result, is_too_long)
    # The runner looks up every row's stored result, but computes a missing one only where "wanted" is true.
    runner_inputs = with_columns(inputs, {"key": result_keys(stage, inputs), "wanted": may_compute})

    audio_spec = stage.want  # the form of decoded audio that the stage reads, or None if it reads no decoded audio
    recompute = group.recompute
    is_missing = None
    is_waiting = None
    computed_count = 0
    if dry:
        results, is_missing = runner.find_missing(stage, runner_inputs, recompute)
    elif group.waits_for_gpu and stage.has_model:
        runner.derive_by_shortcuts(stage, runner_inputs)
        runner.progress.add(stage.name, seen=ingested_count)
        results, is_waiting = runner.find_missing(stage, runner_inputs, recompute)
    elif audio_spec:
        audio_cache = replace(runner.audio_cache_space.for_partition(partition_number), specs=(audio_spec,))
        results, computed_count = runner.get_or_compute(stage, runner_inputs, recompute, audio_cache, ingested_count)
        clear_cache_subfolder(audio_cache, audio_spec.subfolder)
    else:
        results, computed_count = runner.get_or_compute(stage, runner_inputs, recompute, None, ingested_count)

    stored_rejections = pc.if_else(needs_result, result_rejections(results), None)
    is_too_long_and_not_stored = pc.and_(is_too_long, results["shard"].is_null())
    detail = f"{stage.name} takes up to {stage.longest_seconds:,.0f} s. Cut it into spans or windows."
    too_long_rejection = pa.scalar(("too_long", detail, True), REJECTION_TYPE)
    rejections = pc.if_else(is_too_long_and_not_stored, too_long_rejection, stored_rejections)
    if is_waiting is not None:
        rejections = pc.if_else(is_waiting, pa.scalar((WAITING_FOR_GPU, group.name, False), REJECTION_TYPE), rejections)

    extra_columns = {}
    if isinstance(stage, TruncatingStage) and not dry:
        extra_columns = count_whole_captions(stage, inputs, results, runner, ingested_count)
    return _StageLookup(results, rejections, is_missing, computed_count, extra_columns)


def _result_columns(stage: Stage[Any], group: StageGroup, records: pa.Table, lookup: _StageLookup) -> dict[str, Any]:
    """Return the columns that one stage adds, under the names that `StageGroupResults` describes.

    These are where each result is stored, whether a dry run found it missing, and each of its values that is not an
    array. If the stage sets the records' `gain_db` or `captions`, the new column is included too.
    """
    column_by_name = {f"{stage.name}_at": result_locations(lookup.results), **lookup.extra_columns}
    if lookup.is_missing is not None:
        column_by_name[f"{stage.name}_lacking"] = lookup.is_missing

    column_name_by_field = {column.field: column.in_records for column in group.columns if column.stage == stage.name}
    for field in stage.schema:
        if not is_array(field):
            column_name = column_name_by_field.get(field.name, f"{stage.name}_{field.name}")
            column_by_name[column_name] = lookup.results[field.name]

    if stage.amends and stage.amends == group.amends:
        computed_values = lookup.results[stage.amends]
        column_by_name[stage.amends] = _amended_column(records, stage.amends, computed_values, lookup.is_missing)
    return column_by_name


def _amended_column(
    records: pa.Table, column: str, values: pa.ChunkedArray, is_missing: pa.ChunkedArray | None
) -> pa.ChunkedArray:
    """Return the records' new `gain_db` or `captions` column, given the `values` that a stage computed for it.

    A transcript becomes the caption only of a clip that has none. In a dry run, a missing value is replaced by a
    placeholder that matches no stored key, so that later stages count the record as work.
    """
    if column == "gain_db":
        return values if is_missing is None else pc.if_else(is_missing, np.nan, values)  # NaN is the placeholder

    if is_missing is not None:
        # The audio's hash is the placeholder for a transcript, since it differs from clip to clip.
        values = pc.if_else(is_missing, records["content"], values)
    with_transcripts = with_columns(records.select(["wanted", "role", "captions"]), {"transcript": values})
    captions = select_in_memory(_FILL_EMPTY_CAPTIONS_SQL, with_transcripts)[0]
    return captions.cast(records["captions"].type)


def _one_row_per_caption(records: pa.Table, stage: Stage[Any]) -> pa.Table:
    """Repeat each record once for each of its captions, which goes in the column `caption`.

    A stage that reads no audio also gets the empty caption, as the last row. Trainers use its result for
    classifier-free guidance.
    """
    captions = records["captions"].combine_chunks()
    record_row_of_caption = pc.list_parent_indices(captions)
    inputs = records.drop_columns(["captions", "verdict"]).take(record_row_of_caption)
    inputs = with_columns(inputs, {"caption": captions.flatten()})
    if stage.depends_on("audio"):
        return inputs
    inputs = with_columns(inputs, {"seconds": pa.nulls(len(inputs), pa.float64())})
    empty_caption = pa.Table.from_pylist([{"caption": "", "wanted": True}], inputs.schema)
    return pa.concat_tables([inputs, empty_caption])


def _empty_caption_location(lookup: _StageLookup) -> dict[str, Any] | None:
    """Return the {shard, row} of the empty caption's result, or None if a dry run found it missing.

    `_one_row_per_caption` makes the empty caption the last input.
    """
    if lookup.is_missing is not None and lookup.is_missing[-1].as_py():
        return None
    location: dict[str, Any] | None = result_locations(lookup.results)[-1].as_py()
    return location


def _group_by_record(
    records: pa.Table, caption_columns: dict[str, Any], caption_rejections: pa.ChunkedArray
) -> tuple[dict[str, pa.Array], pa.Array]:
    """Turn columns with one row for each caption into columns with one list for each record.

    Also return each record's rejection, which is that of its first rejected caption.
    """
    # The captions of record i are the rows from offsets[i] up to offsets[i + 1].
    offsets = np.append(0, np.cumsum(pc.list_value_length(records["captions"]))).astype(np.int32)
    caption_table = pa.table(caption_columns)
    list_column_by_name = {
        name: pa.ListArray.from_arrays(offsets, caption_table[name].combine_chunks()) for name in caption_columns
    }

    # For each record, find the first rejected caption from the record's start on. If that caption belongs to a later
    # record, this record has no rejection. A row past all the records is appended so that the search always finds one.
    rejected_rows = np.append(np.flatnonzero(caption_rejections.is_valid()), offsets[-1])
    next_rejected_index = rejected_rows.searchsorted(offsets[:-1]).clip(max=len(rejected_rows) - 1)
    next_rejected_row = rejected_rows[next_rejected_index]
    is_past_the_record = next_rejected_row >= offsets[1:]
    record_rejections = caption_rejections.take(pa.array(next_rejected_row, mask=is_past_the_record))
    return list_column_by_name, record_rejections


def read_with_results(
    records: Partition, results: Sequence[StageGroupResults], names: Sequence[str] | None = None
) -> pa.Table:
    """Read a partition and its stage results as one table, with only the columns in `names` if that is given.

    A record that had no `verdict` gets the rejection of the first stage group that refused it.
    """
    rejection_columns = [f"{result.group_name}_fault" for result in results]
    result_files = [path for result in results for path in result.files]
    combined = Partition(records.number, (*records.files, *result_files))
    table = combined.read([*names, *rejection_columns] if names else names)
    verdicts = pc.coalesce(*table.select(["verdict", *rejection_columns]).columns)
    return with_columns(table, {"verdict": verdicts})
