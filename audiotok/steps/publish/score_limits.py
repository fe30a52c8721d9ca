"""Make the histograms by which people choose the limit on a score. The report and the review page both show them.

A *score* is a number that a stage computes for each clip, or a clip's length. A *limit* is the `min` or the `max` that
the recipe's filters set on a score.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from audiotok.io.database import Database, sql_literal
from audiotok.io.user_values import normalize_name
from audiotok.store.stage_columns import Column

MAX_BINS = 40
_TAIL_QUANTILE = 0.99  # If there is a long tail, the bins end here, and the last one holds the rest.
_QUANTILE_SAMPLE_ROWS = 10_000
_ROUNDING = 1e-9  # A value this near to an edge, in bin widths, counts as on it.


class Score(NamedTuple):
    """A score, and the limits that are in force on it."""

    name: str
    title: str
    better: str  # "higher", "lower", or "" if neither is
    min: float | None
    max: float | None
    sql: str  # its value for a clip
    failure_sql: str  # true if the limit on it is what rejected a clip

    @property
    def bound(self) -> str:
        """Return the kind of limit, "min" or "max", that a user would most likely set on this score."""
        has_one_limit = (self.min is None) != (self.max is None)
        if has_one_limit:
            return "max" if self.min is None else "min"
        return "max" if self.better == "lower" else "min"

    @property
    def limit(self) -> float | None:
        return self.max if self.bound == "max" else self.min

    @property
    def has_limit(self) -> bool:
        return self.min is not None or self.max is not None


def scores_and_limits(columns: Sequence[Column], filters: Mapping[str, Any]) -> list[Score]:
    """Return the stages' scores and then the length. `filters` is that section of a recipe, as plain data."""
    where = filters.get("where")
    conditions = {normalize_name(name): rules for name, rules in where.items()} if isinstance(where, dict) else {}
    array_lengths = {column.lengths for column in columns}
    scores = []
    for column in columns:
        if not column.is_number or column.name in array_lengths:
            continue
        rules = conditions.get(normalize_name(column.name))
        rules = rules if isinstance(rules, dict) else {}
        value = column.in_records
        if column.per_caption:  # A clip passes if any of its captions does.
            value = f"list_min({value})" if column.better == "lower" else f"list_max({value})"
        failed_column = "replace(replace(lower(split_part(reject_detail, ' is ', 1)), ' ', '_'), '-', '_')"
        failure = f"(reject_reason = 'where' AND {failed_column} = {sql_literal(normalize_name(column.name))})"
        title = column.title or column.name
        scores.append(Score(column.name, title, column.better, rules.get("min"), rules.get("max"), value, failure))

    bounds = (filters.get(name) for name in ("min_seconds", "max_seconds"))
    min_seconds, max_seconds = (bound if isinstance(bound, int | float) else None for bound in bounds)
    # The cut step rejects for the same two reasons. Those clips are never decoded, so they have no `rms`.
    failure = "(reject_reason IN ('too_short', 'too_long') AND rms IS NOT NULL)"
    return [*scores, Score("seconds", "Length in seconds", "", min_seconds, max_seconds, "seconds", failure)]


