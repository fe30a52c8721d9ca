"""The gates are quality checks that refuse to publish a version when too many rows fail, vanish or leak.

Each check reads the database of the staged (not yet published) version. Its table `ledger` has a row for each input
row, with the `reason` and `detail` of any rejection. A row is `broken` if its input is faulty, such as a missing file,
and not if a filter turned it down. A row's `signature` identifies it across runs.

A version is one published state of the dataset. Its manifest, a JSON file, has the numbers of "clips" and "pairs" in
each split. A clip leaks if it is a copy of a clip in another split. The recipe is the user's settings.
"""

from collections.abc import Iterable

import pyarrow as pa
from pydantic import NonNegativeInt

from audiotok.errors import AudiotokError
from audiotok.io.database import Database
from audiotok.io.parquet_batches import read_batches
from audiotok.recipe import Settings, Share
from audiotok.steps.edit import DROPPED_BY_EDIT
from audiotok.steps.publish.ledger import StagedVersion
from audiotok.store.versions import Version

MIN_NEW_ROWS = 20  # `max_rejected` ignores a run with fewer new rows, because their share of failures means little

_OVERRIDE_HINT = "Nothing was published, and the work is kept. To publish all the same, run once with --override-gates."


class GateTripped(AudiotokError):
    """A gate refused to publish the run's rows."""


class Gates(Settings):
    """The `gates` part of a recipe."""

    max_rejected: Share = 0.5  # the share of new or changed rows that may be broken
    max_shrink: Share = 0.2  # the share of clips, or of pairs, that may be lost while the recipe stays the same
    max_leaks: NonNegativeInt | None = None  # how many clips may be copies of a clip in another split


def refuse_empty(db: Database) -> None:
    """Raise GateTripped if the version would have no clips and no pairs. `--override-gates` does not skip this."""
    if not db.value("SELECT (SELECT count(*) FROM clips) + (SELECT count(*) FROM pairs)"):
        raise GateTripped(f"Every row was rejected, so nothing was published.{_describe_top_reason(db, 'ledger')}")


def check_gates(
    db: Database, staged: StagedVersion, gates: Gates, previous: Version | None, *, same_recipe: bool
) -> None:
    """Raise GateTripped if the staged version breaks a limit in `gates`. `db` is the staged version's database.

    Shrinking is checked only if `same_recipe` is True, because a user who changes the recipe may intend it.
    """
    _check_max_rejected(db, gates.max_rejected, previous)
    _check_max_leaks(staged, gates.max_leaks)
    if previous and same_recipe:
        _check_max_shrink(db, gates.max_shrink, previous)


def _check_max_rejected(db: Database, max_share: float, previous: Version | None) -> None:
    """Raise GateTripped if too many of the rows that are new or changed since the `previous` version are broken."""
    if not db.value("SELECT bool_or(broken) FROM ledger"):
        return
    # A row is new or changed if the previous ledger does not have its signature. Without that ledger, all rows are new.
    previous_signatures: Iterable[pa.RecordBatch] = []
    if previous and previous.is_readable("ledger"):
        previous_signatures = read_batches(previous.table("ledger"), ["signature"])
    db.load("previous_rows", pa.schema({"signature": pa.string()}), previous_signatures)
    new_rows_sql = "(FROM ledger ANTI JOIN previous_rows USING (signature))"
    [(new_count, broken_count)] = db.rows(f"SELECT count(*), count(*) FILTER (broken) FROM {new_rows_sql}")
    if new_count < MIN_NEW_ROWS:
        return
    broken_share = broken_count / new_count
    if broken_share > max_share:
        top_reason = _describe_top_reason(db, f"(FROM {new_rows_sql} WHERE broken)")
        raise GateTripped(
            f"Gate max_rejected: {broken_count} of {new_count} new or changed rows are broken ({broken_share:.0%}), "
            f"over the limit of {max_share:.0%}.{top_reason} {_OVERRIDE_HINT}"
        )


def _check_max_leaks(staged: StagedVersion, max_leaks: int | None) -> None:
    """Raise GateTripped if too many clips are copies of a clip in another split."""
    if max_leaks is not None and staged.merged.duplicate_counts["leaks"] > max_leaks:
        raise GateTripped(
            f"Gate max_leaks: over the limit of {max_leaks:,}. {staged.merged.leak_warning} {_OVERRIDE_HINT}"
        )


def _check_max_shrink(db: Database, max_share: float, previous: Version) -> None:
    """Raise GateTripped if the number of clips or of pairs has fallen too far since the `previous` version."""
    for table in ("clips", "pairs"):
        old_count = sum(previous.manifest[table].values())
        new_count = db.value(f"SELECT count(*) FROM {table}")
        lost_count = old_count - new_count
        if table == "clips" and lost_count > max_share * old_count:
            lost_count -= _count_newly_dropped(db, previous)
        if old_count and lost_count / old_count > max_share:
            raise GateTripped(
                f"Gate max_shrink: the dataset would go from {old_count} {table} to {new_count} "
                f"({1 - new_count / old_count:.0%} fewer), over the limit of {max_share:.0%}. {_OVERRIDE_HINT}"
            )


def _count_newly_dropped(db: Database, previous: Version) -> int:
    """Return how many more rows the edits drop than they did in the `previous` version. That loss is intended."""
    dropped_before = 0
    if previous.is_readable("ledger"):
        dropped_before = sum(row["reason"] == DROPPED_BY_EDIT for row in previous.rows("ledger", ["reason"]))
    return max(int(db.value("SELECT count(*) FROM ledger WHERE reason = ?", DROPPED_BY_EDIT)) - dropped_before, 0)


def _describe_top_reason(db: Database, rows_sql: str) -> str:
    """Return a sentence, with a leading space, on the most common rejection in these ledger rows, or "" if none.

    `rows_sql` is a table's name, or a subquery in parentheses. The sentence quotes the first row with that reason.
    """
    top_reason = db.rows(f"""
        SELECT reason, count(*), arg_min(source || ' row ' || row || ': ' || detail, position)
        FROM {rows_sql}
        WHERE reason IS NOT NULL
        GROUP BY reason
        ORDER BY count(*) DESC, reason
        LIMIT 1""")
    if not top_reason:
        return ""
    [(reason, count, example)] = top_reason
    return f" The commonest reason is {reason} ({count}), as in {example}."
