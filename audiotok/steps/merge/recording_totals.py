"""Add up, for the recordings that were cut into clips, how many seconds were kept and how many were lost.

A partition is a slice of the corpus that fits in memory. The cut step gave each partition a table with a row for each
recording. Its columns are `position` (the place in the corpus), `id`, `source` (the name of the recipe's input),
`audio`, `cut_by`, `clips`, and the `DURATION_COLUMNS`: `seconds`, `kept`, `silent`, `too_short` and `too_long`. It
also has `TEXT_COLUMNS`, for recordings that were cut by a text, `SPEAKER_DURATION_COLUMNS`, for those that were cut
at speaker turns, and `WORK_COLUMNS`, which count the models' work.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.io.counted_warnings import format_warnings
from audiotok.io.database import Database
from audiotok.io.scratch_tables import OrderedTable, Table
from audiotok.steps.cut.cut_spans import (
    DURATION_COLUMNS,
    RECORDING_SCHEMA,
    SPEAKER_DURATION_COLUMNS,
    TEXT_COLUMNS,
    TEXT_DURATION_COLUMNS,
    WORK_COLUMNS,
)
from audiotok.steps.cut.model_work import ModelWork
from audiotok.steps.merge.corpus_records import ProcessedPartition, scratch_folder_of

MAX_LISTED_RECORDINGS = 1000  # in a run's summary; the published table has all of them


class RecordingTotals(NamedTuple):
    """The result of cutting, for all the recordings of a corpus."""

    table: OrderedTable  # one row per recording, which is published as the version's `recordings` table
    summary: dict[str, Any]  # the total seconds of each kind, and under "each" the first recordings' rows
    sources: list[str]  # the names of the sources that had recordings
    vad_count: int  # how many recordings needed voice activity detection
    windows: ModelWork | None = None  # the windows whose words Whisper times, if any recording needs that
    segmentations: ModelWork | None = None  # the recordings in which a model finds the speakers' turns


def total_recordings(db: Database, partitions: Sequence[ProcessedPartition]) -> RecordingTotals | None:
    """Combine the partitions' tables of cut recordings and sum their seconds. Return None if nothing was cut."""
    tables = [partition.recordings for partition, _ in partitions if partition.recordings]
    if not tables:
        return None
    db.load("listed_recordings", RECORDING_SCHEMA, _read_all_batches(tables))
    # The user's table may list a recording twice. Only the first listing counts.
    db.create("first_listings", "FROM listed_recordings QUALIFY position = min(position) OVER (PARTITION BY id)")
    has_texts = db.value("SELECT count(text_words) > 0 FROM first_listings")
    has_turns = db.value("SELECT count(segmentation) > 0 FROM first_listings")
    unpublished_columns = ["id", *WORK_COLUMNS]
    if not has_texts:
        unpublished_columns += TEXT_COLUMNS
    if not has_turns:
        unpublished_columns += SPEAKER_DURATION_COLUMNS
    db.create("recordings", f"SELECT * EXCLUDE ({', '.join(unpublished_columns)}) FROM first_listings")

    all_durations = (*DURATION_COLUMNS, *TEXT_DURATION_COLUMNS, *SPEAKER_DURATION_COLUMNS)
    duration_columns = [column for column in all_durations if column not in unpublished_columns]
    sums = [f"round(coalesce(sum({column}), 0), 3) AS {column}" for column in duration_columns]
    if has_texts:
        sums += [f"sum({column})::BIGINT AS {column}" for column in ("text_words", "unread_words")]
    [totals] = db.dicts(f"SELECT count(*) AS recordings, {', '.join(sums)} FROM recordings")
    first_recordings = db.dicts(
        f"SELECT * EXCLUDE (position) FROM recordings ORDER BY position LIMIT {MAX_LISTED_RECORDINGS}"
    )
    return RecordingTotals(
        table=db.to_ordered_parquet("FROM recordings", scratch_folder_of(partitions)),
        summary=totals | {"each": first_recordings},
        sources=[name for (name,) in db.rows("SELECT DISTINCT source FROM recordings")],
        vad_count=db.value("SELECT count(*) FROM first_listings WHERE used_vad"),
        windows=_total_work(db, "windows"),
        segmentations=_total_work(db, "segmentation"),
    )


def _total_work(db: Database, column: str) -> ModelWork | None:
    """Return the sum of a column that counts a model's work, or None if no recording has a value in it."""
    [sums] = db.rows(f"SELECT {', '.join(f'sum({column}.{field})' for field in ModelWork._fields)} FROM first_listings")
    return None if sums[0] is None else ModelWork(*sums)


def recording_warnings(partitions: Sequence[ProcessedPartition]) -> list[str]:
    """Return the warnings about the recordings that were cut or windowed, each with its count in the whole corpus."""
    return format_warnings(warning for partition, _ in partitions for warning in partition.warnings)


def _read_all_batches(tables: list[Table]) -> Iterator[pa.RecordBatch]:
    """Yield the rows of these Parquet files in batches, one file after another."""
    for table in tables:
        yield from pq.read_table(table.path).to_batches()
