"""The pairs step: from records of votes and takes to a version's table of pairs."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from attrs import frozen

from audiotok.audio.facts import FACTS
from audiotok.io import files
from audiotok.io.database import Database, literal
from audiotok.io.digests import digest_of
from audiotok.io.parquet import BATCH_ROWS, read_batches
from audiotok.io.tables import VERDICT, Finished, Table
from audiotok.io.values import as_number, plain
from audiotok.merge.step import Merged
from audiotok.pairs.audit import audit_pairs
from audiotok.pairs.mining import mine_pairs
from audiotok.pairs.model import Pair, Side, Verdict
from audiotok.pairs.voting import count_votes
from audiotok.settings.pairs import PairTable
from audiotok.settings.splits import Splits
from audiotok.store.cache import Cache, seal
from audiotok.store.columns import Column
from audiotok.store.versions import Store, Version

REVISION = 2

_OUTCOMES = pa.schema(
    {
        "positions": pa.list_(pa.int64()),
        "verdict": VERDICT,
        **dict.fromkeys(("chosen", "rejected", "votes_for", "votes_against", "linked_group"), pa.int64()),
        **dict.fromkeys(("chosen_prompt", "rejected_prompt", "split"), pa.string()),
        "margin": pa.float64(),
    }
)
# A record that is in several pairs stands if any of them does.
_VERDICTS = """
    SELECT position, CASE WHEN count(verdict) = count(*) THEN min(verdict) END AS verdict
    FROM (SELECT unnest(positions) AS position, verdict FROM outcomes) GROUP BY position"""


@dataclass(frozen=True)
class Pairing:
    tables: Mapping[str, PairTable]
    scores: Mapping[str, Column]  # for each table that is mined by a stage's column
    tokens: str | None  # the stage whose tokens pairs are made of
    splits: Splits
    forced: bool
    store: Store
    cache: Cache
    scratch: str


@frozen
class Pairs:
    pairs: Finished
    verdicts: Table  # `position` and `verdict`, for each record that was in a vote or was a take
    description: dict[str, Any] | None  # what a version records of them; None for a recipe that has no pairs
    audit: dict[str, Any] | None
    warnings: Sequence[str]
    reused: bool  # nothing had to be decided again


def pair(merged: Merged, pairing: Pairing) -> Pairs:
    with merged.opened() as db:
        uri, description, reused = _outcomes(db, pairing) if pairing.tables else (None, None, False)
        db.load("outcomes", _OUTCOMES, read_batches(uri) if uri else [])
        pairs = db.finish(_kept_pairs(pairing.tokens), pairing.scratch)
        db.attach("pairs", pairs)
        audit, warnings = audit_pairs(db) if pairing.tables else (None, [])
        return Pairs(pairs, db.hand_on(_VERDICTS, pairing.scratch), description, audit, warnings, reused)


def _candidates(name: str, pairing: Pairing) -> str:
    """A pair table's records, or for mining with no table, each caption of each accepted clip."""
    table, column = pairing.tables[name], pairing.scores.get(name)
    if table.table:
        prompt, which, score = "coalesce(captions[1], '')", f"source = {literal(name)}", "extras ->> 'score'"
        if column:
            score = column.in_records + "[1]" * column.per_caption
    else:
        assert table.mine
        prompt, which = "unnest(captions)", "role = 'clip' AND verdict IS NULL"
        score = plain(table.mine.by) if plain(table.mine.by) in FACTS else "extras"
        if column:
            score = f"unnest({column.in_records})" if column.per_caption else column.in_records
    return f"""
        SELECT position, source, vote, won, audio, content, {prompt} AS prompt,
            coalesce(held_split, split) AS split, {score} AS score, verdict
        FROM records WHERE {which}"""


def _sides(db: Database, name: str, pairing: Pairing) -> Iterator[Side]:
    table = pairing.tables[name]
    by = plain(table.mine.by) if table.mine else ""
    in_extras = not (table.table or name in pairing.scores or by in FACTS)
    for *fields, score, verdict in db.stream(f"{_candidates(name, pairing)} ORDER BY position, prompt"):
        if in_extras:
            score = next((cell for column, cell in json.loads(score).items() if plain(column) == by), None)
        yield Side(*fields, as_number(score), verdict and Verdict(**verdict))  # type: ignore[call-arg]


