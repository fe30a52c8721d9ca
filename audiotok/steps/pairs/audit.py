"""What a run can say of its pairs, and what in them would teach a model the wrong thing."""

from typing import Any

from scipy.special import bdtr

from audiotok.io.database import Database

CHANCE = 0.01  # warn when a fair coin would be this lopsided less often


def _beyond_chance(wins: int, games: int) -> bool:
    return games > 0 and 2 * float(bdtr(min(wins, games - wins), games, 0.5)) < CHANCE


def audit_pairs(db: Database) -> tuple[dict[str, Any], list[str]]:
    """Give the figures and the warnings, for a database that has `pairs` and `outcomes`."""
    [(kept, chosen_s, rejected_s, longer_wins, unequal, a_wins, ab_votes, fill, *margins)] = db.rows("""
        SELECT count(*), sum(chosen.seconds), sum(rejected.seconds),
            count(*) FILTER (chosen.seconds > rejected.seconds), count(*) FILTER (chosen.seconds <> rejected.seconds),
            count(*) FILTER (a_won), count(a_won),
            avg(chosen.frames + rejected.frames) / 2 / max(greatest(chosen.frames, rejected.frames)),
            min(margin), median(margin), max(margin)
        FROM pairs""")
    audit = {
        "kept": kept,
        "rejected": dict(
            db.rows("SELECT verdict.reason, count(*) FROM outcomes WHERE verdict IS NOT NULL GROUP BY 1 ORDER BY 1")
        ),
        "splits": dict(db.rows("SELECT split, count(*) FROM pairs GROUP BY split ORDER BY split")),
        "chosen_hours": round((chosen_s or 0) / 3600, 6),
        "rejected_hours": round((rejected_s or 0) / 3600, 6),
        "margins": None if margins[0] is None else dict(zip(("least", "median", "greatest"), margins, strict=True)),
        "longer_wins": round(longer_wins / unequal, 4) if unequal else None,
        "a_wins": round(a_wins / ab_votes, 4) if ab_votes else None,
        "largest_group": db.value(
            "SELECT coalesce(max(n), 0) FROM (SELECT count(*) n FROM pairs GROUP BY linked_group)"
        ),
        "padding": None if fill is None else round(1 - fill, 4),
    }
    warnings = []
    if _beyond_chance(longer_wins, unequal):
        warnings.append(f"Length predicts the winner: the longer clip wins {longer_wins} of {unequal} pairs.")
    if _beyond_chance(a_wins, ab_votes):
        warnings.append(f"Position predicts the winner: side A wins {a_wins} of {ab_votes} pairs.")
    leaks = db.rows("""
        SELECT min(split), max(split), arg_min(source || ' row ' || row, position), count(*) OVER () FROM pairs
        GROUP BY linked_group HAVING min(split) <> max(split) ORDER BY min(position) LIMIT 1""")
    for one, other, example, groups in leaks:
        warnings.append(
            f"Named splits leak: the pairs linked to {example} by a prompt or a clip lie in both {one} and {other}. "
            f"Groups that leak: {groups}."
        )
    return audit, warnings