def score_histogram(db: Database, table: str, score: Score, all_scores: Sequence[Score]) -> dict[str, Any] | None:
    """Return a histogram of a score over accepted and rejected clips, or None if no clip has that score.

    `table` has the stages' columns under their `in_records` names. It also has `seconds`, `rms`, `reject_reason`,
    `reject_detail`, and `is_kept`, which is true if an edit keeps the clip.

    The result has the score's own fields, the bins' `edges`, and each bin's `accepted` and `rejected` clips.
    Item i of `hours_kept` is the hours of audio that a limit at `edges[i]` would keep.
    """
    rows_sql = f"""
        SELECT
            {score.sql} AS value, coalesce(seconds, 0) AS seconds, reject_reason IS NULL AS is_accepted, is_kept,
            {_passes_other_filters_sql(score, all_scores)} AS may_be_kept
        FROM {table}"""
    edges = _bin_edges(db, f"(FROM ({rows_sql}) WHERE isfinite(value))", score)
    if not edges:
        return None
    # A limit is inclusive. So a value on an edge belongs to the bin on the side that the limit would keep.
    place = f"(value - {edges[0]!r}) / {edges[1] - edges[0]!r}"
    bin_sql = f"floor({place} + {_ROUNDING})" if score.bound == "min" else f"ceil({place} - {_ROUNDING}) - 1"
    bin_count = len(edges) - 1
    accepted, rejected = [0] * bin_count, [0] * bin_count
    seconds_by_bin: dict[int | None, float] = {}  # The bin is None for the clips that every limit keeps.
    for index, is_kept, accepted_count, rejected_count, seconds in db.rows(f"""
        SELECT
            if(isfinite(value), least(greatest({bin_sql}, -1), {bin_count}), NULL)::INT, is_kept,
            count(*) FILTER (is_accepted), count(*) FILTER (NOT is_accepted),
            coalesce(sum(seconds) FILTER (may_be_kept AND (is_accepted OR value IS NOT NULL)), 0)
        FROM ({rows_sql})
        GROUP BY ALL"""):
        if index is not None:
            shown_bin = min(max(index, 0), bin_count - 1)  # -1 and `bin_count` are for values outside the edges.
            accepted[shown_bin] += accepted_count
            rejected[shown_bin] += rejected_count
        key = None if is_kept else index
        seconds_by_bin[key] = seconds_by_bin.get(key, 0) + seconds

    def hours_kept(edge: int) -> float:
        kept_bins = range(edge, bin_count + 1) if score.bound == "min" else range(-1, edge)
        return round(sum(seconds_by_bin.get(index, 0) for index in (None, *kept_bins)) / 3600, 6)

    about = {"name": score.name, "title": score.title, "bound": score.bound, "min": score.min, "max": score.max}
    hours = [hours_kept(edge) for edge in range(len(edges))]
    return about | {"edges": edges, "accepted": accepted, "rejected": rejected, "hours_kept": hours}


def _passes_other_filters_sql(score: Score, all_scores: Sequence[Score]) -> str:
    """Return SQL that is true for a clip that is accepted, or that only the `bound` of this score rejects."""
    tests = [score.failure_sql]
    for other in all_scores:
        for bound, operator, limit in (("min", ">=", other.min), ("max", "<=", other.max)):
            if limit is not None and (other, bound) != (score, score.bound):
                tests.append(f"coalesce({other.sql} {operator} {float(limit)!r}, true)")
    return f"(reject_reason IS NULL OR ({' AND '.join(tests)}))"


def _bin_edges(db: Database, rows_sql: str, score: Score) -> list[float]:
    """Return round numbers that cover the values and the limit in force, or none if there are no values."""
    [(low, high, count)] = db.rows(f"SELECT min(value)::DOUBLE, max(value)::DOUBLE, count(*) FROM {rows_sql}")
    if not count:
        return []
    # The hash makes the sample the same in every run.
    sample_sql = f"FROM {rows_sql} WHERE hash(value, seconds) % {math.ceil(count / _QUANTILE_SAMPLE_ROWS)} = 0"
    quantile = db.value(f"SELECT quantile_disc(value, {_TAIL_QUANTILE})::DOUBLE {sample_sql}")
    if quantile is not None and 0 < 2 * (quantile - low) < high - low:  # The tail spans over half of the range.
        high = quantile
    if score.limit is not None:
        low, high = min(low, score.limit), max(high, score.limit)

    rough_width = (high - low or abs(high) or 1) / (MAX_BINS - 2)
    power = 10.0 ** math.floor(math.log10(rough_width))
    width = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough_width)
    first = math.floor(low / width + _ROUNDING)
    last = max(math.ceil(high / width - _ROUNDING), first + 1)
    return [float(f"{index * width:.15g}") for index in range(first, last + 1)]
