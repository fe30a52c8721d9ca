"""The merge step: the last verdicts on clips, which need the whole corpus, and the table of clips."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from attrs import frozen

from audiotok.audio.audio_stats import AUDIO_STAT_TYPES
from audiotok.ingest.read_sources import IngestTotals
from audiotok.io.database import Database, open_database, sql_identifier
from audiotok.io.scratch_tables import OrderedTable, Table, with_columns
from audiotok.recipe.filters.clip_ids import SPAN_SUFFIX
from audiotok.recipe.splits import Splits, choose_split
from audiotok.runtime.stage_runner import StageRunner
from audiotok.stages.base import Stage
from audiotok.steps.merge.corpus_records import (
    ProcessedPartition,
    count_rows_read,
    count_stage_inputs,
    empty_caption_locations,
    gather_records,
)
from audiotok.steps.merge.duplicates import (
    DuplicatePolicy,
    add_partial_copies,
    count_duplicates,
    describe_leaks,
    find_duplicates,
)
from audiotok.steps.merge.held_out import HeldOutRules
from audiotok.steps.merge.recording_extras import RECORDING_POSITION, write_cut_clips
from audiotok.steps.merge.recording_totals import RecordingTotals, total_recordings
from audiotok.store.stage_columns import Column
from audiotok.store.table_cache import TableCache

# Every clip has these, so no stage can give a column of the same name.
CLIP_FIELDS = (
    *("position", "id", "source", "row", "name", "audio", "cell", "start_s", "end_s", "speaker", "group", "split"),
    *("extras", "content", *AUDIO_STAT_TYPES, "captions", "soundprint"),
)

_REPEATED_CAPTIONS = """
    SELECT position, list(caption) AS given_before FROM (
        SELECT position, caption FROM (
            SELECT id, position, unnest(captions) AS caption FROM accepted SEMI JOIN repeated USING (id) WHERE {part})
        QUALIFY position > min(position) OVER (PARTITION BY id, caption)
    ) GROUP BY position"""


@dataclass(frozen=True)
class MergeConfig:
    stages: Sequence[Stage[Any]]
    columns: list[Column]
    splits: Splits
    held_out: HeldOutRules
    duplicates: DuplicatePolicy
    has_cut_sources: bool  # from recordings
    probe_folder: str  # names the stage that makes the prints
    recompute: bool  # to seek near copies again
    cache: TableCache
    named_ids: Sequence[str] = ()  # in conditions, each of which should match a row


@frozen
class MergedCorpus:
    gathered: Table  # every record, with its results
    rejections: Table  # `position` and `verdict`, for the records that this step rejected
    clips: OrderedTable
    duplicates: OrderedTable
    duplicate_counts: dict[str, int]
    leak_warning: str | None  # a warning
    warnings: list[str]  # of repairs, and the stages' own
    recordings: RecordingTotals | None
    input_counts: dict[str, int]  # by stage
    rows_read: dict[str, int]  # by source, as ingest counted them
    reading: IngestTotals
    empty_caption_at: dict[str, Any]  # by stage

    @contextmanager
    def open_database(self, **more: Table) -> Iterator[Database]:
        """A database of `clips`, `duplicates` and `records`, the last with every verdict so far."""
        own = {"gathered": self.gathered, "rejections": self.rejections, "clips": self.clips}
        with open_database(**own, duplicates=self.duplicates, **more) as db:
            db.view(
                "records",
                """SELECT gathered.* REPLACE (coalesce(gathered.verdict, rejections.verdict) AS verdict)
                FROM gathered LEFT JOIN rejections USING (position)""",
            )
            yield db


def merge_partitions(
    partitions: Sequence[ProcessedPartition], merging: MergeConfig, computer: StageRunner
) -> MergedCorpus:
    computer.save()
    scratch = partitions[0][0].scratch
    gathered = gather_records(partitions, partial(_dealt, merging.splits, merging.held_out))
    if merging.has_cut_sources:  # which so far share their recording's position
        with open_database(records=gathered) as db:
            numbered = f"""
                SELECT * REPLACE (row_number() OVER (ORDER BY position, start_s) AS position),
                    position AS {sql_identifier(RECORDING_POSITION)}
                FROM records"""
            gathered = db.to_parquet(numbered, scratch)
    with open_database(records=gathered) as db:
        _merge_rows(db, merging.columns)
        find_duplicates(
            db, "clips", "duplicates", merging.duplicates, merging.cache, merging.probe_folder, merging.recompute
        )
        if db.value("SELECT bool_or(start_s IS NOT NULL OR channel IS NOT NULL) FROM records"):
            add_partial_copies(db, "clips", "records", "duplicates", merging.duplicates)
        rejections = """
            FROM two_splits UNION ALL
            SELECT accepted.position, {
                reason: 'duplicate', detail: printf('%s copy of %s in %s', kind, copy_of, copy_of_split), broken: false}
            FROM accepted JOIN duplicates USING (id) WHERE dropped"""
        kept = "SELECT * EXCLUDE (soundprint) FROM clips ANTI JOIN (FROM duplicates WHERE dropped) USING (position)"
        return MergedCorpus(
            gathered,
            rejections=db.to_parquet(rejections, scratch),
            clips=write_cut_clips(db, kept, scratch)
            if merging.has_cut_sources
            else db.to_ordered_parquet(kept, scratch),
            duplicates=db.to_ordered_parquet("FROM duplicates", scratch),
            duplicate_counts=count_duplicates(db, "duplicates"),
            leak_warning=describe_leaks(db, "duplicates"),
            warnings=[*_warnings(db, merging.stages), *_repeated_captions(db), *_unmatched_ids(db, merging.named_ids)],
            recordings=total_recordings(db, partitions),
            input_counts=count_stage_inputs(db, merging.stages),
            rows_read=count_rows_read(partitions),
            reading=partitions[-1][0].reading,
            empty_caption_at=empty_caption_locations(partitions),
        )


def _warnings(db: Database, stages: Sequence[Stage[Any]]) -> list[str]:
    forms = {f"{stage.name}_warning": "{2}: {0:,}, such as {1}." for stage in stages if stage.warns}
    return [
        form.format(*row)
        for column, form in {"repair": "Clips whose file needed repair: {:,}, such as {}: {}.", **forms}.items()
        for row in db.rows(f"""
            SELECT count(*), arg_min(id, position), {column} FROM records WHERE {column} IS NOT NULL AND verdict IS NULL
            GROUP BY {column} ORDER BY {column}""")
    ]


def _repeated_captions(db: Database) -> Iterator[str]:
    [(count, position)] = db.rows("SELECT count(*), min(position) FROM repeats")
    if count:
        example = db.value("SELECT id FROM records WHERE position = ?", position)
        yield f"Rows that repeat a caption of their clip, which counts once: {count:,}, such as one of {example}."


def _unmatched_ids(db: Database, named_ids: Sequence[str]) -> Iterator[str]:
    if not named_ids:
        return
    known = "SELECT unnest([id, regexp_replace(id, ?, '')]) AS id FROM records"
    unmatched = db.rows(
        f"SELECT id FROM (SELECT unnest(?::VARCHAR[]) AS id) ANTI JOIN ({known}) USING (id) ORDER BY id",
        list(named_ids),
        SPAN_SUFFIX.pattern,
    )
    if unmatched:
        example = db.value("SELECT arg_min(id, position) FROM records")
        yield (
            f"Ids in the recipe's conditions that match no row: {len(unmatched):,}, such as {unmatched[0][0]}. "
            f"An id looks like {example}."
        )


def _dealt(splits: Splits, held_out: HeldOutRules, records: pa.Table) -> pa.Table:
    """Add the split that each record is held out in, and the one that it would get if nothing else named one."""
    records = with_columns(records, {"held_split": held_out.splits(records)})
    groups = pc.coalesce(records["group_name"], records["digest"]).fill_null("")
    if len(splits) == 1:
        return with_columns(records, {"dealt_split": pa.repeat(next(iter(splits)), len(records))})
    distinct = groups.unique()
    dealt = pa.array([choose_split(group, splits) for group in distinct.to_pylist()])
    return with_columns(records, {"dealt_split": dealt.take(pc.index_in(groups, distinct))})


def _merge_rows(db: Database, columns: list[Column]) -> None:
    """Make `two_splits`, the verdicts on rows that contradict an earlier one; `accepted`, the other rows; and `clips`.

    Rows of one clip merge: their captions in order, and all else from the first. A caption that an earlier row
    gave counts once, and is listed in `repeats`.
    """
    db.create("repeated", "SELECT id, count(*) AS rows FROM records WHERE role = 'clip' GROUP BY id HAVING rows > 1")
    repeated_rows = db.value("SELECT coalesce(sum(rows), 0)::BIGINT FROM repeated")
    db.create(
        "two_splits",
        """
        SELECT position, {
            reason: 'malformed_row', detail: 'an earlier row puts this clip in ' || first_split, broken: true
        } AS verdict
        FROM records JOIN (
            SELECT id, arg_min(split, position) AS first_split FROM records SEMI JOIN repeated USING (id) GROUP BY id
        ) USING (id) WHERE records.verdict IS NULL AND split <> first_split""",
    )
    db.view("accepted", "FROM records ANTI JOIN two_splits USING (position) WHERE role = 'clip' AND verdict IS NULL")

    def carried(per_caption: bool) -> dict[str, str]:
        """A version holds a stage's values themselves, and of its arrays, where they lie."""
        own = [column for column in columns if column.per_caption == per_caption]
        places = {f"{column.stage}_at": f"{column.stage}_at" for column in own if column.is_array}
        return {column.name: column.in_records for column in own if not column.is_array} | places

    db.create_in_parts("repeats", _REPEATED_CAPTIONS, repeated_rows, "id")
    is_new = (
        "list_transform(captions, lambda caption: NOT coalesce(list_contains(repeats.given_before, caption), false))"
    )
    lists = {"captions": "captions", **carried(per_caption=True)}
    joined = [
        f"flatten(list(list_where({column}, {is_new}) ORDER BY position)) AS {column}" for column in lists.values()
    ]
    db.create_in_parts(
        "merged",
        f"""
        SELECT id, min(position) AS position,
            coalesce(arg_min(held_split, position), arg_min(split, position)) AS split,
            {", ".join(joined)}
        FROM accepted SEMI JOIN repeated USING (id) LEFT JOIN repeats USING (position) WHERE {{part}} GROUP BY id""",
        repeated_rows,
        "id",
    )
    # Before the join, which would otherwise give each of a clip's rows all of its captions.
    firsts = "FROM accepted ANTI JOIN merged ON accepted.id = merged.id AND accepted.position <> merged.position"
    of_clip = [f"first.{it} AS {sql_identifier(name)}" for name, it in carried(per_caption=False).items()]
    of_captions = [f"coalesce(merged.{it}, first.{it}) AS {sql_identifier(name)}" for name, it in lists.items()]
    db.view(
        "clips",
        f"""
        SELECT position, first.id, source, row, first.audio AS name, path AS audio, cell, start_s, end_s, speaker,
            group_name AS "group", coalesce(merged.split, held_split, first.split, dealt_split) AS split,
            extras, content, {", ".join([*AUDIO_STAT_TYPES, *of_clip, *of_captions])}, soundprint
        FROM ({firsts}) AS first LEFT JOIN merged USING (position)""",
    )
