"""The pairs step: from records of votes and takes to a version's table of pairs."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, starmap
from operator import itemgetter
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from attrs import frozen

from audiotok.audio.audio_stats import AUDIO_STAT_TYPES
from audiotok.ingest.vote_reader import score_key
from audiotok.io import files
from audiotok.io.database import Database, sql_literal, sql_strip
from audiotok.io.digests import digest_of
from audiotok.io.parquet_batches import read_batches
from audiotok.io.scratch_tables import REJECTION_TYPE, OrderedTable, Table
from audiotok.io.user_values import normalize_name, parse_number
from audiotok.recipe.pair_settings import PairTable
from audiotok.recipe.splits import Splits
from audiotok.steps.merge.merge_partitions import MergedCorpus
from audiotok.steps.pairs.audit import audit_pairs
from audiotok.steps.pairs.mining import mine_pairs
from audiotok.steps.pairs.pair_splits import assign_pair_splits
from audiotok.steps.pairs.pair_types import Pair, PairRejection, PairSide
from audiotok.steps.pairs.voting import count_votes
from audiotok.store.stage_columns import Column
from audiotok.store.table_cache import TableCache, write_checksum
from audiotok.store.versions import Store, Version

REVISION = 2
_SIDE_FIELDS = len(PairSide.__dataclass_fields__)

_OUTCOMES = pa.schema(
    {
        "positions": pa.list_(pa.int64()),
        "verdict": REJECTION_TYPE,
        **dict.fromkeys(("chosen", "rejected", "votes_for", "votes_against", "linked_group"), pa.int64()),
        **dict.fromkeys(("chosen_prompt", "rejected_prompt", "split"), pa.string()),
        "margin": pa.float64(),
    }
)
_DECIDED = pa.schema(
    [
        ("nth", pa.int64()),
        *map(_OUTCOMES.field, ("positions", "verdict", "votes_for", "votes_against", "margin", "split")),
        *[("chosen", pa.int64()), ("chosen_prompt", pa.string()), ("chosen_content", pa.string())],
        *[("rejected", pa.int64()), ("rejected_prompt", pa.string()), ("rejected_content", pa.string())],
    ]
)
_PUBLISHED = pa.schema(
    {"nth": pa.int64()} | dict.fromkeys(("chosen_content", "rejected_content", "split"), pa.string())
)
# A record that is in several pairs stands if any of them does.
_VERDICTS = """
    SELECT position, CASE WHEN count(verdict) = count(*) THEN min(verdict) END AS verdict
    FROM (SELECT unnest(positions) AS position, verdict FROM outcomes) GROUP BY position"""


@dataclass(frozen=True)
class PairsConfig:
    tables: Mapping[str, PairTable]
    score_columns: Mapping[str, Mapping[str, Column]]  # for each table: those of its scores that are stages' columns
    token_stage: str | None  # the stage whose tokens pairs are made of
    extra_token_stages: Sequence[str]  # the other codecs that exports of pairs name
    splits: Splits
    recompute: bool
    store: Store
    cache: TableCache
    scratch: str


@frozen
class PairsResult:
    pairs: OrderedTable
    verdicts: Table  # `position` and `verdict`, for each record that was in a vote or was a take
    description: dict[str, Any] | None  # what a version records of them; None for a recipe that has no pairs
    audit: dict[str, Any] | None
    warnings: Sequence[str]
    reused: bool  # nothing had to be decided again


def build_pairs(merged: MergedCorpus, pairing: PairsConfig) -> PairsResult:
    with merged.open_database() as db:
        uri, description, reused = _outcomes(db, pairing) if pairing.tables else (None, None, False)
        db.load("outcomes", _OUTCOMES, read_batches(uri) if uri else [])
        pairs = db.to_ordered_parquet(_kept_pairs(pairing.token_stage, pairing.extra_token_stages), pairing.scratch)
        db.attach("pairs", pairs)
        audit, warnings = audit_pairs(db) if pairing.tables else (None, [])
        return PairsResult(pairs, db.to_parquet(_VERDICTS, pairing.scratch), description, audit, warnings, reused)


def _candidates(name: str, pairing: PairsConfig) -> str:
    """A pair table's records, or for mining with no table, each caption of each accepted clip.

    The scores follow the verdict. Where one is among a clip's `extras`, it is all of those.
    """
    table, columns = pairing.tables[name], pairing.score_columns[name]
    prompt, which = "unnest(captions)", "role = 'clip' AND verdict IS NULL"
    if table.table:
        prompt, which = "coalesce(captions[1], '')", f"source = {sql_literal(name)}"

    def score(nth: int, by: str) -> str:
        if not (column := columns.get(by)):
            return (
                f"extras ->> '{score_key(nth)}'"
                if table.table
                else normalize_name(by)
                if normalize_name(by) in AUDIO_STAT_TYPES
                else "extras"
            )
        if column.per_caption:
            return f"{column.in_records}[1]" if table.table else f"unnest({column.in_records})"
        return column.in_records

    first, *more = starmap(score, enumerate(table.mine.score_names if table.mine else [""]))
    return f"""
        SELECT position, source, vote, won, audio, content, {prompt} AS prompt,
            coalesce(held_split, split) AS split, {first} AS score, verdict,
            {", ".join(f"{it} AS {score_key(nth)}" for nth, it in enumerate(more, 1))}
        FROM records WHERE {which}"""


def _rivals(db: Database, name: str, pairing: PairsConfig) -> Iterator[Iterator[PairSide]]:
    """A mined table's takes, a prompt at a time."""
    table = pairing.tables[name]
    names = table.mine.score_names if table.mine else []
    in_extras = [
        not (table.table or by in pairing.score_columns[name] or normalize_name(by) in AUDIO_STAT_TYPES) for by in names
    ]
    prompt = sql_strip("prompt")
    alone = f"if(verdict IS NULL AND {prompt} <> '', NULL, position)"
    query = f"""
        SELECT min(position) OVER (PARTITION BY {prompt}, split, {alone}), {prompt}, *
        FROM ({_candidates(name, pairing)}) ORDER BY 1, 2, position, prompt"""

    def cell(extras: str, by: str) -> Any:
        return next(
            (cell for column, cell in json.loads(extras).items() if normalize_name(column) == normalize_name(by)), None
        )

    def side(*fields: Any) -> PairSide:
        *rest, first, verdict = fields[:_SIDE_FIELDS]
        each = zip((first, *fields[_SIDE_FIELDS:]), names, in_extras, strict=True)
        return _side(*rest, [parse_number(cell(it, by) if is_in else it) for it, by, is_in in each], verdict)

    return ((side(*row[2:]) for row in rows) for _, rows in groupby(db.stream(query), itemgetter(0, 1)))


