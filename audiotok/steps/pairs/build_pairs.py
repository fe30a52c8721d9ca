"""The pairs step, which builds a version's table of preference pairs from votes and from scored takes of a prompt.

The decisions are cached in the store as the table `outcomes`, which has a row for each pair, kept or not. This module
finds or fills that cache, and joins the kept pairs with their clips' records. In SQL, `position` identifies a record,
and `verdict` is a rejection, or null for a record or pair that is kept.

A version is one published state of the dataset, and its manifest is the JSON file that describes it. A take is one of
several clips for the same prompt, and to mine is to pair takes by their scores. A record is one use of a clip, and the
table `gathered` has all records. A token stage is a codec that the recipe runs. A record's column `STAGE_at` says where
its tokens are stored, and `STAGE_frames` is their length.

In `outcomes`, `chosen` and `rejected` are the positions of the winner's and the loser's records. `positions` lists
every record that counts towards the pair.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from attrs import frozen

from audiotok.io.database import Database
from audiotok.io.digests import digest_of
from audiotok.io.parquet_batches import read_batches
from audiotok.io.scratch_tables import OrderedTable, Table
from audiotok.recipe.pair_settings import PairTable
from audiotok.recipe.splits import Splits
from audiotok.steps.merge.merge_partitions import MergedCorpus
from audiotok.steps.pairs.audit import audit_pairs
from audiotok.steps.pairs.candidates import PairSource
from audiotok.steps.pairs.decide_pairs import OUTCOMES_SCHEMA, write_pair_outcomes
from audiotok.store.stage_columns import Column
from audiotok.store.table_cache import TableCache, write_checksum
from audiotok.store.versions import Store, Version

REVISION = 2  # part of the cache key; raise it when the same inputs would give different pairs

# Each record's rejection. A record that is in several pairs is rejected only if all of them are.
# `count(verdict)` counts only the verdicts that are not null.
_RECORD_VERDICTS_SQL = """
    SELECT position, CASE WHEN count(verdict) = count(*) THEN min(verdict) END AS verdict
    FROM (SELECT unnest(positions) AS position, verdict FROM outcomes)
    GROUP BY position"""


@dataclass(frozen=True)
class PairsConfig:
    """The parts of a recipe and of a run that the pairs step needs."""

    tables: Mapping[str, PairTable]  # the items of the recipe's `pairs`, by name
    score_columns: Mapping[str, Mapping[str, Column]]  # for each item, the scores that stages compute, by name
    token_stage: str | None  # the stage whose tokens the pairs point at
    extra_token_stages: Sequence[str]  # other codec stages whose tokens an export of pairs asks for
    splits: Splits  # each split's share
    recompute: bool  # decide the pairs again even if the outcomes are cached
    store: Store
    cache: TableCache
    scratch: str


@frozen
class PairsResult:
    """The result of the pairs step. Its tables are files in the run's scratch folder."""

    pairs: OrderedTable  # the kept pairs
    verdicts: Table  # the `position` and `verdict` of each record that was a side of a vote or was a take
    description: dict[str, Any] | None  # the manifest's `pairing`; None if the recipe has no pairs
    audit: dict[str, Any] | None  # statistics on the pairs; None if the recipe has no pairs
    warnings: Sequence[str]
    reused: bool  # the outcomes came from the cache


class _CachedOutcomes(NamedTuple):
    """A table of outcomes in the cache."""

    uri: str
    description: dict[str, Any]  # the manifest's `pairing`
    reused: bool  # the table was already there


def build_pairs(merged: MergedCorpus, config: PairsConfig) -> PairsResult:
    """Decide the preference pairs, or load the cached decisions, and write the table of kept pairs.

    If the recipe has no pairs, the result's tables are empty.
    """
    with merged.open_database() as db:
        outcomes = _get_or_decide_outcomes(db, config) if config.tables else None
        db.load("outcomes", OUTCOMES_SCHEMA, read_batches(outcomes.uri) if outcomes else [])
        pairs = db.to_ordered_parquet(_kept_pairs_sql(config.token_stage, config.extra_token_stages), config.scratch)
        verdicts = db.to_parquet(_RECORD_VERDICTS_SQL, config.scratch)
        if outcomes is None:
            return PairsResult(pairs, verdicts, description=None, audit=None, warnings=[], reused=False)
        db.attach("pairs", pairs)
        audit, warnings = audit_pairs(db)
        return PairsResult(pairs, verdicts, outcomes.description, audit, warnings, outcomes.reused)


