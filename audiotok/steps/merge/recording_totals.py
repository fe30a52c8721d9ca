"""The account of the recordings that were cut: where each one's seconds went."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from audiotok.io.database import Database
from audiotok.io.scratch_tables import OrderedTable
from audiotok.steps.cut.cut_recordings import CUT_BY_VAD, DURATION_COLUMNS, RECORDING_SCHEMA
from audiotok.steps.merge.corpus_records import ProcessedPartition

LISTED = 1000  # in a summary. The version has them all.


class RecordingTotals(NamedTuple):
    table: OrderedTable
    summary: dict[str, Any]
    sources: list[str]
    vad_count: int  # for speech, as they have no subtitles


def total_recordings(db: Database, partitions: Sequence[ProcessedPartition]) -> RecordingTotals | None:
    if not (tables := [kept.recordings for kept, _ in partitions if kept.recordings]):
        return None
    db.load("listed", RECORDING_SCHEMA, (batch for it in tables for batch in pq.read_table(it.path).to_batches()))
    # A table may list one recording twice.
    db.create("recordings", "SELECT * EXCLUDE (id) FROM listed QUALIFY position = min(position) OVER (PARTITION BY id)")
    sums = ", ".join(f"round(coalesce(sum({it}), 0), 3) AS {it}" for it in DURATION_COLUMNS)
    [totals] = db.dicts(f"SELECT count(*) AS recordings, {sums} FROM recordings")
    each = db.dicts(f"SELECT * EXCLUDE (position) FROM recordings ORDER BY position LIMIT {LISTED}")
    searched = db.value("SELECT count(*) FROM recordings WHERE cut_by = ?", CUT_BY_VAD)
    sources = [name for (name,) in db.rows("SELECT DISTINCT source FROM recordings")]
    return RecordingTotals(
        db.to_ordered_parquet("FROM recordings", partitions[0][0].scratch), totals | {"each": each}, sources, searched
    )