def _contests(db: Database, pairing: PairsConfig) -> Iterator[Iterator[PairSide]]:
    """The sides of all the votes, those on the same two clips at a time."""
    if not (voted := [_candidates(name, pairing) for name, table in pairing.tables.items() if not table.mine]):
        return iter(())
    query = f"""
        SELECT coalesce(min(content) OVER ballot || max(content) OVER ballot, (min(position) OVER ballot)::VARCHAR), *
        FROM ({" UNION ALL ".join(voted)}) WINDOW ballot AS (PARTITION BY source, vote) ORDER BY 1, position"""
    return ((_side(*row[1:-2], [], row[-1]) for row in rows) for _, rows in groupby(db.stream(query), itemgetter(0)))


def _side(*fields: Any) -> PairSide:
    *rest, verdict = fields
    return PairSide(*rest, verdict and PairRejection(**verdict))  # type: ignore[call-arg]


def _outcomes(db: Database, pairing: PairsConfig) -> tuple[str, dict[str, Any], bool]:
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
    uri, reused = pairing.cache.locate("pairs", key, pairing.recompute)
    if not reused:
        _decide(db, pairing, published, uri)
        write_checksum(uri)
    more = {"more_tokens": list(pairing.extra_token_stages)} if pairing.extra_token_stages else {}
    return uri, {"inputs": inputs, "key": key, "splits": pairing.splits, "tokens": pairing.token_stage, **more}, reused


