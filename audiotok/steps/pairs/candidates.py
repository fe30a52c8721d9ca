"""Read the clips that may go into preference pairs from the table `records`, one small group at a time.

Each item of a recipe's `pairs` is one of three kinds: a table of votes, a table of scored takes to mine, or an
instruction to mine the clips of the ordinary sources. A take is one of several clips for the same prompt. In `records`,
`content` is the digest of a clip's audio, `extras` is the other columns of the user's table as JSON, and `verdict` is
null unless the record was rejected.

A record is one use of a clip, and its `position` is its place in the corpus. To mine is to pair the takes of a prompt
by their scores. A vote has two sides, one for each clip. Both sides have the same `vote` id, and `won` is true for the
winner. `held_split` is the split from the recipe's `held_out` rules, and `split` is the split from the user's table. A
stage is a computation that runs on every clip. `Column.in_records` is the name of its output in `records`.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

from audiotok.audio.audio_stats import AUDIO_STAT_TYPES
from audiotok.ingest.vote_reader import score_key
from audiotok.io.database import Database, sql_literal, sql_strip
from audiotok.io.user_values import normalize_name, parse_number
from audiotok.recipe.pair_settings import PairTable
from audiotok.steps.pairs.pair_types import PairRejection, PairSide
from audiotok.store.stage_columns import Column

_WHOLE_EXTRAS = "extras"  # selected in place of a score that Python must look up in the JSON


@dataclass(frozen=True)
class PairSource:
    """One item of a recipe's `pairs`."""

    name: str
    settings: PairTable
    stage_scores: Mapping[str, Column]  # for each score that a stage computes, that stage's column

    def candidates_sql(self) -> str:
        """Return a query for the clips that may go into this item's pairs.

        If the item has a table, the query has a row for each of that table's records. Otherwise it has a row for each
        caption of each accepted clip. The columns are `position`, `source`, `vote`, `won`, `audio`, `content`,
        `prompt`, `split`, `score`, `verdict`, and then `score_2`, `score_3` and so on for any further scores.

        The cache key of the pairs is a checksum of this query's result. So the names, types and order of its columns
        must not change. That is why the first score comes before `verdict`, and any further scores after it.
        """
        if self.settings.table:
            prompt = "coalesce(captions[1], '')"
            condition = f"source = {sql_literal(self.name)}"
        else:
            prompt = "unnest(captions)"
            condition = "role = 'clip' AND verdict IS NULL"
        # A table of votes has no scores, but its query has the `score` column too.
        first_score, *other_scores = self.scores_sql() or [self._score_sql(0, "")]
        columns = [
            "position, source, vote, won, audio, content",
            f"{prompt} AS prompt",
            "coalesce(held_split, split) AS split",
            f"{first_score} AS score",
            "verdict",
        ]
        columns += [f"{score} AS {score_key(index)}" for index, score in enumerate(other_scores, start=1)]
        return f"SELECT {', '.join(columns)} FROM records WHERE {condition}"

    @property
    def score_names(self) -> list[str]:
        """Return the names of the scores that takes are ranked by, which is an empty list for a table of votes."""
        return self.settings.mine.score_names if self.settings.mine else []

    def scores_sql(self) -> list[str]:
        """Return the SQL expression that selects each of the scores in `score_names`."""
        return [self._score_sql(index, name) for index, name in enumerate(self.score_names)]

    def _score_sql(self, index: int, score_name: str) -> str:
        """Return the SQL expression for one score: a stage's column, an audio statistic, or a column of the user's.

        `index` is the score's place in `score_names`. For a user's column of an ordinary source, the expression selects
        all of `extras`, and `_look_up_column` later finds the score in it.
        """
        has_own_table = bool(self.settings.table)
        if column := self.stage_scores.get(score_name):
            if not column.per_caption:
                return column.in_records
            # The column is a list with one score per caption. A take from a table has one caption, its prompt.
            return f"{column.in_records}[1]" if has_own_table else f"unnest({column.in_records})"
        if has_own_table:  # ingest stored the score under a fixed key
            return f"extras ->> '{score_key(index)}'"
        if normalize_name(score_name) in AUDIO_STAT_TYPES:
            return normalize_name(score_name)
        return _WHOLE_EXTRAS


