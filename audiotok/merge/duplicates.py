"""Which clips are the same sound, and which of those to keep."""

from typing import Any, Literal

from audiotok.io.database import Database
from audiotok.io.digests import digest_of
from audiotok.merge.near import GROUPS, REVISION, near_groups
from audiotok.store.cache import Cache, seal

Policy = Literal["keep", "drop", "drop_leaks"]

# The copy to keep is the one that is most held out.
_HELD_OUT = "regexp_matches(split, '^(test|eval)', 'i') DESC, regexp_matches(split, '^(train|development)', 'i')"
_SPLIT = "if(split = 'validation', 'val', split)"


def find_duplicates(
    db: Database, clips: str, into: str, policy: Policy, cache: Cache, prints_key: str, forced: bool
) -> None:
    """List each of the `clips` that has a copy which is more held out or comes earlier.

    `prints_key` names the stage that made their prints.
    """
    contents = db.value(f"SELECT [count(*), sum(md5_number_lower(content))]::VARCHAR FROM {clips}")
    uri, there = cache.locate("near", digest_of(REVISION, prints_key, contents), forced)
    if there:
        db.load_file("near", uri)
    else:
        prints = f"SELECT DISTINCT content, seconds, soundprint FROM {clips} WHERE soundprint IS NOT NULL"
        db.load("near", GROUPS, near_groups(db, prints).to_batches())
        db.save("FROM near ORDER BY content", uri)
        seal(uri)
    drops = {"keep": "false", "drop": "true", "drop_leaks": "leaks"}[policy]
    db.create(
        into,
        f"""
        WITH sounds AS NOT MATERIALIZED (
            SELECT position, id, split, content, coalesce(sound, content) AS sound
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


def count_duplicates(db: Database, duplicates: str) -> dict[str, Any]:
    """`leaks` counts the copies that are still in the dataset, in another split than the clip that they copy."""
    counts = {
        "exact": "kind = 'exact'",
        "near": "kind = 'near'",
        "dropped": "dropped",
        "leaks": "leaks AND NOT dropped",
    }
    [row] = db.rows(f"SELECT {', '.join(f'count(*) FILTER ({it})' for it in counts.values())} FROM {duplicates}")
    return dict(zip(counts, row, strict=True))


def describe_leaks(db: Database, duplicates: str) -> str | None:
    for *example, count in db.rows(f"""
        SELECT id, split, kind, copy_of, copy_of_split, count(*) OVER () FROM {duplicates}
        WHERE leaks AND NOT dropped ORDER BY position LIMIT 1"""):
        return (
            "Clips that are copies of one in another split: {5:,}, such as {0} in {1} ({2} copy of {3} in {4}). "
            "`duplicates: drop_leaks` keeps the held-out ones."
        ).format(*example, count)
    return None
