"""The ledger step, which lists every input row once, as accepted or with the reason for its rejection.

The ledger is the last table of a version, so this step returns a version that is staged: complete, but not published.
In SQL, `records` has one record for a row that is a clip, and one for each side of a row that is a vote. A record's
`verdict` is its rejection or null. `verdict.broken` is true if the input is faulty, and false if a rule turned it down.

A version is one published state of the dataset. A source is one of the recipe's inputs, such as a table. The scratch
folder is the run's temporary folder. The ledger's columns are `source`, `row`, `audio`, the rejection's `reason`,
`detail` and `broken` (all null for an accepted row), and `signature`, a hash that identifies the row across runs.
"""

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

# A signature identifies a row across runs. The `max_rejected` gate uses it to tell which rows are new or changed.
_SIGNATURE_SQL = "md5(to_json([source, audio, content, if(verdict.broken, verdict.reason, '')] || captions))"
# All clips that were cut from a recording have its row number. So each is named by its id, which includes its span,
# without the leading "SOURCE/".
_CLIP_ROWS_SQL = f"""
    SELECT
        position,
        source,
        row,
        if(source IN (FROM cut_sources), id[length(source) + 2:], audio) AS audio,
        verdict.reason,
        verdict.detail,
        verdict.broken,
        {_SIGNATURE_SQL} AS signature
    FROM records
    WHERE role = 'clip'"""
# A row of a pair table may have two records. It is named by the audio of its first rejected record, if it has one.
_PAIR_ROWS_SQL = f"""
    SELECT position, source, row, audio, pair_verdict.reason, pair_verdict.detail, pair_verdict.broken, signature
    FROM (
        SELECT
            min(position) AS position,
            source,
            row,
            any_value(pair_verdict) AS pair_verdict,
            arg_min(audio, (verdict IS NULL, position)) AS audio,
            md5(min({_SIGNATURE_SQL}) || max({_SIGNATURE_SQL})) AS signature
        FROM records
        JOIN (SELECT position, verdict AS pair_verdict FROM pair_verdicts) USING (position)
        WHERE role <> 'clip'
        GROUP BY source, row
    )"""
_LEDGER_SQL = f"{_CLIP_ROWS_SQL} UNION ALL {_PAIR_ROWS_SQL}"
# The sample takes the first row of each reason, then the second of each, and so on. So a common reason cannot crowd out
# a rare reason. DuckDB's `min(x, n)` returns a list of the n smallest values.
_SAMPLE_REJECTS_SQL = f"""
    WITH by_reason AS (
        SELECT min(position, {SAMPLE_REJECTS}) AS first_positions FROM ledger WHERE reason IS NOT NULL GROUP BY reason
    ), ranked AS (
        SELECT unnest(first_positions) AS position, generate_subscripts(first_positions, 1) AS rank FROM by_reason
    )
    SELECT source, row, audio, reason, detail
    FROM ledger
    WHERE position IN (SELECT position FROM ranked ORDER BY rank, position LIMIT {SAMPLE_REJECTS})
    ORDER BY position"""


@frozen
class StagedVersion:
    """A version whose tables are complete in the run's scratch folder, but which is not published yet."""

    merged: MergedCorpus
    pairs: PairsResult
    ledger: OrderedTable
    ledger_rows: dict[str, int]  # how many rows the ledger has for each source
    reject_counts: dict[str, int]  # how many rows were rejected for each reason
    sample_rejects: list[dict[str, Any]]  # up to `SAMPLE_REJECTS` rejected rows
    clips: int  # how many clips were accepted
    hours: float  # the total length of those clips
    splits: set[str]  # the splits that have at least one clip or pair

    @property
    def rows(self) -> dict[str, int]:
        """Return how many input rows were "read", "accepted" and "rejected"."""
        rejected = sum(self.reject_counts.values())
        return {
            "read": sum(self.merged.rows_read.values()),
            "accepted": sum(self.ledger_rows.values()) - rejected,
            "rejected": rejected,
        }

    @property
    def warnings(self) -> list[str]:
        """Return the warnings of the steps from ingest to pairs."""
        merged = self.merged
        leak_warnings = [merged.leak_warning] if merged.leak_warning else []
        return [*merged.ingest_totals.warnings, *merged.warnings, *self.pairs.warnings, *leak_warnings]

    @property
    def tables(self) -> dict[str, OrderedTable]:
        """Return the tables whose rows identify this version, by name."""
        return {
            "clips": self.merged.clips,
            "pairs": self.pairs.pairs,
            "ledger": self.ledger,
            "duplicates": self.merged.duplicates,
        } | ({"edits": self.merged.edits} if self.merged.edits else {})

    def open_database(self) -> AbstractContextManager[Database]:
        """Open a database with the run's `records` and the version's `clips`, `pairs`, `ledger` and `duplicates`."""
        return self.merged.open_database(pairs=self.pairs.pairs, ledger=self.ledger)


def build_ledger(merged: MergedCorpus, pairs: PairsResult) -> StagedVersion:
    """Write the ledger to the scratch folder, and return it with the version's other tables and their totals."""
    scratch = os.path.dirname(merged.clips.path)
    cut_sources = merged.recordings.sources if merged.recordings else []
    with merged.open_database(pair_verdicts=pairs.verdicts, pairs=pairs.pairs) as db:
        # `_LEDGER_SQL` reads this table of the names of the sources whose recordings were cut into clips.
        db.create("cut_sources", "SELECT unnest(?::VARCHAR[])", cut_sources)
        ledger = db.to_ordered_parquet(_LEDGER_SQL, scratch)
        db.attach("ledger", ledger)

        rows_by_source = db.rows("SELECT source, count(*) FROM ledger GROUP BY source")
        rows_by_reason = db.rows(
            "SELECT reason, count(*) FROM ledger WHERE reason IS NOT NULL GROUP BY reason ORDER BY reason"
        )
        [(clip_count, seconds)] = db.rows("SELECT count(*), coalesce(sum(seconds), 0) FROM clips")
        splits = {split for (split,) in db.rows("SELECT split FROM clips UNION SELECT split FROM pairs")}
        return StagedVersion(
            merged=merged,
            pairs=pairs,
            ledger=ledger,
            ledger_rows=dict(rows_by_source),
            reject_counts=dict(rows_by_reason),
            sample_rejects=db.dicts(_SAMPLE_REJECTS_SQL),
            clips=clip_count,
            hours=round(seconds / 3600, 6),
            splits=splits,
        )


def check_row_counts(staged: StagedVersion) -> None:
    """Raise AudiotokError unless, for each source, the ledger has exactly as many rows as were read."""
    for source in sorted(staged.merged.rows_read.keys() | staged.ledger_rows.keys()):
        read_count = staged.merged.rows_read.get(source, 0)
        ledger_count = staged.ledger_rows.get(source, 0)
        if read_count != ledger_count:
            raise internal_error(
                f"{read_count:,} rows were read from {source}, but {ledger_count:,} were accepted or rejected"
            )


def internal_error(problem: str) -> AudiotokError:
    """Return the error for a failed consistency check, which tells the user that their data is not the cause."""
    return AudiotokError(
        f"Nothing was published: {problem}. This is a fault in audiotok or in the store's cache, not in your data. "
        "Run with --recompute ingest, and if it stays, report it."
    )
