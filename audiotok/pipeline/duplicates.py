"""Find the clips that are the same sound, and drop them if the recipe says so."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from audiotok.audio.soundprint import BITS
from audiotok.io import files
from audiotok.io.database import Database
from audiotok.io.digests import digest_of
from audiotok.pipeline.run import Run

REVISION = 1  # raise it when the same prints would give other groups
MAX_BITS_APART = 120  # unrelated sounds are 256 apart, give or take 15
MAX_SECONDS_APART = 0.3  # encoders pad a little
# Prints are sorted many times, each time from another of their bytes, and each is compared with the next few only.
SORTS, NEIGHBOURS = 32, 8

_GROUPS = pa.schema({"content": pa.string(), "sound": pa.string()})
# The copy to keep is the one that is most held out.
_HELD_OUT = "regexp_matches(split, '^(test|eval)', 'i') DESC, regexp_matches(split, '^(train|development)', 'i')"
_SPLIT = "if(split = 'validation', 'val', split)"


def _near_pairs(db: Database) -> Iterator[tuple[str, str]]:
    for sort in range(SORTS):
        key = f"soundprint[{sort * (BITS // 8 - 4) // (SORTS - 1) + 1}:][:4]"
        carried = None
        for batch in db.batches(f"SELECT content, seconds, soundprint FROM prints ORDER BY {key}, seconds, content"):
            batch = pa.concat_batches([carried, batch]) if carried else batch
            carried, seconds = batch[-NEIGHBOURS:], batch["seconds"].to_numpy()
            prints = np.frombuffer(b"".join(batch["soundprint"].to_pylist()), np.uint64).reshape(len(batch), -1)
            for step in range(1, NEIGHBOURS + 1):
                rows = np.flatnonzero(np.bitwise_count(prints[:-step] ^ prints[step:]).sum(axis=1) <= MAX_BITS_APART)
                rows = rows[np.abs(seconds[rows] - seconds[rows + step]) <= MAX_SECONDS_APART]
                yield from zip(*(batch["content"].take(at).to_pylist() for at in (rows, rows + step)), strict=True)


def near_groups(db: Database) -> pa.Table:
    """For each `content` of the `prints` table that has a near copy, the name of its group."""
    from scipy.cluster.hierarchy import DisjointSet

    linked = DisjointSet()
    for one, other in _near_pairs(db):
        linked.add(one)
        linked.add(other)
        linked.merge(one, other)
    groups = [(min(group), group) for group in linked.subsets()]
    return pa.Table.from_pylist([{"content": it, "sound": name} for name, group in groups for it in group], _GROUPS)


def settle_duplicates(run: Run) -> None:
    """Make `duplicates`: each clip that has a copy which is more held out or comes earlier."""
    db = run.db
    uri = run.cached("near", digest_of(REVISION, run.indexes["probe"].folder, db.checksum("SELECT content FROM clips")))
    if files.kind(uri) and "probe" not in run.recompute:
        db.load_file("near", uri)
    else:
        db.create(
            "prints",
            """SELECT key AS content, seconds, soundprint FROM stored_probe
            WHERE soundprint IS NOT NULL AND key IN (SELECT content FROM clips)""",
        )
        db.load("near", _GROUPS, near_groups(db).to_batches())
        db.save("FROM near ORDER BY content", uri)
    drops = {"keep": "false", "drop": "true", "drop_leaks": "leaks"}[run.recipe.duplicates]
    db.create(
        "duplicates",
        f"""
        WITH sounds AS (
            SELECT position, id, split, content, coalesce(sound, content) AS sound
            FROM clips LEFT JOIN near USING (content)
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
    db.rows("""
        UPDATE settled SET verdict = {
            reason: 'duplicate', detail: printf('%s copy of %s in %s', kind, copy_of, copy_of_split), broken: false}
        FROM duplicates WHERE dropped AND duplicates.id = settled.id AND role = 'clip' AND verdict IS NULL;
        DELETE FROM clips WHERE id IN (SELECT id FROM duplicates WHERE dropped)""")


def count_duplicates(db: Database) -> dict[str, Any]:
    """`leaks` counts the copies that are still in the dataset, in another split than the clip that they copy."""
    counts = {
        "exact": "kind = 'exact'",
        "near": "kind = 'near'",
        "dropped": "dropped",
        "leaks": "leaks AND NOT dropped",
    }
    [row] = db.rows(f"SELECT {', '.join(f'count(*) FILTER ({it})' for it in counts.values())} FROM duplicates")
    return dict(zip(counts, row, strict=True))


def describe_leaks(db: Database) -> str | None:
    for *example, count in db.rows("""
        SELECT id, split, kind, copy_of, copy_of_split, count(*) OVER () FROM duplicates
        WHERE leaks AND NOT dropped ORDER BY position LIMIT 1"""):
        return (
            "Clips that are copies of one in another split: {5:,}, such as {0} in {1} ({2} copy of {3} in {4}). "
            "`duplicates: drop_leaks` keeps the held-out ones."
        ).format(*example, count)
    return None