def read_vote_groups(db: Database, sources: Sequence[PairSource]) -> Iterator[Iterator[PairSide]]:
    """Yield the sides of all votes in these tables of votes, with one group for all votes on the same two clips."""
    if not sources:
        return
    all_candidates = " UNION ALL ".join(source.candidates_sql() for source in sources)
    # `group_key` joins the digests of a vote's two clips in sorted order, so it does not depend on which clip won.
    # A vote whose audio has no digest, because it could not be read, forms a group of its own.
    query = f"""
        SELECT
            coalesce(
                min(content) OVER same_vote || max(content) OVER same_vote, (min(position) OVER same_vote)::VARCHAR
            ) AS group_key,
            *
        FROM ({all_candidates})
        WINDOW same_vote AS (PARTITION BY source, vote)
        ORDER BY group_key, position"""
    for _, rows in groupby(db.stream(query), itemgetter(0)):
        # Each row is `group_key` and then the columns of `candidates_sql`. A side of a vote has no scores.
        yield (_make_side(fields, [], verdict) for _group_key, *fields, _score, verdict in rows)


def read_take_groups(db: Database, source: PairSource) -> Iterator[Iterator[PairSide]]:
    """Yield the takes of a source that is mined, in groups that hold all the takes of one prompt in one split."""
    stripped_prompt = sql_strip("prompt")
    # A take that is rejected or has no prompt cannot be paired, so it forms a group of its own.
    position_if_unusable = f"if(verdict IS NULL AND {stripped_prompt} <> '', NULL, position)"
    # `group_position` is the position of a group's first take, so sorting by it makes each group's rows adjacent.
    # Two captions of one clip have the same position, so the prompt is also needed to tell groups apart.
    query = f"""
        SELECT
            min(position) OVER (PARTITION BY {stripped_prompt}, split, {position_if_unusable}) AS group_position,
            {stripped_prompt} AS group_prompt,
            *
        FROM ({source.candidates_sql()})
        ORDER BY group_position, group_prompt, position, prompt"""
    score_names = source.score_names
    is_in_extras = [score_sql == _WHOLE_EXTRAS for score_sql in source.scores_sql()]

    def make_take(row: tuple[Any, ...]) -> PairSide:
        """Build a take from a row of `query`, and parse its scores. A score that is not a number becomes None."""
        _, _, position, source_name, vote, won, audio, content, prompt, split, first_score, verdict, *other_scores = row
        scores = []
        for raw_score, name, in_extras in zip([first_score, *other_scores], score_names, is_in_extras, strict=True):
            scores.append(parse_number(_look_up_column(raw_score, name) if in_extras else raw_score))
        return _make_side([position, source_name, vote, won, audio, content, prompt, split], scores, verdict)

    for _, rows in groupby(db.stream(query), itemgetter(0, 1)):  # by (group_position, group_prompt)
        yield (make_take(row) for row in rows)


def _look_up_column(extras_json: str, name: str) -> Any:
    """Return the value in a JSON object whose key equals `name` once both are normalized, or None if there is none.

    Normalizing lets different spellings of a column's name match, such as "Rating" and "rating".
    """
    normalized_name = normalize_name(name)
    for column, value in json.loads(extras_json).items():
        if normalize_name(column) == normalized_name:
            return value
    return None


def _make_side(fields: Sequence[Any], scores: list[float | None], verdict: dict[str, Any] | None) -> PairSide:
    """Build a `PairSide`. `fields` are the first eight columns of `PairSource.candidates_sql`."""
    position, source, vote, won, audio, content, prompt, split = fields
    rejection = PairRejection(**verdict) if verdict else None
    return PairSide(position, source, vote, won, audio, content, prompt, split, scores, rejection)
