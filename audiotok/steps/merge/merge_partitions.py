"""The merge step, which builds the table of clips and makes the rejections that need the whole corpus.

Earlier steps work on one partition, a slice of the corpus that fits in memory. This step joins all partitions' records
(one for each row of a source, or each side of a vote), merges the rows that name the same audio, assigns splits and
finds duplicates. In SQL, `position` is a record's place in the corpus, and `verdict` is its rejection or null.

A source is one of the recipe's inputs, such as a table. A stage is a computation that runs on every clip, and stores
its results in Parquet files called shards. A span is a part of a recording. The scratch folder is the run's temporary
folder. A record's `group_name`, such as a speaker, names the clips that must all be in the same split.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from attrs import frozen

from audiotok.audio.audio_stats import AUDIO_STAT_TYPES
from audiotok.ingest.edits.read_edits import Edits
from audiotok.ingest.read_sources import IngestTotals
from audiotok.io.database import Database, open_database, sql_identifier
from audiotok.io.scratch_tables import OrderedTable, Table, with_columns
from audiotok.recipe.splits import Splits, choose_split
from audiotok.runtime.stage_runner import StageRunner
from audiotok.stages.base import Stage
from audiotok.steps.merge.applied_edits import edit_warnings, write_edits_table
from audiotok.steps.merge.corpus_records import (
    ProcessedPartition,
    count_rows_read,
    count_stage_inputs,
    empty_caption_locations,
    gather_records,
    scratch_folder_of,
)
from audiotok.steps.merge.duplicates import (
    DuplicatePolicy,
    add_partial_copies,
    count_duplicates,
    describe_leaks,
    find_duplicates,
)
from audiotok.steps.merge.held_out import HeldOutRules
from audiotok.steps.merge.merge_rows import merge_rows
from audiotok.steps.merge.merge_warnings import collect_merge_warnings, unheard_voice_warnings
from audiotok.steps.merge.recording_extras import RECORDING_POSITION, write_cut_clips
from audiotok.steps.merge.recording_totals import RecordingTotals, recording_warnings, total_recordings
from audiotok.store.stage_columns import Column
from audiotok.store.table_cache import TableCache

# Every clip has these columns, so no stage may add a column with one of these names.
CLIP_FIELDS = (
    "position",
    "id",
    "source",
    "row",
    "name",
    "audio",
    "cell",
    "start_s",
    "end_s",
    "speaker",
    "group",
    "split",
    "extras",
    "content",
    *AUDIO_STAT_TYPES,
    "captions",
    "soundprint",
)

# The records that this step rejects: rows that name a second split for their clip, and all rows of a dropped duplicate.
_REJECTIONS_SQL = """
    FROM split_conflicts
    UNION ALL
    SELECT
        accepted.position,
        {reason: 'duplicate', detail: printf('%s copy of %s in %s', kind, copy_of, copy_of_split), broken: false}
    FROM accepted JOIN duplicates USING (id)
    WHERE dropped"""
# A duplicate that an edit keeps is not dropped. The rows of a clip whose text an edit gives all have that same text.
_EXEMPT_EDITED_CLIPS_SQL = """
    UPDATE duplicates SET dropped = false WHERE id IN (SELECT id FROM records WHERE is_kept);
    DELETE FROM repeated_captions WHERE position IN (SELECT position FROM records WHERE has_edited_text)"""
_KEPT_CLIPS_SQL = "SELECT * EXCLUDE (soundprint) FROM clips ANTI JOIN (FROM duplicates WHERE dropped) USING (position)"


@dataclass(frozen=True)
class MergeConfig:
    """The parts of a recipe and of a run that the merge step needs."""

    stages: Sequence[Stage[Any]]
    columns: list[Column]  # the columns that those stages compute
    splits: Splits  # each split's share of the corpus
    held_out: HeldOutRules
    duplicates: DuplicatePolicy
    has_cut_sources: bool  # some source cuts its recordings into clips
    probe_folder: str  # identifies the stage that computes acoustic fingerprints, for the cache key
    recompute: bool  # search for near duplicates from scratch, ignoring the cached search
    cache: TableCache
    named_ids: Sequence[str] = ()  # the clip ids in the recipe's conditions, each of which should match a row
    voice_names: Sequence[str] = ()  # the speaker stage's `voices`, each of which should match a clip
    edits: Edits | None = None  # None unless there is at least one edit
    reads_every_row: bool = True  # False for a trial, in which most edits match nothing


@frozen
class MergedCorpus:
    """The result of the merge step. Its tables are files in the run's scratch folder."""

    gathered: Table  # every record, with its stage results
    rejections: Table  # the `position` and `verdict` of each record that this step rejected
    clips: OrderedTable
    duplicates: OrderedTable
    duplicate_counts: dict[str, int]
    leak_warning: str | None  # about duplicates that remain in different splits
    warnings: list[str]
    recordings: RecordingTotals | None  # None if no recording was cut
    input_counts: dict[str, int]  # how many clips or captions each stage has as inputs
    rows_read: dict[str, int]  # how many rows ingest read from each source, plus the rows that cutting added
    ingest_totals: IngestTotals
    empty_caption_at: dict[str, Any]  # the shard and row of each text stage's result for the empty caption
    edits: OrderedTable | None = None  # the edits that were applied, if there were any
    has_multi_row_clips: bool = True  # False if no two rows name the same clip

    @contextmanager
    def open_database(self, **extra_tables: Table) -> Iterator[Database]:
        """Open a database with this result's tables, the `extra_tables`, and the view `records`.

        `records` is `gathered` with this step's rejections added to its `verdict` column.
        """
        with open_database(
            gathered=self.gathered,
            rejections=self.rejections,
            clips=self.clips,
            duplicates=self.duplicates,
            **extra_tables,
        ) as db:
            db.view(
                "records",
                """
                SELECT gathered.* REPLACE (coalesce(gathered.verdict, rejections.verdict) AS verdict)
                FROM gathered LEFT JOIN rejections USING (position)""",
            )
            yield db