def _outcomes(db: Database, pairing: Pairing) -> tuple[str, dict[str, Any], bool]:
    """Give the table of every pair, kept or rejected; its description; and whether the store had it."""
    each = [
        (db.checksum(_candidates(name, pairing)), it.mine and it.mine.model_dump())
        for name, it in pairing.tables.items()
    ]
    inputs = digest_of(REVISION, each, pairing.splits)
    # The published splits are an input too, unless they came from these very inputs. New shares deal all again.
    last = pairing.store.current()
    same_shares = last and last.manifest["pairing"] and last.manifest["pairing"]["splits"] == pairing.splits
    published = last if same_shares else None
    earlier = published.manifest["pairing"] if published else {}
    key = earlier["key"] if earlier.get("inputs") == inputs else digest_of(inputs, earlier)
    uri, reused = pairing.cache.locate("pairs", key, pairing.forced)
    if not reused:
        _write(_decide(db, pairing, published), uri)
        seal(uri)
    return uri, {"inputs": inputs, "key": key, "splits": pairing.splits, "tokens": pairing.tokens}, reused


def _decide(db: Database, pairing: Pairing, published: Version | None) -> list[Pair]:
    """Linking needs all pairs at once, so this one step holds them in memory."""
    from audiotok.pairs.linking import assign_splits  # SciPy's clustering is slow to import

    voted = (side for name, table in pairing.tables.items() if not table.mine for side in _sides(db, name, pairing))
    pairs = list(count_votes(voted))
    for name, table in pairing.tables.items():
        if table.mine:
            pairs += mine_pairs(_sides(db, name, pairing), table.mine)
    pairs.sort(key=lambda pair: sorted(pair.positions))
    is_readable = published and published.is_readable("pairs")
    rows = published.rows("pairs", ["chosen.content", "rejected.content", "split"]) if published and is_readable else ()
    splits = {frozenset((row["chosen"]["content"], row["rejected"]["content"])): row["split"] for row in rows}
    assign_splits([pair for pair in pairs if not pair.verdict], pairing.splits, splits)
    return pairs


def _write(pairs: list[Pair], uri: str) -> None:
    def outcome(pair: Pair) -> dict[str, Any]:
        row = {name: getattr(pair, name, None) for name in _OUTCOMES.names}
        for name, side in (("chosen", pair.chosen), ("rejected", pair.rejected)):
            row[name], row[f"{name}_prompt"] = (side.position, side.prompt) if side else (None, None)
        return row

    with files.writing(uri) as file, pq.ParquetWriter(file, _OUTCOMES, compression="zstd") as writer:
        for start in range(0, len(pairs), BATCH_ROWS):
            writer.write_table(pa.Table.from_pylist(list(map(outcome, pairs[start : start + BATCH_ROWS])), _OUTCOMES))


def _kept_pairs(stage: str | None) -> str:
    def side(name: str, it: str) -> str:
        fields = ", ".join(f"{field}: {it}.{field}" for field in ("content", "seconds", "start_s", "end_s", "extras"))
        frames, at = (f"{it}.{stage}_frames", f"{it}.{stage}_at") if stage else ("NULL::BIGINT", "NULL::INTEGER")
        name_it = f"{it}.id[length({it}.source) + 2:]"
        return f"""
            {{name: {name_it}, audio: {it}.path, prompt: {name}_prompt, frames: {frames}, {fields}}} AS {name},
            {at} AS {name}_at"""

    return f"""
        SELECT row_number() OVER (ORDER BY list_sort(positions), chosen_prompt) AS position, won.source, won.row,
            outcomes.split, votes_for, votes_against, margin, linked_group, won.shown_as = 'A' AS a_won,
            {side("chosen", "won")}, {side("rejected", "lost")}
        FROM outcomes JOIN gathered won ON won.position = chosen JOIN gathered lost ON lost.position = rejected
        WHERE outcomes.verdict IS NULL"""
