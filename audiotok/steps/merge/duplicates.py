"""Which clips are the same sound, and which of those to keep."""

from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.io import files
from audiotok.io.database import Database
from audiotok.io.digests import digest_of
from audiotok.steps.merge.near_duplicates import (
    GROUPS_SCHEMA,
    REVISION,
    NearDuplicateSearch,
    group_near_duplicates,
    search_near_duplicates,
)
from audiotok.steps.merge.overlapping_spans import find_overlaps
from audiotok.store.table_cache import TableCache, write_checksum

DuplicatePolicy = Literal["keep", "drop", "drop_leaks"]

# The copy to keep is the one that is most held out.
_HELD_OUT = "regexp_matches(split, '^(test|eval)', 'i') DESC, regexp_matches(split, '^(train|development)', 'i')"
_SPLIT = "if(split = 'validation', 'val', split)"


def _read(uri: str) -> NearDuplicateSearch:
    with files.open_read(uri) as file:
        hashes, pairs = (it[0].values.to_numpy() for it in pq.ParquetFile(file).read().columns)
    return NearDuplicateSearch(hashes, pairs.reshape(2, -1))


def _write(found: NearDuplicateSearch, uri: str) -> None:
    with files.atomic_write(uri) as file:
        table = pa.table({name: [it.ravel()] for name, it in found._asdict().items()})
        pq.write_table(table, file, compression="none", use_dictionary=False)
    write_checksum(uri)


def find_duplicates(
    db: Database, clips: str, into: str, policy: DuplicatePolicy, cache: TableCache, prints_key: str, forced: bool
) -> None:
    """List each of the `clips` that has a copy which is more held out or comes earlier.

    `prints_key` names the stage that made their prints.
    """
    prints = f"SELECT content, seconds, soundprint FROM {clips} WHERE soundprint IS NOT NULL"
    uri, there = cache.locate("near", digest_of(REVISION, prints_key), forced)
    earlier = _read(uri) if there else None
    if (found := search_near_duplicates(db, prints, earlier)) is not earlier:
        _write(found, uri)
    db.load("near", GROUPS_SCHEMA, group_near_duplicates(db, prints, found).to_batches())
    drops = {"keep": "false", "drop": "true", "drop_leaks": "leaks"}[policy]
    db.create(
        into,
        f"""
        WITH sounds AS NOT MATERIALIZED (
            SELECT position, id, split, content, coalesce(near.sound, content) AS sound
            FROM {clips} LEFT JOIN near USING (content)
        ), copies AS (
            SELECT *, first({{id: id, split: split, content: content}}) OVER ranked AS kept FROM sounds
            WHERE sound IN (SELECT sound FROM sounds GROUP BY sound HAVING count(*) > 1)
            WINDOW ranked AS (PARTITION BY sound ORDER BY {_HELD_OUT}, position)
        )
        SELECT position, id, split, kept.id AS copy_of, kept.split AS copy_of_split,
            if(content = kept.content, 'exact', 'near') AS kind,
            {_SPLIT} <> {_SPLIT.replace("split", "kept.split")} AS leaks, {drops} AS dropped
        FROM copies WHERE id <> kept.id""",
    )


def add_partial_copies(db: Database, clips: str, records: str, into: str, policy: DuplicatePolicy) -> None:
    """Add to the duplicates each clip that overlaps a span of the same recording in a split that is more held out."""
    db.view(
        "spans",
        f"""
        SELECT position, clip.id, clip.split, {_SPLIT.replace("split", "clip.split")} AS same_split,
            record.digest, record.channel, record.start_s, record.seconds
        FROM (SELECT position, id, split FROM {clips}) AS clip JOIN {records} AS record USING (position)
        WHERE position NOT IN (SELECT position FROM {into} WHERE leaks)""",
    )
    find_overlaps(db, "spans", "overlapping", _HELD_OUT)
    db.rows(f"DELETE FROM {into} WHERE position IN (SELECT position FROM overlapping)")
    db.rows(
        f"INSERT INTO {into} SELECT position, id, split, kept.id, kept.split, 'partial', true, ? FROM overlapping",
        policy != "keep",
    )


def count_duplicates(db: Database, duplicates: str) -> dict[str, Any]:
    """`leaks` counts the copies that are still in the dataset, in another split than the clip that they copy."""
    counts = {
        "exact": "kind = 'exact'",
        "near": "kind = 'near'",
        "partial": "kind = 'partial'",
        "dropped": "dropped",
        "leaks": "leaks AND NOT dropped",
    }
    [row] = db.rows(f"SELECT {', '.join(f'count(*) FILTER ({it})' for it in counts.values())} FROM {duplicates}")
    return {name: count for name, count in zip(counts, row, strict=True) if count or name != "partial"}


def describe_leaks(db: Database, duplicates: str) -> str | None:
    for *example, count in db.rows(f"""
        SELECT id, split, kind, copy_of, copy_of_split, count(*) OVER () FROM {duplicates}
        WHERE leaks AND NOT dropped ORDER BY position LIMIT 1"""):
        return (
            "Clips that are copies of one in another split: {5:,}, such as {0} in {1} ({2} copy of {3} in {4}). "
            "`duplicates: drop_leaks` keeps the held-out ones."
        ).format(*example, count)
    return None
