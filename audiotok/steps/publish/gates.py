"""What stands between a bad night and a published version."""

import pyarrow as pa
from pydantic import NonNegativeInt

from audiotok.errors import AudiotokError
from audiotok.io.database import Database
from audiotok.io.parquet_batches import read_batches
from audiotok.recipe import Settings, Share
from audiotok.steps.publish.ledger import StagedVersion
from audiotok.store.versions import Version

LEAST_ROWS = 20  # fewer new rows than this say nothing about the night

_WAY_OUT = "Nothing was published, and the work is kept. To publish all the same, run once with --override-gates."


class GateTripped(AudiotokError):
    """The run's rows are not fit to publish."""


class Gates(Settings):
    max_rejected: Share = 0.5
    max_shrink: Share = 0.2
    max_leaks: NonNegativeInt | None = None


def _why_rejected(db: Database, rows: str) -> str:
    commonest = db.rows(f"""
        SELECT reason, count(*), arg_min(source || ' row ' || row || ': ' || detail, position)
        FROM {rows} WHERE reason IS NOT NULL GROUP BY reason ORDER BY count(*) DESC, reason LIMIT 1""")
    return "".join(
        f" The commonest reason is {reason} ({count}), as in {example}." for reason, count, example in commonest
    )


def refuse_empty(db: Database) -> None:
    if not db.value("SELECT (SELECT count(*) FROM clips) + (SELECT count(*) FROM pairs)"):
        raise GateTripped(f"Every row was rejected, so nothing was published.{_why_rejected(db, 'ledger')}")


def check_gates(db: Database, draft: StagedVersion, gates: Gates, last: Version | None, *, same_recipe: bool) -> None:
    """`db` is the draft's."""
    if db.value("SELECT bool_or(broken) FROM ledger"):
        _check_rejected(db, gates.max_rejected, last)
    if gates.max_leaks is not None and draft.merged.duplicate_counts["leaks"] > gates.max_leaks:
        raise GateTripped(
            f"Gate max_leaks: over the limit of {gates.max_leaks:,}. {draft.merged.leak_warning} {_WAY_OUT}"
        )
    for table in ("clips", "pairs") if last and same_recipe else ():
        assert last
        before, now = sum(last.manifest[table].values()), db.value(f"SELECT count(*) FROM {table}")
        if before and (before - now) / before > gates.max_shrink:
            raise GateTripped(
                f"Gate max_shrink: the dataset would go from {before} {table} to {now} ({1 - now / before:.0%} fewer), "
                f"over the limit of {gates.max_shrink:.0%}. {_WAY_OUT}"
            )


def _check_rejected(db: Database, most: float, last: Version | None) -> None:
    known = read_batches(last.table("ledger"), ["signature"]) if last and last.is_readable("ledger") else []
    db.load("known_rows", pa.schema({"signature": pa.string()}), known)
    new_rows = "(FROM ledger ANTI JOIN known_rows USING (signature))"
    [(new, broken)] = db.rows(f"SELECT count(*), count(*) FILTER (broken) FROM {new_rows}")
    if new >= LEAST_ROWS and broken / new > most:
        raise GateTripped(
            f"Gate max_rejected: {broken} of {new} new or changed rows are broken ({broken / new:.0%}), over the limit "
            f"of {most:.0%}.{_why_rejected(db, f'(FROM {new_rows} WHERE broken)')} {_WAY_OUT}"
        )
