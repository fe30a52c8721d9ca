"""Find the sounds whose prints are nearly the same, without comparing each with every other."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from audiotok.audio.soundprint import BITS
from audiotok.io.database import Database
from audiotok.io.tables import fresh_path

REVISION = 2  # raise it when the same prints would give other groups
MAX_BITS_APART = 120  # unrelated sounds are 256 apart, give or take 15
# A short clip has few independent parts, so two takes of one word can come near by chance: as near as 111 bits.
SHORT_BITS_APART, SHORT_SECONDS, LONG_SECONDS = 80, 1.0, 2.5
MAX_SECONDS_APART = 0.3  # encoders pad a little
# Prints are sorted many times, each time from another of their bytes, and each is compared with the next few only.
SORTS, NEIGHBOURS = 32, 8
CHUNK_PRINTS = 16_384  # so that the comparisons stay in the processor's cache
FIRST_WORDS = 5  # of 64 bits. Unrelated prints are past the limit in these alone, so the rest is seldom looked at.

GROUPS = pa.schema({"content": pa.string(), "sound": pa.string()})


def _near_pairs(prints: NDArray[np.uint8], seconds: NDArray[np.float64], sort: int) -> Iterator[NDArray[np.int64]]:
    """Rows of `prints` [count, bytes] that are near, as [2, pairs]."""
    start = sort * (BITS // 8 - 4) // (SORTS - 1)
    order = prints[:, start : start + 4].view(">u4")[:, 0].astype(np.uint64) << 32 | np.arange(
        len(prints), dtype=np.uint64
    )
    order.sort()
    for at in range(0, len(order), CHUNK_PRINTS):
        rows = order[at : at + CHUNK_PRINTS + NEIGHBOURS].astype(np.uint32).astype(np.int64)
        words = prints.view(np.uint64).take(rows, axis=0)
        first_words = np.ascontiguousarray(words[:, :FIRST_WORDS].T)
        for step in range(1, NEIGHBOURS + 1):
            apart = np.bitwise_count(first_words[:, :-step] ^ first_words[:, step:]).sum(axis=0, dtype=np.uint16)
            if len(near := np.flatnonzero(apart <= MAX_BITS_APART)):
                apart = np.bitwise_count(words[near] ^ words[near + step]).sum(axis=1)
                pairs = np.stack([rows[near], rows[near + step]])
                shorter, longer = np.sort(seconds[pairs], axis=0)
                most = np.interp(shorter, [SHORT_SECONDS, LONG_SECONDS], [SHORT_BITS_APART, MAX_BITS_APART])
                yield pairs[:, (apart <= most) & (longer - shorter <= MAX_SECONDS_APART)]


def near_groups(db: Database, prints: str) -> pa.Table:
    """Name the group of each `content` that has a near copy. The query also gives `seconds` and `soundprint`."""
    db.create("prints", f"SELECT *, row_number() OVER (ORDER BY seconds, content) - 1 AS nth FROM ({prints})")
    if not (count := db.value("SELECT count(*) FROM prints")):
        return GROUPS.empty_table()
    bits = np.asarray(np.memmap(fresh_path(db.scratch), np.uint8, "w+", shape=(count, BITS // 8)))
    seconds = np.empty(count)
    for batch in db.batches("SELECT nth, seconds, soundprint FROM prints"):
        fixed, rows = batch["soundprint"].cast(pa.binary(BITS // 8)), batch["nth"].to_numpy()
        bits[rows] = np.frombuffer(fixed.buffers()[1], np.uint8, len(rows) * BITS // 8).reshape(len(rows), -1)
        seconds[rows] = batch["seconds"].to_numpy()
    edges = np.zeros(0, np.int64)
    for sort in range(SORTS):
        edges = np.unique(np.concatenate([edges, *(a * count + b for a, b in _near_pairs(bits, seconds, sort))]))
    if not len(edges):
        return GROUPS.empty_table()

    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    rows, ends = np.unique(np.concatenate(divmod(edges, count)), return_inverse=True)
    graph = coo_array((np.ones(len(edges), bool), ends.reshape(2, -1)), shape=(len(rows), len(rows)))
    linked = pa.table({"nth": rows, "component": connected_components(graph, directed=False)[1]})
    db.load("linked", linked.schema, linked.to_batches())
    groups = "SELECT content, min(content) OVER (PARTITION BY component) AS sound FROM prints JOIN linked USING (nth)"
    return pa.Table.from_batches(db.batches(groups), GROUPS)
