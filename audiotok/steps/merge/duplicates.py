"""List the clips that are copies of another clip, and choose which copy to keep.

A copy is "exact" if it has the same `content` (the digest of its audio), "near" if its acoustic fingerprint is almost
the same, and "partial" if it overlaps another span of the same recording. A copy "leaks" if it is in a different split
from the clip that is kept. The recipe's policy keeps all copies, drops all, or drops only the copies that leak.

The table of duplicates has one row per copy, with the columns `position`, `id`, `split`, `copy_of`, `copy_of_split`,
`kind`, `leaks` and `dropped`.

The input is the table `clips`, in which `position` is a clip's place in the corpus and `id` is its name. A span is a
part of a recording. Test splits are the most "held-out", then validation and other splits, and then training splits. A
search is a `NearDuplicateSearch`: the hashes of all the clips that were compared, and the pairs that connect them.
"""

from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.io import files
from audiotok.io.database import Database
from audiotok.io.digests import digest_of
from audiotok.recipe.splits import canonical_split_sql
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

# This ORDER BY puts test splits first and training splits last. Of several copies, the first in this order is kept.
_HELD_OUT_FIRST = "regexp_matches(split, '^(test|eval)', 'i') DESC, regexp_matches(split, '^(train|development)', 'i')"
# For each policy, the SQL condition under which a copy is dropped.
_DROP_CONDITIONS = {"keep": "false", "drop": "true", "drop_leaks": "leaks"}


def find_duplicates(
    db: Database, policy: DuplicatePolicy, cache: TableCache, probe_folder: str, recompute: bool
) -> None:
    """Create the table `duplicates`, which lists the exact and near copies in the table `clips`.

    Of each group of copies, the clip in the most held-out split is kept, and the earliest clip breaks a tie.
    `probe_folder` identifies the stage that computed the acoustic fingerprints. `recompute` ignores the cached search.
    """
    # The column `soundprint` holds the acoustic fingerprint.
    fingerprints_sql = "SELECT content, seconds, soundprint FROM clips WHERE soundprint IS NOT NULL"
    search = _search_with_cache(db, fingerprints_sql, cache, probe_folder, recompute)
    db.load("near_groups", GROUPS_SCHEMA, group_near_duplicates(db, fingerprints_sql, search).to_batches())
    # `near_groups` maps the `content` of each near duplicate to `sound`, the name of its group. `grouped` gives every
    # clip a group, which for other clips is their own `content`. `copies` has the clips of the groups with several
    # members, each with the group's preferred clip as `kept`.
    db.create(
        "duplicates",
        f"""
        WITH grouped AS NOT MATERIALIZED (
            SELECT position, id, split, content, coalesce(near_groups.sound, content) AS group_id
            FROM clips LEFT JOIN near_groups USING (content)
        ), copies AS (
            SELECT *, first({{id: id, split: split, content: content}}) OVER by_preference AS kept
            FROM grouped
            WHERE group_id IN (SELECT group_id FROM grouped GROUP BY group_id HAVING count(*) > 1)
            WINDOW by_preference AS (PARTITION BY group_id ORDER BY {_HELD_OUT_FIRST}, position)
        )
        SELECT
            position,
            id,
            split,
            kept.id AS copy_of,
            kept.split AS copy_of_split,
            if(content = kept.content, 'exact', 'near') AS kind,
            {canonical_split_sql("split")} <> {canonical_split_sql("kept.split")} AS leaks,
            {_DROP_CONDITIONS[policy]} AS dropped
        FROM copies
        WHERE id <> kept.id""",
    )


def _search_with_cache(
    db: Database, fingerprints_sql: str, cache: TableCache, probe_folder: str, recompute: bool
) -> NearDuplicateSearch:
    """Search for near duplicates, building on the last run's cached search, and cache the result if it is new."""
    uri, is_cached = cache.locate("near", digest_of(REVISION, probe_folder), recompute)
    cached_search = _read_search(uri) if is_cached else None
    search = search_near_duplicates(db, fingerprints_sql, cached_search)
    # The same object is returned if no clip was added or removed.
    if search is not cached_search:
        _write_search(search, uri)
    return search


def _write_search(search: NearDuplicateSearch, uri: str) -> None:
    """Save a search as a Parquet file with one row, in which each cell is a flattened array."""
    table = pa.table({name: [array.ravel()] for name, array in search._asdict().items()})
    with files.atomic_write(uri) as file:
        pq.write_table(table, file, compression="none", use_dictionary=False)
    write_checksum(uri)


def _read_search(uri: str) -> NearDuplicateSearch:
    """Load a search that `_write_search` saved."""
    with files.open_read(uri) as file:
        table = pq.ParquetFile(file).read()
    hashes, pairs, sort_passes = (table[name][0].values.to_numpy() for name in NearDuplicateSearch._fields)
    return NearDuplicateSearch(hashes, pairs.reshape(2, -1), sort_passes)


def add_partial_copies(db: Database, policy: DuplicatePolicy) -> None:
    """Add to `duplicates` each clip that overlaps a span of the same recording in a more held-out split.

    Such a clip always leaks. If it is already listed as a copy that does not leak, that row is replaced.
    """
    # `spans` has the clips that are not yet known to leak. `records` supplies the `digest` of each clip's whole file.
    db.view(
        "spans",
        f"""
        SELECT
            position, clip.id, clip.split, {canonical_split_sql("clip.split")} AS canonical_split,
            record.digest, record.channel, record.start_s, record.seconds
        FROM (SELECT position, id, split FROM clips) AS clip
        JOIN records AS record USING (position)
        WHERE position NOT IN (SELECT position FROM duplicates WHERE leaks)""",
    )
    find_overlaps(db, spans_table="spans", output_table="overlapping", split_order=_HELD_OUT_FIRST)
    # `overlapping` has each such clip's `position`, `id` and `split`, and as `kept` the clip that it overlaps.
    db.rows("DELETE FROM duplicates WHERE position IN (SELECT position FROM overlapping)")
    is_dropped = policy != "keep"
    db.rows(
        """
        INSERT INTO duplicates (position, id, split, copy_of, copy_of_split, kind, leaks, dropped)
        SELECT position, id, split, kept.id, kept.split, 'partial', true, ? FROM overlapping""",
        is_dropped,
    )


def count_duplicates(db: Database) -> dict[str, Any]:
    """Count the rows of `duplicates` by kind, the copies that were dropped, and the leaks that remain in the dataset.

    The key "partial" is left out when its count is 0.
    """
    [counts] = db.dicts("""
        SELECT
            count(*) FILTER (kind = 'exact') AS exact,
            count(*) FILTER (kind = 'near') AS near,
            count(*) FILTER (kind = 'partial') AS partial,
            count(*) FILTER (dropped) AS dropped,
            count(*) FILTER (leaks AND NOT dropped) AS leaks
        FROM duplicates""")
    if not counts["partial"]:
        del counts["partial"]
    return counts


def describe_leaks(db: Database) -> str | None:
    """Return a warning about the copies that remain in a different split from their original, or None if none do."""
    first_leak = db.rows("""
        SELECT id, split, kind, copy_of, copy_of_split, count(*) OVER () AS leak_count
        FROM duplicates
        WHERE leaks AND NOT dropped
        ORDER BY position
        LIMIT 1""")
    if not first_leak:
        return None
    [(clip_id, split, kind, original_id, original_split, leak_count)] = first_leak
    return (
        f"Clips that are copies of one in another split: {leak_count:,}, such as {clip_id} in {split} "
        f"({kind} copy of {original_id} in {original_split}). `duplicates: drop_leaks` keeps the held-out ones."
    )
