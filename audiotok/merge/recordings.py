"""The account of the recordings that were cut: where each one's seconds went."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from audiotok.cut.step import ACCOUNT, BY_VAD, SECONDS
from audiotok.io.database import Database
from audiotok.io.tables import Finished
from audiotok.merge.records import Done

LISTED = 1000  # in a summary. The version has them all.


class Recordings(NamedTuple):
    table: Finished
    summary: dict[str, Any]
    sources: list[str]
    searched: int  # for speech, as they have no subtitles


def account_for(db: Database, partitions: Sequence[Done]) -> Recordings | None:
    if not (tables := [kept.recordings for kept, _ in partitions if kept.recordings]):
        return None
    db.load("listed", ACCOUNT, (batch for it in tables for batch in pq.read_table(it.path).to_batches()))
    # A table may list one recording twice.
    db.create("recordings", "SELECT * EXCLUDE (id) FROM listed QUALIFY position = min(position) OVER (PARTITION BY id)")
    sums = ", ".join(f"round(coalesce(sum({it}), 0), 3) AS {it}" for it in SECONDS)
    [totals] = db.dicts(f"SELECT count(*) AS recordings, {sums} FROM recordings")
    each = db.dicts(f"SELECT * EXCLUDE (position) FROM recordings ORDER BY position LIMIT {LISTED}")
    searched = db.value("SELECT count(*) FROM recordings WHERE cut_by = ?", BY_VAD)
    sources = [name for (name,) in db.rows("SELECT DISTINCT source FROM recordings")]
    return Recordings(
        db.finish("FROM recordings", partitions[0][0].scratch), totals | {"each": each}, sources, searched
    )