def _decided(db: Database, pairing: PairsConfig) -> Iterator[Pair]:
    for sides in _contests(db, pairing):
        yield from count_votes(sides)
    for name, table in pairing.tables.items():
        if table.mine:
            for takes in _rivals(db, name, pairing):
                yield from mine_pairs(takes, table.mine)


def _as_row(nth: int, pair: Pair) -> tuple[Any, ...]:
    """Of `_DECIDED`."""
    sides = ((it.position, it.prompt, it.content) if it else (None,) * 3 for it in (pair.chosen, pair.rejected))
    split = pair.chosen and pair.chosen.split
    return nth, pair.positions, pair.verdict, pair.votes_for, pair.votes_against, pair.margin, split, *chain(*sides)


def _decide(db: Database, pairing: PairsConfig, published: Version | None, uri: str) -> None:
    """Memory holds only the votes on one pair of clips, or the takes of one prompt."""
    db.load_rows("unsorted", _DECIDED, starmap(_as_row, enumerate(_decided(db, pairing))))
    db.create("decided", "SELECT row_number() OVER (ORDER BY list_sort(positions), nth) AS number, * FROM unsorted")
    db.rows("DROP TABLE unsorted")
    is_readable = published and published.is_readable("pairs")
    rows = published.rows("pairs", ["chosen.content", "rejected.content", "split"]) if published and is_readable else ()
    each = ((nth, it["chosen"]["content"], it["rejected"]["content"], it["split"]) for nth, it in enumerate(rows))
    db.load_rows("published", _PUBLISHED, each)
    contents = "least(chosen_content, rejected_content) || greatest(chosen_content, rejected_content)"
    db.view(
        "standing",
        f"""
        SELECT decided.* REPLACE (coalesce(nullif(split, ''), earlier) AS split) FROM decided LEFT JOIN (
            SELECT {contents} AS contents, arg_max(split, nth) AS earlier FROM published GROUP BY 1
        ) ON contents = {contents} WHERE verdict IS NULL""",
    )
    assign_pair_splits(db, pairing.splits)
    outcomes = f"""
        SELECT {", ".join(_OUTCOMES.names)} FROM (
            SELECT decided.* REPLACE (linked.split AS split, coalesce(decided.verdict, linked.verdict) AS verdict),
                linked_group FROM decided LEFT JOIN linked USING (number))"""
    with files.atomic_write(uri) as file, pq.ParquetWriter(file, _OUTCOMES, compression="zstd") as writer:
        for batch in db.batches(outcomes):
            writer.write_batch(batch.cast(_OUTCOMES))


def _kept_pairs(stage: str | None, more: Sequence[str]) -> str:
    def side(name: str, it: str) -> str:
        fields = ", ".join(f"{field}: {it}.{field}" for field in ("content", "seconds", "start_s", "end_s", "extras"))
        frames, at = (f"{it}.{stage}_frames", f"{it}.{stage}_at") if stage else ("NULL::BIGINT", "NULL::INTEGER")
        name_it = f"{it}.id[length({it}.source) + 2:]"
        others = "".join(f', {it}.{of}_{part} AS "{name}_{of}_{part}"' for of in more for part in ("at", "frames"))
        return f"""
            {{name: {name_it}, audio: {it}.path, prompt: {name}_prompt, frames: {frames}, {fields}}} AS {name},
            {at} AS {name}_at{others}"""

    return f"""
        SELECT row_number() OVER (ORDER BY list_sort(positions), chosen_prompt) AS position, won.source, won.row,
            outcomes.split, votes_for, votes_against, margin, linked_group, won.shown_as = 'A' AS a_won,
            {side("chosen", "won")}, {side("rejected", "lost")}
        FROM outcomes JOIN gathered won ON won.position = chosen JOIN gathered lost ON lost.position = rejected
        WHERE outcomes.verdict IS NULL"""