def _get_or_decide_outcomes(db: Database, config: PairsConfig) -> _CachedOutcomes:
    """Find the table of outcomes for the present inputs in the cache, and write it there first if it is missing.

    Also build the description that the new manifest stores as `pairing`. It has the digest of the "inputs", the cache
    "key", the shares of the "splits", and the names of the token stages ("tokens" and "more_tokens").
    """
    sources = [PairSource(name, table, config.score_columns[name]) for name, table in config.tables.items()]
    inputs_digest = _digest_inputs(db, sources, config.splits)
    published = _current_version_with_splits(config.store, config.splits)
    published_description = published.manifest["pairing"] if published else {}
    if published_description.get("inputs") == inputs_digest:
        cache_key = published_description["key"]  # nothing has changed since that version
    else:
        # Published pairs keep their splits, so the published version is an input too.
        cache_key = digest_of(inputs_digest, published_description)

    uri, is_cached = config.cache.locate("pairs", cache_key, config.recompute)
    if not is_cached:
        write_pair_outcomes(db, sources, config.splits, published, uri)
        write_checksum(uri)

    description: dict[str, Any] = {
        "inputs": inputs_digest,
        "key": cache_key,
        "splits": config.splits,
        "tokens": config.token_stage,
    }
    if config.extra_token_stages:
        description["more_tokens"] = list(config.extra_token_stages)
    return _CachedOutcomes(uri, description, reused=is_cached)


def _digest_inputs(db: Database, sources: Sequence[PairSource], splits: Splits) -> str:
    """Return a digest of the candidate records, the mining settings and the splits' shares."""
    checksums_and_settings = []
    for source in sources:
        mining_settings = source.settings.mine.model_dump() if source.settings.mine else None
        checksums_and_settings.append((db.checksum(source.candidates_sql()), mining_settings))
    return digest_of(REVISION, checksums_and_settings, splits)


def _current_version_with_splits(store: Store, splits: Splits) -> Version | None:
    """Return the store's current version if it has pairs that were assigned with these shares, and otherwise None.

    Only then do published pairs keep their splits. When the shares change, all pairs are assigned again.
    """
    current = store.current()
    if current is None:
        return None
    description = current.manifest["pairing"]
    return current if description and description["splits"] == splits else None


def _kept_pairs_sql(token_stage: str | None, extra_token_stages: Sequence[str]) -> str:
    """Return the query for a version's `pairs` table, which joins each kept outcome with its two sides' records."""
    return f"""
        SELECT
            row_number() OVER (ORDER BY list_sort(positions), chosen_prompt) AS position,
            winner.source,
            winner.row,
            outcomes.split,
            votes_for,
            votes_against,
            margin,
            linked_group,
            winner.shown_as = 'A' AS a_won,
            {_side_columns_sql("chosen", "winner", token_stage, extra_token_stages)},
            {_side_columns_sql("rejected", "loser", token_stage, extra_token_stages)}
        FROM outcomes
        JOIN gathered AS winner ON winner.position = chosen
        JOIN gathered AS loser ON loser.position = rejected
        WHERE outcomes.verdict IS NULL"""


def _side_columns_sql(side: str, record: str, token_stage: str | None, extra_token_stages: Sequence[str]) -> str:
    """Return the SELECT columns for one side of a pair: a struct named `SIDE`, and `SIDE_at`, its tokens' location.

    `side` is "chosen" or "rejected", and `record` is the SQL alias of that side's record. Each extra token stage adds
    the columns `SIDE_STAGE_at` and `SIDE_STAGE_frames`.
    """
    frames = f"{record}.{token_stage}_frames" if token_stage else "NULL::BIGINT"
    token_location = f"{record}.{token_stage}_at" if token_stage else "NULL::INTEGER"
    id_without_source = f"{record}.id[length({record}.source) + 2:]"  # an id is "SOURCE/NAME", and SQL counts from 1
    struct = f"""{{
        name: {id_without_source},
        audio: {record}.path,
        prompt: {side}_prompt,
        frames: {frames},
        content: {record}.content,
        seconds: {record}.seconds,
        start_s: {record}.start_s,
        end_s: {record}.end_s,
        extras: {record}.extras
    }}"""
    columns = [f"{struct} AS {side}", f"{token_location} AS {side}_at"]
    for stage in extra_token_stages:
        columns.append(f'{record}.{stage}_at AS "{side}_{stage}_at"')
        columns.append(f'{record}.{stage}_frames AS "{side}_{stage}_frames"')
    return ", ".join(columns)
