"""Compute statistics on the preference pairs, and warn of biases that would teach a model the wrong thing.

The queries read two tables. `pairs` has the kept pairs, where `linked_group` numbers each group of pairs that share a
prompt or a clip. `outcomes` has all pairs, where `verdict` is the rejection of a pair that was left out.

In `pairs`, `chosen` and `rejected` are structs for the winning and the losing clip, with their `seconds` and token
`frames`. `margin` is the winner's lead in score, and is null for a pair from votes. `a_won` is true if the winner was
shown to the voter as "A". `source` and `row` say where in the user's tables the pair comes from.
"""

from typing import Any, NamedTuple

from scipy.special import bdtr

from audiotok.io.database import Database
from audiotok.recipe.splits import canonical_split_sql

SIGNIFICANCE_LEVEL = 0.01  # warn of a bias if a fair coin would be this one-sided less often than this


class _PairStats(NamedTuple):
    """Totals over the kept pairs. A field is None if no pair has a value for it."""

    kept: int
    chosen_seconds: float | None
    rejected_seconds: float | None
    longer_wins: int  # pairs whose chosen clip is the longer clip
    unequal_lengths: int  # pairs whose two clips differ in length
    a_wins: int  # pairs whose chosen clip was shown to the voter as "A"
    ab_votes: int  # pairs that come from votes between an "A" and a "B"
    filled_share: float | None  # the mean clip's frames, as a share of the longest clip's frames
    min_margin: float | None
    median_margin: float | None
    max_margin: float | None


_PAIR_STATS_SQL = """
    SELECT
        count(*) AS kept,
        sum(chosen.seconds) AS chosen_seconds,
        sum(rejected.seconds) AS rejected_seconds,
        count(*) FILTER (chosen.seconds > rejected.seconds) AS longer_wins,
        count(*) FILTER (chosen.seconds <> rejected.seconds) AS unequal_lengths,
        count(*) FILTER (a_won) AS a_wins,
        count(a_won) AS ab_votes,
        avg(chosen.frames + rejected.frames) / 2 / max(greatest(chosen.frames, rejected.frames)) AS filled_share,
        min(margin) AS min_margin,
        median(margin) AS median_margin,
        max(margin) AS max_margin
    FROM pairs"""


def audit_pairs(db: Database) -> tuple[dict[str, Any], list[str]]:
    """Return the statistics and the warnings for the tables `pairs` and `outcomes` of this database."""
    [row] = db.rows(_PAIR_STATS_SQL)
    stats = _PairStats(*row)
    return _summarize(db, stats), [*_bias_warnings(stats), *_leak_warnings(db)]


def _summarize(db: Database, stats: _PairStats) -> dict[str, Any]:
    """Return the statistics that a run's summary and the report show.

    "kept" is a number of pairs. "rejected" counts the left-out pairs by reason, and "splits" counts the kept pairs by
    split. "rejected_hours" is the length of the losing clips of the kept pairs. "longer_wins" and "a_wins" are shares
    from 0 to 1. "padding" is the share of frames that are padding if every clip is padded to the longest.
    """
    rejected_by_reason = db.rows(
        "SELECT verdict.reason, count(*) FROM outcomes WHERE verdict IS NOT NULL GROUP BY 1 ORDER BY 1"
    )
    kept_by_split = db.rows("SELECT split, count(*) FROM pairs GROUP BY split ORDER BY split")
    largest_group = db.value(
        "SELECT coalesce(max(size), 0) FROM (SELECT count(*) AS size FROM pairs GROUP BY linked_group)"
    )
    margins = None
    if stats.min_margin is not None:
        margins = {"least": stats.min_margin, "median": stats.median_margin, "greatest": stats.max_margin}
    return {
        "kept": stats.kept,
        "rejected": dict(rejected_by_reason),
        "splits": dict(kept_by_split),
        "chosen_hours": round((stats.chosen_seconds or 0) / 3600, 6),
        "rejected_hours": round((stats.rejected_seconds or 0) / 3600, 6),
        "margins": margins,
        "longer_wins": round(stats.longer_wins / stats.unequal_lengths, 4) if stats.unequal_lengths else None,
        "a_wins": round(stats.a_wins / stats.ab_votes, 4) if stats.ab_votes else None,
        "largest_group": largest_group,
        "padding": None if stats.filled_share is None else round(1 - stats.filled_share, 4),
    }


def _is_significant(wins: int, trials: int) -> bool:
    """Return True if a two-sided binomial test says that this many wins are unlikely for a fair coin."""
    if trials == 0:
        return False
    p_value = 2 * float(bdtr(min(wins, trials - wins), trials, 0.5))  # `bdtr` is the binomial CDF
    return p_value < SIGNIFICANCE_LEVEL


def _bias_warnings(stats: _PairStats) -> list[str]:
    """Return a warning if a clip's length predicts the winner, and a warning if being shown as side A or B does."""
    warnings = []
    if _is_significant(stats.longer_wins, stats.unequal_lengths):
        warnings.append(
            f"Length predicts the winner: the longer clip wins {stats.longer_wins} of {stats.unequal_lengths} pairs."
        )
    if _is_significant(stats.a_wins, stats.ab_votes):
        warnings.append(f"Position predicts the winner: side A wins {stats.a_wins} of {stats.ab_votes} pairs.")
    return warnings


def _leak_warnings(db: Database) -> list[str]:
    """Return one warning if the user's own splits separate pairs that share a prompt or a clip, and otherwise none."""
    # A group leaks if it has more than one split. "val" and "validation" have one `canonical_split`, so they count as
    # one. The warning uses the user's spelling. `count(*) OVER ()` counts all groups that leak, before the LIMIT.
    first_leak = db.rows(f"""
        SELECT
            arg_min(split, (canonical_split, split)),
            arg_max(split, (canonical_split, split)),
            arg_min(source || ' row ' || row, position),
            count(*) OVER ()
        FROM (SELECT *, {canonical_split_sql("split")} AS canonical_split FROM pairs)
        GROUP BY linked_group
        HAVING min(canonical_split) <> max(canonical_split)
        ORDER BY min(position)
        LIMIT 1""")
    if not first_leak:
        return []
    [(first_split, second_split, example_row, leaking_groups)] = first_leak
    return [
        f"Named splits leak: the pairs linked to {example_row} by a prompt or a clip lie in both {first_split} and "
        f"{second_split}. Groups that leak: {leaking_groups}."
    ]
