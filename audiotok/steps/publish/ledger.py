"""The ledger step: each row once, with its verdict. With it, a version is all drafted."""

import os
from contextlib import AbstractContextManager
from typing import Any

from attrs import frozen

from audiotok.errors import AudiotokError
from audiotok.io.database import Database
from audiotok.io.scratch_tables import OrderedTable
from audiotok.steps.merge.merge_partitions import MergedCorpus
from audiotok.steps.pairs.build_pairs import PairsResult

SAMPLE_REJECTS = 200

# By its signature, the gates know a row on the next night.
_SIGNATURE = "md5(to_json([source, audio, content, if(verdict.broken, verdict.reason, '')] || captions))"
_LEDGER = f"""
    SELECT position, source, row, if(source IN (FROM cut_sources), id[length(source) + 2:], audio) AS audio,
        verdict.reason, verdict.detail, verdict.broken, {_SIGNATURE} AS signature
    FROM records WHERE role = 'clip'
    UNION ALL
    SELECT position, source, row, audio, of_pair.reason, of_pair.detail, of_pair.broken, signature FROM (
        SELECT min(position) AS position, source, row, any_value(of_pair) AS of_pair,
            arg_min(audio, (verdict IS NULL, position)) AS audio,
            md5(min({_SIGNATURE}) || max({_SIGNATURE})) AS signature
        FROM records JOIN (SELECT position, verdict AS of_pair FROM pair_verdicts) USING (position)
        WHERE role <> 'clip' GROUP BY source, row
    )"""
# Every reason takes its turn, so that a common one does not hide a rare one.
_SAMPLE = f"""
    SELECT source, row, audio, reason, detail FROM ledger WHERE position IN (
        SELECT position FROM (
            SELECT unnest(firsts) AS position, generate_subscripts(firsts, 1) AS nth FROM (
                SELECT min(position, {SAMPLE_REJECTS}) AS firsts FROM ledger WHERE reason IS NOT NULL GROUP BY reason)
        ) ORDER BY nth, position LIMIT {SAMPLE_REJECTS}
    ) ORDER BY position"""


@frozen
class StagedVersion:
    merged: MergedCorpus
    pairs: PairsResult
    ledger: OrderedTable
    ledger_rows: dict[str, int]  # rows by source, as the ledger has them
    reject_counts: dict[str, int]  # rejected rows
    sample_rejects: list[dict[str, Any]]
    clips: int
    hours: float
    splits: set[str]  # that have a clip or a pair

    @property
    def rows(self) -> dict[str, int]:
        rejected = sum(self.reject_counts.values())
        return {
            "read": sum(self.merged.rows_read.values()),
            "accepted": sum(self.ledger_rows.values()) - rejected,
            "rejected": rejected,
        }

    @property
    def tables(self) -> dict[str, OrderedTable]:
        merged = self.merged
        return {
            "clips": merged.clips,
            "pairs": self.pairs.pairs,
            "ledger": self.ledger,
            "duplicates": merged.duplicates,
        }

    def open_database(self) -> AbstractContextManager[Database]:
        """A database of `records`, and of the version's `clips`, `pairs`, `ledger` and `duplicates`."""
        return self.merged.open_database(pairs=self.pairs.pairs, ledger=self.ledger)


def build_ledger(merged: MergedCorpus, pairs: PairsResult) -> StagedVersion:
    with merged.open_database(pair_verdicts=pairs.verdicts, pairs=pairs.pairs) as db:
        # A recording's clips share its row, so each is named with its span.
        db.create("cut_sources", "SELECT unnest(?::VARCHAR[])", merged.recordings.sources if merged.recordings else [])
        db.attach("ledger", ledger := db.to_ordered_parquet(_LEDGER, os.path.dirname(merged.clips.path)))
        [(clips, seconds)] = db.rows("SELECT count(*), coalesce(sum(seconds), 0) FROM clips")
        return StagedVersion(
            merged,
            pairs,
            ledger,
            ledger_rows=dict(db.rows("SELECT source, count(*) FROM ledger GROUP BY source")),
            reject_counts=dict(
                db.rows("SELECT reason, count(*) FROM ledger WHERE reason IS NOT NULL GROUP BY 1 ORDER BY 1")
            ),
            sample_rejects=db.dicts(_SAMPLE),
            clips=clips,
            splits={it for (it,) in db.rows("SELECT split FROM clips UNION SELECT split FROM pairs")},
            hours=round(seconds / 3600, 6),
        )


def check_row_counts(draft: StagedVersion) -> None:
    for source in sorted(draft.merged.rows_read.keys() | draft.ledger_rows.keys()):
        if (read := draft.merged.rows_read.get(source, 0)) != (entered := draft.ledger_rows.get(source, 0)):
            raise internal_error(f"{read:,} rows were read from {source}, but {entered:,} were accepted or rejected")


def internal_error(what: str) -> AudiotokError:
    return AudiotokError(
        f"Nothing was published: {what}. This is a fault in audiotok or in the store's cache, not in your data. "
        "Run with --recompute ingest, and if it stays, report it."
    )
