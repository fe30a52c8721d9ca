"""Decide every preference pair, assign the kept pairs to splits, and write the table of outcomes.

The table of outcomes has a row for each pair, kept or not. `chosen` and `rejected` are the positions of its two sides'
records, `positions` lists all records that are kept or left out with it, and `verdict` is its rejection or null.

A record is one use of a clip, and its position is its place in the corpus. A `PairSource` is one item of the recipe's
`pairs`. It gives either votes between two clips, or takes: clips of one prompt that are "mined", which means paired by
their scores. A version is one published state of the dataset.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.io import files
from audiotok.io.database import Database
from audiotok.io.scratch_tables import REJECTION_TYPE
from audiotok.recipe.splits import Splits
from audiotok.steps.pairs.candidates import PairSource, read_take_groups, read_vote_groups
from audiotok.steps.pairs.mining import mine_pairs
from audiotok.steps.pairs.pair_splits import assign_pair_splits
from audiotok.steps.pairs.pair_types import Pair, PairSide
from audiotok.steps.pairs.voting import count_votes
from audiotok.store.versions import Version

OUTCOMES_SCHEMA = pa.schema(
    {
        "positions": pa.list_(pa.int64()),
        "verdict": REJECTION_TYPE,
        "chosen": pa.int64(),
        "rejected": pa.int64(),
        "votes_for": pa.int64(),
        "votes_against": pa.int64(),
        "linked_group": pa.int64(),
        "chosen_prompt": pa.string(),
        "rejected_prompt": pa.string(),
        "split": pa.string(),
        "margin": pa.float64(),
    }
)
# A pair before its split is assigned. `split` is the split that the user named, and `content` is an audio digest.
_DECIDED_SCHEMA = pa.schema(
    {
        "sequence": pa.int64(),
        "positions": pa.list_(pa.int64()),
        "verdict": REJECTION_TYPE,
        "votes_for": pa.int64(),
        "votes_against": pa.int64(),
        "margin": pa.float64(),
        "split": pa.string(),
        "chosen": pa.int64(),
        "chosen_prompt": pa.string(),
        "chosen_content": pa.string(),
        "rejected": pa.int64(),
        "rejected_prompt": pa.string(),
        "rejected_content": pa.string(),
    }
)
_PUBLISHED_SCHEMA = pa.schema(
    {"sequence": pa.int64(), "chosen_content": pa.string(), "rejected_content": pa.string(), "split": pa.string()}
)

# This key identifies a pair's two clips, whichever of them won.
_CLIPS_KEY_SQL = "least(chosen_content, rejected_content) || greatest(chosen_content, rejected_content)"
# The pairs that are not rejected so far. A pair's split is the split that the user named, or else its published split.
_STANDING_SQL = f"""
    SELECT decided.* REPLACE (coalesce(nullif(split, ''), published_split) AS split)
    FROM decided
    LEFT JOIN (
        SELECT {_CLIPS_KEY_SQL} AS clips_key, arg_max(split, sequence) AS published_split
        FROM published
        GROUP BY clips_key
    ) ON clips_key = {_CLIPS_KEY_SQL}
    WHERE verdict IS NULL"""
_OUTCOMES_SQL = f"""
    SELECT {", ".join(OUTCOMES_SCHEMA.names)}
    FROM (
        SELECT
            decided.* REPLACE (linked.split AS split, coalesce(decided.verdict, linked.verdict) AS verdict),
            linked_group
        FROM decided LEFT JOIN linked USING (number)
    )"""


def write_pair_outcomes(
    db: Database, sources: Sequence[PairSource], splits: Splits, published: Version | None, uri: str
) -> None:
    """Decide all pairs from the database's `records`, and write the table of outcomes to `uri`.

    A pair that is in the `published` version keeps its split. At any time, Python holds only the votes on one pair of
    clips, or the takes of one prompt.
    """
    rows = (_to_decided_row(sequence, pair) for sequence, pair in enumerate(_decide_all(db, sources)))
    db.load_rows("unsorted", _DECIDED_SCHEMA, rows)
    # `number` orders the pairs by the positions of their records, and identifies a pair in the queries that follow.
    db.create(
        "decided", "SELECT row_number() OVER (ORDER BY list_sort(positions), sequence) AS number, * FROM unsorted"
    )
    db.rows("DROP TABLE unsorted")

    db.load_rows("published", _PUBLISHED_SCHEMA, _read_published_pairs(published))
    db.view("standing", _STANDING_SQL)  # the pairs that are not rejected so far
    # This reads `standing`, and creates the view `linked`. That has each pair's final `split` and its `linked_group`
    # (the pairs that share a prompt or a clip), or a `verdict` if the pair would connect two splits.
    assign_pair_splits(db, splits)

    with files.atomic_write(uri) as file, pq.ParquetWriter(file, OUTCOMES_SCHEMA, compression="zstd") as writer:
        for batch in db.batches(_OUTCOMES_SQL):
            writer.write_batch(batch.cast(OUTCOMES_SCHEMA))


def _decide_all(db: Database, sources: Sequence[PairSource]) -> Iterator[Pair]:
    """Yield all pairs, kept or rejected: first from the votes of all tables together, and then from mining."""
    vote_sources = [source for source in sources if not source.settings.mine]
    for sides in read_vote_groups(db, vote_sources):
        yield from count_votes(sides)
    for source in sources:
        if mining_settings := source.settings.mine:
            for takes in read_take_groups(db, source):
                yield from mine_pairs(takes, mining_settings)


def _to_decided_row(sequence: int, pair: Pair) -> tuple[Any, ...]:
    """Return a pair as a row of `_DECIDED_SCHEMA`. `sequence` counts the pairs in the order that they were decided."""
    named_split = pair.chosen.split if pair.chosen else None
    return (
        sequence,
        pair.positions,
        pair.verdict,
        pair.votes_for,
        pair.votes_against,
        pair.margin,
        named_split,
        *_side_cells(pair.chosen),
        *_side_cells(pair.rejected),
    )


def _side_cells(side: PairSide | None) -> tuple[int | None, str | None, str | None]:
    """Return a side's (position, prompt, audio digest), or three Nones if the pair has no such side."""
    if side is None:
        return None, None, None
    return side.position, side.prompt, side.content


def _read_published_pairs(version: Version | None) -> Iterator[tuple[int, str, str, str]]:
    """Yield a version's pairs as rows of `_PUBLISHED_SCHEMA`. A missing or damaged version gives no rows."""
    if version is None or not version.is_readable("pairs"):
        return
    pairs = version.rows("pairs", ["chosen.content", "rejected.content", "split"])
    for sequence, pair in enumerate(pairs):
        yield sequence, pair["chosen"]["content"], pair["rejected"]["content"], pair["split"]