def merge_partitions(
    partitions: Sequence[ProcessedPartition], config: MergeConfig, runner: StageRunner
) -> MergedCorpus:
    """Join all partitions, merge the rows of each clip, assign splits, and find duplicates.

    Write the kept clips, the duplicates and this step's rejections to the scratch folder. Return them with the corpus's
    totals and warnings.
    """
    runner.save()  # every stage has finished, so save its index and its speed for the next run
    scratch = scratch_folder_of(partitions)
    last_partition, _ = partitions[-1]
    records = gather_records(partitions, partial(_add_split_columns, config.splits, config.held_out))
    if config.has_cut_sources:
        records = _renumber_cut_clips(records, scratch)

    with open_database(records=records) as db:
        merge_rows(db, config.columns)  # creates `clips`, `accepted` and `split_conflicts`
        # This creates `duplicates`. `add_partial_copies` adds the spans that overlap a span in another split.
        find_duplicates(db, config.duplicates, config.cache, config.probe_folder, config.recompute)
        has_spans = db.value("SELECT bool_or(start_s IS NOT NULL OR channel IS NOT NULL) FROM records")
        if has_spans and db.value("SELECT min(split) <> max(split) FROM clips"):
            add_partial_copies(db, config.duplicates)

        if config.edits:
            db.rows(_EXEMPT_EDITED_CLIPS_SQL)

        rejections = db.to_parquet(_REJECTIONS_SQL, scratch)
        if config.has_cut_sources:
            clips = write_cut_clips(db, _KEPT_CLIPS_SQL, scratch)
        else:
            clips = db.to_ordered_parquet(_KEPT_CLIPS_SQL, scratch)
        edits_table = write_edits_table(db, config.edits, scratch) if config.edits else None
        return MergedCorpus(
            edits=edits_table,
            has_multi_row_clips=db.value("SELECT count(*) > 0 FROM multi_row_clips"),
            gathered=records,
            rejections=rejections,
            clips=clips,
            duplicates=db.to_ordered_parquet("FROM duplicates", scratch),
            duplicate_counts=count_duplicates(db),
            leak_warning=describe_leaks(db),
            warnings=[
                *recording_warnings(partitions),
                *collect_merge_warnings(db, config.stages, config.named_ids),
                *(edit_warnings(db, config.edits) if config.edits and config.reads_every_row else ()),
                *unheard_voice_warnings(db, config.voice_names),
            ],
            recordings=total_recordings(db, partitions),
            input_counts=count_stage_inputs(db, config.stages),
            rows_read=count_rows_read(partitions),
            ingest_totals=last_partition.ingest_totals,
            empty_caption_at=empty_caption_locations(partitions),
        )


def _add_split_columns(splits: Splits, held_out: HeldOutRules, records: pa.Table) -> pa.Table:
    """Add two candidate splits to each record: `held_split` and `hashed_split`.

    `held_split` comes from the recipe's `held_out` rules, and may be null. `hashed_split` is the fallback for a clip
    whose split neither those rules nor its own row give.
    """
    return with_columns(
        records, {"held_split": held_out.splits(records), "hashed_split": _assign_splits(records, splits)}
    )


def _assign_splits(records: pa.Table, splits: Splits) -> pa.Array | pa.ChunkedArray:
    """Return each record's split, chosen by a hash of its group, or if it has no group, of its audio file's digest."""
    if len(splits) == 1:
        [only_split] = splits
        return pa.repeat(only_split, len(records))
    groups = pc.coalesce(records["group_name"], records["digest"]).fill_null("")
    # Each distinct group is hashed once, and its split is then copied to all its records.
    distinct_groups = groups.unique()
    split_of_distinct_group = pa.array([choose_split(group, splits) for group in distinct_groups.to_pylist()])
    return split_of_distinct_group.take(pc.index_in(groups, distinct_groups))


def _renumber_cut_clips(records: Table, scratch: str) -> Table:
    """Give every record a `position` of its own, and keep its old position in the column `RECORDING_POSITION`.

    Until now, all clips that were cut from one recording have had that recording's position. A rejected cue may
    start at the same time as a clip or another rejected cue, so the start alone does not decide their order.
    """
    query = f"""
        SELECT
            * REPLACE (row_number() OVER (ORDER BY position, start_s, end_s, verdict.detail) AS position),
            position AS {sql_identifier(RECORDING_POSITION)}
        FROM records"""
    with open_database(records=records) as db:
        return db.to_parquet(query, scratch)
