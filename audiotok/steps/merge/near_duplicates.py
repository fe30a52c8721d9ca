"""Find clips whose acoustic fingerprints are almost equal, without comparing every clip with every other.

A fingerprint has 512 bits, held as eight 64-bit words. The distance between two fingerprints is their Hamming distance:
the number of bits that differ. The search is a sorted-neighbourhood method. Each pass sorts the fingerprints by a
different window of four bytes, and compares each fingerprint only with the next few in that order.

Near duplicates form groups, and the search keeps only enough pairs to connect each group. A later search reuses the
pairs that are still neighbours. It compares only the new fingerprints, and those that have lost their link to a group.
It finds the same groups as a search from scratch.

In SQL, `soundprint` is a clip's fingerprint, and `content` is the digest of its audio.

`fingerprints_sql` is a query that gives `content`, `seconds` and `soundprint`. The other terms are:

- A *row* is the index of a fingerprint in `_Fingerprints`. Its *hash* is a 64-bit hash of its `content`.
- A *sort key* is a 64-bit integer, with the pass's four bytes in its high half and the row in its low half.
- Two rows are *neighbours* if their sorted keys are at most `NEIGHBOURS` places apart.
- The *screen* is a cheap first comparison of only two words. `screen_paths` are the files that hold those words.
- An array of shape [2, pairs] has one pair in each column.
"""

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
from audiotok.steps.merge.spanning_forest import SpanningForest, label_groups

REVISION = 4  # raise it when the same fingerprints would give a different saved search

MAX_BITS_APART = 120  # unrelated clips are 256 ± 15 bits apart
# A short clip has few independent parts, so two takes of one word can be as close as 111 bits by chance. The limit
# therefore rises linearly from `SHORT_BITS_APART` at `SHORT_SECONDS` to `MAX_BITS_APART` at `LONG_SECONDS`.
SHORT_BITS_APART = 80
SHORT_SECONDS = 1.0
LONG_SECONDS = 2.5
MAX_SECONDS_APART = 0.3  # copies may differ in length by this much, because audio encoders add some padding
# A quick screen compares only two of the eight words. In those 128 bits, unrelated fingerprints are 64 ± 6 bits apart,
# and a pair at the limit of `MAX_BITS_APART` is 30 ± 4 bits apart.
SCREEN_BITS_APART = 49

SORT_PASSES = 32
NEIGHBOURS = 8  # in each pass, a fingerprint is compared with this many that follow it
CHUNK_FINGERPRINTS = 16_384  # few enough for the comparisons to stay in the CPU's cache
MAX_NEW_SHARE = 0.1  # if more of the fingerprints are new, a full search is faster than an incremental search

WORDS = FINGERPRINT_BITS // 64
_FINGERPRINT_BYTES = FINGERPRINT_BITS // 8
_WORD_BYTES = 8
_WINDOW_BYTES = 4

# `sound` names a group of near duplicates. It is the smallest `content` in the group.
GROUPS_SCHEMA = pa.schema({"content": pa.string(), "sound": pa.string()})
Rows = NDArray[np.int64]  # indexes into the fingerprints
Words = NDArray[np.uint64]


class NearDuplicateSearch(NamedTuple):
    """The result of a search. Each fingerprint is identified by a 64-bit hash of its clip's `content`."""

    hashes: Words  # sorted; the hashes of all fingerprints that were searched
    pairs: Words  # [2, pairs]; the hashes of enough pairs of near duplicates to connect each group
    sort_passes: NDArray[np.uint8]  # for each pair, a pass in which its two fingerprints are neighbours


class _Increment(NamedTuple):
    """The work left for a search that builds on an earlier search."""

    new_rows: Rows  # the fingerprints that the earlier search did not have
    earlier_pairs: Rows  # [2, pairs]; the pairs that the earlier search kept
    sort_passes: NDArray[np.uint8]  # of those pairs


