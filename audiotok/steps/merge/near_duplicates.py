"""Find the sounds whose prints are nearly the same, without comparing each with every other."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from audiotok.audio.acoustic_fingerprint import FINGERPRINT_BITS
from audiotok.io.database import Database
from audiotok.io.scratch_tables import new_scratch_path

REVISION = 3  # raise it when the same prints would give other groups
MAX_BITS_APART = 120  # unrelated sounds are 256 apart, give or take 15
# A short clip has few independent parts, so two takes of one word can come near by chance: as near as 111 bits.
SHORT_BITS_APART, SHORT_SECONDS, LONG_SECONDS = 80, 1.0, 2.5
MAX_SECONDS_APART = 0.3  # encoders pad a little
# Prints are sorted many times, each time from another of their bytes, and each is compared with the next few only.
SORT_PASSES, NEIGHBOURS = 32, 8
WORDS = FINGERPRINT_BITS // 64
CHUNK_FINGERPRINTS = 16_384  # so that the comparisons stay in the processor's cache
# Two of a print's eight words are looked at first. Unrelated prints are 64 apart in those, give or take 6, and a pair
# at the limit 30, give or take 4.
FIRST_BITS_APART = 49

NEW_SHARE = 0.1  # with more new prints than this, it is quicker to search all again

GROUPS_SCHEMA = pa.schema({"content": pa.string(), "sound": pa.string()})
Rows = NDArray[np.int64]
Words = NDArray[np.uint64]


class NearDuplicateSearch(NamedTuple):
    """What a search found. A print goes by the hash of its content."""

    hashes: Words  # of all that it searched, in order
    pairs: Words  # [2, pairs]


class _Prints:
    """Each content once, in the order of its length and its hash.

    Each of a print's words, its length and its hash lie in scratch files, which are mapped only while they are read.
    """

    def __init__(self, db: Database, prints: str) -> None:
        paths = [new_scratch_path(db.scratch) for _ in range(WORDS + 2)]
        *self._words, self._seconds, self._hashes = paths
        with ExitStack() as stack:
            opened = [stack.enter_context(open(path, "wb")) for path in paths]
            query = f"SELECT hash(content) AS hash, seconds::DOUBLE AS seconds, soundprint FROM ({prints})"
            for batch in db.batches(query, CHUNK_FINGERPRINTS):
                content = batch["soundprint"].cast(pa.binary(FINGERPRINT_BITS // 8)).buffers()[1]
                words = np.frombuffer(content, ">u8", len(batch) * WORDS).reshape(-1, WORDS).T.astype(np.uint64, "C")
                for file, cells in zip(opened, [*words, batch["seconds"], batch["hash"]], strict=True):
                    file.write(np.asarray(cells).data)
        order = self.hashes.argsort().astype(np.uint32)
        order = np.delete(order, np.flatnonzero(np.diff(self.hashes[order]) == 0))
        order = order[self.seconds[order].argsort(stable=True)]
        for path in paths:
            Path(path).write_bytes(_mapped(path)[order].data)

    @property
    def hashes(self) -> Words:
        return _mapped(self._hashes)

    @property
    def seconds(self) -> NDArray[np.float64]:
        return _mapped(self._seconds).view(np.float64)

    def near(self, sort: int, only: tuple[Rows, Rows] | None) -> Rows:
        """The pairs of rows that one sort finds. With `only`, those of some rows, and those among some pairs."""
        at, skipped = divmod(sort * (FINGERPRINT_BITS // 8 - 4) // (SORT_PASSES - 1), 8)
        keys, first_words = self._keys(at, skipped), (self._words[at - 2], self._words[at - 3])
        sought = [keys[rows] for rows in only or ()]
        keys.sort()
        if only is None:
            pairs = np.concatenate(list(_all_neighbours(keys, *map(_mapped, first_words))), axis=1)
        else:
            pairs = _rows(keys[_some_neighbours(keys.searchsorted(sought[0]), keys.searchsorted(sought[1]), len(keys))])
            pairs = pairs[:, _bits_apart(map(_mapped, first_words), pairs) <= FIRST_BITS_APART]
        return self._within_limits(pairs)

    def _keys(self, at: int, skipped: int) -> Words:
        """Four bytes of each print, from a place in a word, and then its row."""
        keys = _mapped(self._words[at]) << np.uint64(8 * skipped)
        following = _mapped(self._words[(at + 1) % WORDS])
        for start in range(0, len(keys), CHUNK_FINGERPRINTS):
            part = keys[start : start + CHUNK_FINGERPRINTS]
            if skipped > 4:
                part |= following[start : start + len(part)] >> 64 - 8 * skipped
            part[:] = part >> 32 << 32 | np.arange(start, start + len(part), dtype=np.uint64)
        return keys

    def _within_limits(self, pairs: Rows) -> Rows:
        apart = _bits_apart(map(_mapped, self._words), pairs)
        pairs, apart = pairs[:, apart <= MAX_BITS_APART], apart[apart <= MAX_BITS_APART]
        shorter, longer = np.sort(self.seconds[pairs], axis=0)
        most = np.interp(shorter, [SHORT_SECONDS, LONG_SECONDS], [SHORT_BITS_APART, MAX_BITS_APART])
        return pairs[:, (apart <= most) & (longer - shorter <= MAX_SECONDS_APART)]


def _mapped(path: str) -> Words:
    return np.asarray(np.memmap(path, np.uint64, "r"))


def _rows(keys: Words) -> Rows:
    return keys.astype(np.uint32).astype(np.int64)


def _bits_apart(words: Iterable[Words], pairs: Rows) -> NDArray[np.uint16]:
    return np.asarray(sum(np.bitwise_count(it.take(pairs[0]) ^ it.take(pairs[1])).astype(np.uint16) for it in words))


def _all_neighbours(order: Words, first_word: Words, second_word: Words) -> Iterator[Rows]:
    """Those that are near in two words."""
    for start in range(0, len(order), CHUNK_FINGERPRINTS):
        rows, found = _rows(order[start : start + CHUNK_FINGERPRINTS + NEIGHBOURS]), []
        a, b = first_word.take(rows), second_word.take(rows)
        for step in range(1, NEIGHBOURS + 1):
            apart = np.bitwise_count(a[:-step] ^ a[step:]) + np.bitwise_count(b[:-step] ^ b[step:])
            near = np.flatnonzero(apart <= FIRST_BITS_APART)
            found.append(np.stack([rows[near], rows[near + step]]))
        yield np.concatenate(found, axis=1)


def _some_neighbours(places: Rows, pairs: Rows, count: int) -> Rows:
    """Each of some places with its neighbours, and those of some pairs of places that are neighbours."""
    steps = np.r_[-NEIGHBOURS:0, 1 : NEIGHBOURS + 1]
    around = np.stack([places.repeat(len(steps)), np.add.outer(places, steps).ravel()])
    inside, close = (around[1] >= 0) & (around[1] < count), np.abs(pairs[0] - pairs[1]) <= NEIGHBOURS
    return np.concatenate([around[:, inside], pairs[:, close]], axis=1)


def search_near_duplicates(
    db: Database, prints: str, earlier: NearDuplicateSearch | None = None
) -> NearDuplicateSearch:
    """The query gives `content`, `seconds` and `soundprint`. An `earlier` search saves time, and changes no result.

    New prints only push old ones apart. So where none is gone, a pair was found before or has a new print in it.
    """
    if not db.value(f"SELECT EXISTS ({prints})"):
        return NearDuplicateSearch(np.zeros(0, np.uint64), np.zeros((2, 0), np.uint64))
    loaded = _Prints(db, prints)
    only = _since(earlier, loaded) if earlier else None
    if earlier and only and not len(only[0]):
        return earlier
    edges, count = np.zeros(0, np.int64), len(loaded.hashes)
    for sort in range(SORT_PASSES):
        first, second = np.sort(loaded.near(sort, only), axis=0)
        edges = np.unique(np.concatenate([edges, first * count + second]))
    return NearDuplicateSearch(np.sort(loaded.hashes), loaded.hashes[np.stack(divmod(edges, count))])


def _since(earlier: NearDuplicateSearch, loaded: _Prints) -> tuple[Rows, Rows] | None:
    """The rows that are new, and the earlier pairs as rows. None if a print is gone, or many are new."""
    rows = loaded.hashes.argsort().astype(np.uint32)
    if not 0 <= len(rows) - len(earlier.hashes) <= NEW_SHARE * len(rows):
        return None
    hashes, is_new = loaded.hashes[rows], np.ones(len(rows), bool)
    for start in range(0, len(earlier.hashes), CHUNK_FINGERPRINTS):
        part = earlier.hashes[start : start + CHUNK_FINGERPRINTS]
        if not np.array_equal(hashes[known := hashes.searchsorted(part).clip(max=len(rows) - 1)], part):
            return None
        is_new[known] = False
    return rows[is_new].astype(np.int64), rows[hashes.searchsorted(earlier.pairs)].astype(np.int64)


def group_near_duplicates(db: Database, prints: str, found: NearDuplicateSearch) -> pa.Table:
    """Name the group of each `content` that has a near copy."""
    if not found.pairs.size:
        return GROUPS_SCHEMA.empty_table()

    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    hashes, ends = np.unique(found.pairs.ravel(), return_inverse=True)
    graph = coo_array((np.ones(len(ends) // 2, bool), ends.reshape(2, -1)), shape=(len(hashes), len(hashes)))
    linked = pa.table({"hash": hashes, "component": connected_components(graph, directed=False)[1]})
    db.load("linked", linked.schema, linked.to_batches())
    groups = f"""
        SELECT DISTINCT content, min(content) OVER (PARTITION BY component) AS sound
        FROM ({prints}) JOIN linked ON hash = hash(content)"""
    return pa.Table.from_batches(db.batches(groups), GROUPS_SCHEMA)
