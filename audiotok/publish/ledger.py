"""The ledger step: each row once, with its verdict. With it, a version is all drafted."""

import os
from contextlib import AbstractContextManager
from typing import Any

from attrs import frozen

from audiotok.errors import AudiotokError
from audiotok.io.database import Database
from audiotok.io.tables import Finished
from audiotok.merge.step import Merged
from audiotok.pairs.step import Pairs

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
class Draft:
    merged: Merged
    pairs: Pairs
    ledger: Finished
    entered: dict[str, int]  # rows by source, as the ledger has them
    reasons: dict[str, int]  # rejected rows
    some_rejects: list[dict[str, Any]]
    clips: int
    hours: float
    splits: set[str]  # that have a clip or a pair

    @property
    def rows(self) -> dict[str, int]:
        rejected = sum(self.reasons.values())
        return {
            "read": sum(self.merged.rows_read.values()),
            "accepted": sum(self.entered.values()) - rejected,
            "rejected": rejected,
        }

    @property
    def tables(self) -> dict[str, Finished]:
        merged = self.merged
        return {
            "clips": merged.clips,
            "pairs": self.pairs.pairs,
            "ledger": self.ledger,
            "duplicates": merged.duplicates,
        }

    def opened(self) -> AbstractContextManager[Database]:
        """A database of `records`, and of the version's `clips`, `pairs`, `ledger` and `duplicates`."""
        return self.merged.opened(pairs=self.pairs.pairs, ledger=self.ledger)


def draw_up(merged: Merged, pairs: Pairs) -> Draft:
    with merged.opened(pair_verdicts=pairs.verdicts, pairs=pairs.pairs) as db:
        # A recording's clips share its row, so each is named with its span.
        db.create("cut_sources", "SELECT unnest(?::VARCHAR[])", merged.recordings.sources if merged.recordings else [])
        db.attach("ledger", ledger := db.finish(_LEDGER, os.path.dirname(merged.clips.path)))
        [(clips, seconds)] = db.rows("SELECT count(*), coalesce(sum(seconds), 0) FROM clips")
        return Draft(
            merged,
            pairs,
            ledger,
            entered=dict(db.rows("SELECT source, count(*) FROM ledger GROUP BY source")),
            reasons=dict(db.rows("SELECT reason, count(*) FROM ledger WHERE reason IS NOT NULL GROUP BY 1 ORDER BY 1")),
            some_rejects=db.dicts(_SAMPLE),
            clips=clips,
            splits={it for (it,) in db.rows("SELECT split FROM clips UNION SELECT split FROM pairs")},
            hours=round(seconds / 3600, 6),
        )


def check_account(draft: Draft) -> None:
    for source in sorted(draft.merged.rows_read.keys() | draft.entered.keys()):
        if (read := draft.merged.rows_read.get(source, 0)) != (entered := draft.entered.get(source, 0)):
            raise fault_of_ours(f"{read:,} rows were read from {source}, but {entered:,} were accepted or rejected")


def fault_of_ours(what: str) -> AudiotokError:
    return AudiotokError(
        f"Nothing was published: {what}. This is a fault in audiotok or in the store's cache, not in your data. "
        "Run with --recompute ingest, and if it stays, report it."
    )