class _Fingerprints:
    """The fingerprints to search: one row per distinct `content`, sorted by the clip's length and then by its hash.

    Each of the eight words, the length and the hash is a column in its own scratch file. A file is memory-mapped only
    while it is read, which keeps memory use low.
    """

    def __init__(self, db: Database, fingerprints_sql: str) -> None:
        self._word_paths = [new_scratch_path(db.scratch) for _ in range(WORDS)]
        self._seconds_path = new_scratch_path(db.scratch)
        self._hashes_path = new_scratch_path(db.scratch)
        self._all_paths = [*self._word_paths, self._seconds_path, self._hashes_path]
        self._write_columns(db, fingerprints_sql)
        self._deduplicate_and_sort()

    def _write_columns(self, db: Database, fingerprints_sql: str) -> None:
        """Run the query, and append each word of the fingerprints, the lengths and the hashes to their own files."""
        query = f"SELECT hash(content) AS hash, seconds::DOUBLE AS seconds, soundprint FROM ({fingerprints_sql})"
        with ExitStack() as stack:
            column_files = [stack.enter_context(open(path, "wb")) for path in self._all_paths]
            for batch in db.batches(query, CHUNK_FINGERPRINTS):
                # Arrow's buffer 1 holds the bytes of all the batch's fingerprints end to end.
                raw_bytes = batch["soundprint"].cast(pa.binary(_FINGERPRINT_BYTES)).buffers()[1]
                big_endian_words = np.frombuffer(raw_bytes, ">u8", len(batch) * WORDS).reshape(-1, WORDS)
                words = big_endian_words.T.astype(np.uint64, order="C")  # [WORDS, rows]
                for file, column in zip(column_files, [*words, batch["seconds"], batch["hash"]], strict=True):
                    file.write(np.asarray(column).data)

    def _deduplicate_and_sort(self) -> None:
        """Rewrite the files with one row per hash, sorted by length and then by hash."""
        order = self.hashes.argsort().astype(np.uint32)  # the old row numbers, in their new order
        repeats = np.flatnonzero(np.diff(self.hashes[order]) == 0)  # places where the next hash is the same
        order = np.delete(order, repeats)
        # The sort is stable, so rows of equal length stay in the order of their hashes.
        order = order[self.seconds[order].argsort(stable=True)]
        for path in self._all_paths:
            Path(path).write_bytes(_memory_map(path)[order].data)

    @property
    def hashes(self) -> Words:
        return _memory_map(self._hashes_path)

    @property
    def seconds(self) -> NDArray[np.float64]:
        return _memory_map(self._seconds_path).view(np.float64)

    def connect(self, forest: SpanningForest, rows: Rows | None = None) -> None:
        """Add to the forest the near duplicates that all the passes find for these rows, or for every row."""
        for sort_pass in range(SORT_PASSES):
            word_index, byte_offset = _window_of_pass(sort_pass)
            keys = self._sort_keys(word_index, byte_offset)
            # The screen uses two words outside the window, because neighbours agree inside it even when unrelated.
            # A negative index wraps around to the last words.
            screen_paths = (self._word_paths[word_index - 2], self._word_paths[word_index - 3])
            if rows is None:
                candidates = _screen_all_neighbours(keys, screen_paths, forest.groups)
            else:
                candidates = _screen_neighbours_of(rows, keys, screen_paths)
            pairs = [forest.needed(self._keep_near_duplicates(chunk)) for chunk in candidates]
            del keys  # free its memory before the next step
            forest.add(forest.needed(np.concatenate(pairs, axis=1)), sort_pass)

    def are_neighbours(self, pairs: Rows, sort_passes: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """Return a mask of the pairs whose two rows are neighbours in the pass that is given for them."""
        mask = np.zeros(len(sort_passes), bool)
        for sort_pass in np.unique(sort_passes).tolist():
            keys = self._sort_keys(*_window_of_pass(sort_pass))
            is_in_pass = sort_passes == sort_pass
            lower_keys, higher_keys = np.sort(keys[pairs[:, is_in_pass]], axis=0)
            keys.sort()
            farthest_ranks = (keys.searchsorted(lower_keys) + NEIGHBOURS).clip(max=len(keys) - 1)
            mask[is_in_pass] = higher_keys <= keys[farthest_ranks]
        return mask

    def _sort_keys(self, word_index: int, byte_offset: int) -> Words:
        """Return one sort key per row, with 4 bytes of the fingerprint in its high half and the row in its low half.

        Those bytes start `byte_offset` bytes into the word `word_index`, and may continue into the next word.
        """
        bit_offset = 8 * byte_offset
        # Shifting left moves the window's first byte to the top of the word.
        keys = _memory_map(self._word_paths[word_index]) << np.uint64(bit_offset)
        next_words = _memory_map(self._word_paths[(word_index + 1) % WORDS])
        crosses_words = byte_offset + _WINDOW_BYTES > _WORD_BYTES
        for start in range(0, len(keys), CHUNK_FINGERPRINTS):
            chunk = keys[start : start + CHUNK_FINGERPRINTS]  # a view, so `keys` is changed in place
            end = start + len(chunk)
            if crosses_words:  # fill the bits that the shift emptied with the start of the next word
                chunk |= next_words[start:end] >> (64 - bit_offset)
            high_half = (chunk >> 32) << 32  # clears the low 32 bits
            chunk[:] = high_half | np.arange(start, end, dtype=np.uint64)
        return keys

    def _keep_near_duplicates(self, pairs: Rows) -> Rows:
        """Return the pairs, of shape [2, pairs], whose whole fingerprints and whose lengths are close enough."""
        distances = _hamming_distances(self._word_paths, pairs)
        is_close = distances <= MAX_BITS_APART
        pairs = pairs[:, is_close]
        distances = distances[is_close]
        shorter_s, longer_s = np.sort(self.seconds[pairs], axis=0)
        # Shorter clips are more often similar by chance, so they get a stricter limit.
        max_distances = np.interp(shorter_s, [SHORT_SECONDS, LONG_SECONDS], [SHORT_BITS_APART, MAX_BITS_APART])
        return pairs[:, (distances <= max_distances) & (longer_s - shorter_s <= MAX_SECONDS_APART)]


def _window_of_pass(sort_pass: int) -> tuple[int, int]:
    """Return the word, and the byte in it, at which a pass's window starts. The windows are spread evenly."""
    return divmod(sort_pass * (_FINGERPRINT_BYTES - _WINDOW_BYTES) // (SORT_PASSES - 1), _WORD_BYTES)


def _memory_map(path: str) -> Words:
    """Return a read-only view of a file as an array of 64-bit words."""
    return np.asarray(np.memmap(path, np.uint64, "r"))


def _rows_of_keys(keys: Words) -> Rows:
    """Return the row that each sort key holds in its low 32 bits."""
    return keys.astype(np.uint32).astype(np.int64)


def _hamming_distances(word_paths: Iterable[str], pairs: Rows) -> NDArray[np.uint16]:
    """Return the number of bits that differ in each pair of rows, counting only the words in these files."""
    distances = np.zeros(pairs.shape[1], np.uint16)
    for path in word_paths:
        words = _memory_map(path)
        distances += np.bitwise_count(words.take(pairs[0]) ^ words.take(pairs[1]))
    return distances


def _screen_all_neighbours(keys: Words, screen_paths: tuple[str, str], groups: NDArray[np.uint32]) -> Iterator[Rows]:
    """Sort `keys` in place, and yield in chunks the rows [2, pairs] of all neighbours that pass the screen.

    Pairs that are in one group already are left out. Within a chunk, the closest neighbours come first.
    """
    keys.sort()
    first_words = _memory_map(screen_paths[0])
    second_words = _memory_map(screen_paths[1])
    for start in range(0, len(keys), CHUNK_FINGERPRINTS):
        # Chunks overlap, so that the last rows of a chunk also meet their neighbours.
        rows = _rows_of_keys(keys[start : start + CHUNK_FINGERPRINTS + NEIGHBOURS])
        first = first_words.take(rows)
        second = second_words.take(rows)
        group = groups.take(rows)
        pairs = []
        for gap in range(1, NEIGHBOURS + 1):
            # Compare every row with the row `gap` places later. XOR sets the bits in which two words differ.
            distances = np.bitwise_count(first[:-gap] ^ first[gap:]) + np.bitwise_count(second[:-gap] ^ second[gap:])
            close = np.flatnonzero((distances <= SCREEN_BITS_APART) & (group[:-gap] != group[gap:]))
            pairs.append(np.stack([rows[close], rows[close + gap]]))
        yield np.concatenate(pairs, axis=1)


def _screen_neighbours_of(rows: Rows, keys: Words, screen_paths: tuple[str, str]) -> Iterator[Rows]:
    """Sort `keys` in place, and yield in chunks the pairs of these rows with neighbours that pass the screen."""
    own_keys = keys[rows]
    keys.sort()
    for start in range(0, len(rows), CHUNK_FINGERPRINTS):
        ranks = keys.searchsorted(own_keys[start : start + CHUNK_FINGERPRINTS])  # indexes into the sorted keys
        pairs = _rows_of_keys(keys[_pair_with_neighbours(ranks, len(keys))])
        yield pairs[:, _hamming_distances(screen_paths, pairs) <= SCREEN_BITS_APART]


def _pair_with_neighbours(ranks: Rows, length: int) -> Rows:
    """Pair each index into an array of this `length` with the `NEIGHBOURS` indexes on each side. Return [2, pairs]."""
    offsets = np.outer(np.arange(1, NEIGHBOURS + 1), [-1, 1]).ravel()  # -1, 1, -2, 2 and so on: the closest first
    pairs = np.stack([np.tile(ranks, len(offsets)), np.add.outer(offsets, ranks).ravel()])
    in_bounds = (pairs[1] >= 0) & (pairs[1] < length)
    return pairs[:, in_bounds]


def search_near_duplicates(
    db: Database, fingerprints_sql: str, earlier: NearDuplicateSearch | None = None
) -> NearDuplicateSearch:
    """Find the groups of near duplicates among the rows of a query that gives `content`, `seconds` and `soundprint`.

    Passing the `earlier` search saves time and never changes the groups. If nothing is new, it is returned as it is.
    """
    if not db.value(f"SELECT EXISTS ({fingerprints_sql})"):
        return NearDuplicateSearch(np.zeros(0, np.uint64), np.zeros((2, 0), np.uint64), np.zeros(0, np.uint8))
    fingerprints = _Fingerprints(db, fingerprints_sql)
    increment = _find_increment(earlier, fingerprints) if earlier else None
    if earlier and increment and not len(increment.new_rows):
        return earlier

    forest = SpanningForest(len(fingerprints.hashes))
    rows_to_compare = _keep_earlier_pairs(forest, increment, fingerprints) if increment else None
    fingerprints.connect(forest, rows_to_compare)
    return NearDuplicateSearch(np.sort(fingerprints.hashes), fingerprints.hashes[forest.pairs], forest.sort_passes)


def _keep_earlier_pairs(forest: SpanningForest, increment: _Increment, fingerprints: _Fingerprints) -> Rows | None:
    """Add the earlier pairs that still hold to the forest. Return the rows that must be compared, or None for all.

    New fingerprints may have pushed a pair apart, and so broken its group into pieces. A pair that the earlier search
    did not keep may still join two pieces. It has a row outside the largest piece, so those rows are compared.
    """
    still_neighbours = fingerprints.are_neighbours(increment.earlier_pairs, increment.sort_passes)
    forest.add(increment.earlier_pairs[:, still_neighbours], increment.sort_passes[still_neighbours])
    if still_neighbours.all():
        return increment.new_rows

    rows, earlier_groups = label_groups(increment.earlier_pairs)
    pieces = forest.groups[rows]
    # With the rows in order of the size of their piece, each earlier group's first row is in its largest piece.
    by_size = np.argsort(-np.bincount(pieces)[pieces], stable=True)
    _, first_of_group = np.unique(earlier_groups[by_size], return_index=True)
    largest_piece_by_group = pieces[by_size[first_of_group]]
    rows_to_compare = np.concatenate([increment.new_rows, rows[pieces != largest_piece_by_group[earlier_groups]]])
    return rows_to_compare if len(rows_to_compare) <= MAX_NEW_SHARE * len(forest.groups) else None


def _find_increment(earlier: NearDuplicateSearch, fingerprints: _Fingerprints) -> _Increment | None:
    """Return the rows that are new since the `earlier` search, and its pairs. Return None if a full search is needed.

    Adding fingerprints can only push old neighbours apart. So if none was removed, every pair either was found before
    or includes a new fingerprint. A full search is needed if a fingerprint was removed, or if many are new.
    """
    rows_by_hash = fingerprints.hashes.argsort().astype(np.uint32)
    count = len(rows_by_hash)
    added_count = count - len(earlier.hashes)
    if not 0 <= added_count <= MAX_NEW_SHARE * count:
        return None
    sorted_hashes = fingerprints.hashes[rows_by_hash]
    is_new = np.ones(count, bool)  # in the order of `sorted_hashes`
    # Look up every earlier hash among the present hashes. A hash that is not there gets the index of a different hash.
    for start in range(0, len(earlier.hashes), CHUNK_FINGERPRINTS):
        earlier_hashes = earlier.hashes[start : start + CHUNK_FINGERPRINTS]
        indexes = sorted_hashes.searchsorted(earlier_hashes).clip(max=count - 1)
        if not np.array_equal(sorted_hashes[indexes], earlier_hashes):  # a fingerprint was removed
            return None
        is_new[indexes] = False
    return _Increment(
        new_rows=rows_by_hash[is_new].astype(np.int64),
        earlier_pairs=rows_by_hash[sorted_hashes.searchsorted(earlier.pairs)].astype(np.int64),
        sort_passes=earlier.sort_passes,
    )


def group_near_duplicates(db: Database, fingerprints_sql: str, search: NearDuplicateSearch) -> pa.Table:
    """Join the search's pairs into groups (connected components), and return a table of `GROUPS_SCHEMA`.

    The table has one row for each `content` that has a near duplicate.
    """
    if not search.pairs.size:
        return GROUPS_SCHEMA.empty_table()

    hashes, component_of_node = label_groups(search.pairs)
    components = pa.table({"hash": hashes, "component": component_of_node})
    db.load("components", components.schema, components.to_batches())
    query = f"""
        SELECT DISTINCT content, min(content) OVER (PARTITION BY component) AS sound
        FROM ({fingerprints_sql}) JOIN components ON hash = hash(content)"""
    return pa.Table.from_batches(db.batches(query), GROUPS_SCHEMA)
