"""Look up a stage's stored results by key, in a time that depends on the number of keys and not on the store's size.

Results are stored in shards, which are immutable Parquet files. The index has one entry per result: its key, its values
other than arrays, and its shard and row. The shards are the source of truth. A saved copy of the index only avoids
opening every shard, and is corrected against the folder's listing when it is loaded.

During a run the index lives in scratch files that are memory-mapped only while they are searched, so its memory use
does not grow with the store either. There are two kinds of scratch file:

- A chunk is an Arrow file of entries. Entries are numbered consecutively across the chunks.
- A hash file is a NumPy array of shape [2, length]: the hashes of some keys in sorted order, and their entry numbers.

A stage is a computation that runs on every clip, such as a codec. A key is the digest of one input, as 32 hex digits. A
table of entries has the columns `key`, `reason` and `detail` (set if the computation failed), the result's non-array
fields, `shard` (a file name) and `shard_row`. A shard's "stat" is the tuple (size in bytes, etag), where the etag is a
string that changes when the file is rewritten.
"""

import json
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from audiotok.io import files
from audiotok.io.array_cells import npy_bytes
from audiotok.io.digests import HEX_DIGITS
from audiotok.io.parquet_batches import read_batches
from audiotok.io.scratch_tables import new_scratch_path
from audiotok.store.damage import find_damaged_shards
from audiotok.store.recompute_markers import oldest_trusted_run
from audiotok.store.shards import SHARD_NAME, index_schema, read_shard_index
from audiotok.store.table_cache import matches_checksum, write_checksum

CHUNK_ROWS = 1 << 16
SORTED_ROWS = 1 << 20  # hash files are merged up to this length
# A large index is not saved again for fewer new shards and bytes than this, because reading them costs less.
UNSAVED_SHARDS = 16
UNSAVED_BYTES = 64 << 20
READ_THREADS = 8
_SHARDS_READ_AHEAD = 8 * READ_THREADS  # bounds the entries that wait in memory
_HASH_MULTIPLIERS = np.array(
    [0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93], np.uint64
)
_WORDS_PER_KEY = 4  # a key is 32 hex digits, which are read as four 64-bit words
_UNKNOWN_STAT = (0, "")  # a size and etag that match no file


def _hash_keys(keys: pa.Array) -> NDArray[np.uint64]:
    """Return a 64-bit hash of each key: a weighted sum of its four words, which wraps around on overflow."""
    fixed_width = keys.cast(pa.binary(HEX_DIGITS))
    # Arrow's buffer 1 holds all the keys' bytes end to end. A sliced array starts `offset` keys into that buffer.
    key_bytes = fixed_width.buffers()[1]
    words = np.frombuffer(
        key_bytes, np.uint64, count=_WORDS_PER_KEY * len(fixed_width), offset=HEX_DIGITS * fixed_width.offset
    )
    return np.asarray(words.reshape(-1, _WORDS_PER_KEY) @ _HASH_MULTIPLIERS)


def _may_have_repeated_keys(entries: pa.Table) -> bool:
    """Return True if the keys of any two entries have the same hash."""
    if len(entries) <= 1:
        return False
    hashes = np.sort(_hash_keys(entries["key"].combine_chunks()))
    return not np.diff(hashes).all()  # a difference of 0 means that two neighbouring hashes are equal


def _only_shards(stat_by_name: dict[str, files.FileStat]) -> dict[str, files.FileStat]:
    return {name: stat for name, stat in stat_by_name.items() if SHARD_NAME.fullmatch(name)}


class _HashFile(NamedTuple):
    """A scratch file with an array of shape [2, length]: sorted hashes of keys, and their entry numbers."""

    path: str
    length: int


class ResultIndex:
    """The index of one stage's folder of shards. Use it from one thread at a time."""

    def __init__(self, folder: str, saved_uri: str, schema: pa.Schema, scratch: str, *, heal: bool = True) -> None:
        """Index the intact shards in `folder`, starting from the index that was saved at `saved_uri`, if there is one.

        `schema` is the schema of the stage's results. With `heal`, damaged shards are also marked in the store or
        removed from it. Without `heal`, the store is only read.
        """
        self.folder = folder
        self.shards: set[str] = set()  # the file names of the shards that have entries in the index
        self._saved_uri = saved_uri
        self._result_schema = schema
        self._entry_schema = index_schema(schema)
        self._scratch = scratch
        self._chunk_paths: list[str] = []
        self._chunk_starts = [0]  # the number of each chunk's first entry, followed by the total number of entries
        self._hash_files: list[_HashFile] = []

        listing = files.stat_folder(folder)
        listed = _only_shards(listing)
        self._saved_stats = self._read_saved_stats()
        damaged = find_damaged_shards(folder, listed, self._saved_stats, heal=heal)
        self.newly_damaged = [f"{folder}/{name}" for name in sorted(damaged.new)]
        self._damaged = damaged.all
        # The size and etag of each intact shard at the time of that check.
        self._checked_stats = {name: stat for name, stat in listed.items() if name not in damaged.all}
        # A result in a shard whose name sorts before this may have been replaced by one that is now lost.
        self.oldest_trusted_run = oldest_trusted_run(listing, self._checked_stats)
        self.add(self._read_saved_entries())
        self._add_shards(set(self._checked_stats))

    def _list_shards(self) -> dict[str, files.FileStat]:
        """Return the size and etag of each shard that is in the folder now, by file name."""
        return _only_shards(files.stat_folder(self.folder))

    def _read_saved_stats(self) -> dict[str, files.FileStat]:
        """Return the size and etag of each shard in the saved index, or {} if that index is missing or damaged."""
        if not matches_checksum(self._saved_uri):
            return {}
        with files.open_read(self._saved_uri) as file:
            # `save` puts {shard name: [size, etag]} in the Parquet metadata, under the name "stamps".
            stats = json.loads(pq.read_metadata(file).metadata[b"stamps"])
        return {name: (size, etag) for name, (size, etag) in stats.items()}

    def _read_saved_entries(self) -> Iterator[pa.Table]:
        """Yield the entries of the saved index, except for shards that are now missing or damaged."""
        usable_shards = self._saved_stats.keys() & self._checked_stats.keys()
        if not usable_shards:
            return
        all_usable = len(usable_shards) == len(self._saved_stats)
        usable_names = pa.array(sorted(usable_shards), pa.string())
        for batch in read_batches(self._saved_uri, rows=CHUNK_ROWS):
            if not all_usable:
                batch = batch.filter(pc.is_in(batch["shard"], usable_names))
            yield pa.table(batch)

    def refresh(self) -> None:
        """List the folder again and index the new shards, such as shards from a job that failed after writing them."""
        self._add_shards(self._list_shards().keys() - self._damaged)

    def _add_shards(self, names: set[str]) -> None:
        """Read and add the entries of each of these shards that is not yet in the index."""
        new_uris = [f"{self.folder}/{name}" for name in sorted(names - self.shards)]
        self.add(self._read_shard_entries(new_uris))

    def _read_shard_entries(self, uris: list[str]) -> Iterator[pa.Table]:
        """Yield one table of entries for each shard. Several shards are read in parallel."""
        read_entries = partial(read_shard_index, schema=self._result_schema)
        with ThreadPoolExecutor(READ_THREADS) as threads:
            for start in range(0, len(uris), _SHARDS_READ_AHEAD):
                yield from threads.map(read_entries, uris[start : start + _SHARDS_READ_AHEAD])

    def add(self, tables: Iterable[pa.Table]) -> None:
        """Add tables of entries to the index. Small tables are combined into chunks of about `CHUNK_ROWS` rows."""
        pending: list[pa.Table] = []
        pending_rows = 0
        for table in tables:
            pending.append(table.cast(self._entry_schema))
            pending_rows += len(table)
            if pending_rows >= CHUNK_ROWS:
                self._add_chunk(pa.concat_tables(pending))
                pending = []
                pending_rows = 0
        if pending_rows:
            self._add_chunk(pa.concat_tables(pending))

    def _add_chunk(self, table: pa.Table) -> None:
        """Write these entries to a new chunk file, and make their keys searchable."""
        [entries] = table.combine_chunks().to_batches()
        chunk_path = new_scratch_path(self._scratch)
        with pa.ipc.new_file(chunk_path, self._entry_schema) as writer:
            writer.write_batch(entries)
        first_entry = self._chunk_starts[-1]
        hash_files = self._write_hashes(entries["key"], first_entry)

        # The index changes only after all files are written, so that a full disk leaves it as it was.
        merged_away_files = [hash_file for hash_file in self._hash_files if hash_file not in hash_files]
        self._hash_files = hash_files
        self._chunk_paths.append(chunk_path)
        self._chunk_starts.append(first_entry + len(entries))
        self.shards.update(entries["shard"].unique().to_pylist())
        for hash_file in merged_away_files:
            os.unlink(hash_file.path)

    def _write_hashes(self, keys: pa.Array, first_entry: int) -> list[_HashFile]:
        """Write a hash file for these new keys, and return the list that should replace `self._hash_files`.

        As in a log-structured merge tree, the newest files are merged into the new file while they are at most twice as
        long as it is. That keeps the number of files small.
        """
        entry_numbers = np.arange(first_entry, first_entry + len(keys), dtype=np.uint64)
        hashes_and_numbers = np.stack([_hash_keys(keys), entry_numbers])  # [2, length]
        unmerged = list(self._hash_files)
        while unmerged:
            length = hashes_and_numbers.shape[1]
            newest = unmerged[-1]
            if newest.length > 2 * length or newest.length + length > SORTED_ROWS:
                break
            hashes_and_numbers = np.concatenate([np.load(newest.path), hashes_and_numbers], axis=1)
            unmerged.pop()
        sorted_by_hash = hashes_and_numbers.take(hashes_and_numbers[0].argsort(), axis=1)
        path = f"{new_scratch_path(self._scratch)}.npy"
        Path(path).write_bytes(npy_bytes(sorted_by_hash))
        return [*unmerged, _HashFile(path, hashes_and_numbers.shape[1])]

    def find(self, keys: pa.ChunkedArray) -> pa.Table:
        """Return the newest entry for each key, in the keys' order. A null or unknown key gets a row of nulls."""
        entries = self._read_entries(self._candidate_entry_numbers(keys))
        if _may_have_repeated_keys(entries):
            # `index_in` takes the first match. A shard's name starts with its run's time, so sort the newest first.
            entries = entries.sort_by([("shard", "descending")])
        return entries.take(pc.index_in(keys, entries["key"]))

    def _candidate_entry_numbers(self, keys: pa.ChunkedArray) -> NDArray[np.int64]:
        """Return the sorted, distinct numbers of all entries whose hash equals the hash of one of these keys."""
        no_values = np.zeros(0, np.uint64)  # `np.concatenate` needs at least one array
        valid_keys = keys.combine_chunks().drop_null()
        hashes = np.sort(_hash_keys(valid_keys)) if len(valid_keys) else no_values
        unsorted_numbers = np.concatenate([no_values, *self._search_hash_files(hashes)])
        numbers = np.sort(unsorted_numbers).astype(np.int64)
        repeats = np.flatnonzero(np.diff(numbers) == 0)
        return np.delete(numbers, repeats)  # several times faster than np.unique

    def _search_hash_files(self, hashes: NDArray[np.uint64]) -> Iterator[NDArray[np.uint64]]:
        """Yield arrays that together hold the number of every entry with one of these hashes."""
        for path, length in self._hash_files:
            stored_hashes, entry_numbers = np.load(path, mmap_mode="r")
            positions = np.searchsorted(stored_hashes, hashes)
            sought = hashes  # `sought[i]` is the hash that is being looked for at `positions[i]`
            # A key that was computed again has several adjacent entries, so step forward while the hash still matches.
            while len(positions):
                in_bounds = positions < length
                hashes_at_positions = stored_hashes[positions.clip(max=length - 1)]
                matches = in_bounds & (hashes_at_positions == sought)
                yield entry_numbers[positions[matches]]
                positions = positions[matches] + 1
                sought = sought[matches]

    def _read_entries(self, numbers: NDArray[np.int64]) -> pa.Table:
        """Return the entries with these sorted numbers. Only the chunks that hold any of them are opened."""
        tables = [self._entry_schema.empty_table()]
        unread_numbers = numbers
        while len(unread_numbers):
            # Find the chunk of the first unread entry, and then count the unread entries that are in that same chunk.
            chunk_index = bisect_right(self._chunk_starts, unread_numbers[0]) - 1
            count_in_chunk = np.searchsorted(unread_numbers, self._chunk_starts[chunk_index + 1])
            rows_in_chunk = unread_numbers[:count_in_chunk] - self._chunk_starts[chunk_index]
            with pa.memory_map(self._chunk_paths[chunk_index]) as file:
                tables.append(pa.ipc.open_file(file).read_all().take(rows_in_chunk))
            unread_numbers = unread_numbers[count_in_chunk:]
        return pa.concat_tables(tables)

    def save(self) -> None:
        """Save the index in the store for later runs, unless too little has changed to be worth the write."""
        stats = self._indexed_shard_stats()
        if not self._is_worth_saving(stats):
            return
        recorded_stats = {name: stats.get(name, _UNKNOWN_STAT) for name in sorted(self.shards)}
        with (
            files.atomic_write(self._saved_uri) as file,
            pq.ParquetWriter(
                file, self._entry_schema, compression="zstd", use_dictionary=["shard"], write_statistics=False
            ) as writer,
        ):
            for chunk_path in self._chunk_paths:
                with pa.memory_map(chunk_path) as chunk:
                    writer.write_table(pa.ipc.open_file(chunk).read_all())
            writer.add_key_value_metadata({"stamps": json.dumps(recorded_stats)})
        write_checksum(self._saved_uri)
        self._saved_stats = stats

    def _indexed_shard_stats(self) -> dict[str, files.FileStat]:
        """Return the size and etag of each indexed shard. The folder is listed only if some shards are new."""
        has_new_shards = bool(self.shards - self._checked_stats.keys())
        listed = self._list_shards() if has_new_shards else {}
        stats = {}
        for name in sorted(self.shards):
            if stat := self._checked_stats.get(name) or listed.get(name):
                stats[name] = stat
        return stats

    def _is_worth_saving(self, stats: dict[str, files.FileStat]) -> bool:
        """Return True if the shards in `stats` differ enough from the shards in the saved index to save it again."""
        if stats == self._saved_stats:
            return False
        entry_count = self._chunk_starts[-1]
        if entry_count <= CHUNK_ROWS:  # a small index is cheap to write
            return True
        unsaved_sizes = [size for name, (size, etag) in stats.items() if self._saved_stats.get(name) != (size, etag)]
        return len(unsaved_sizes) >= UNSAVED_SHARDS or sum(unsaved_sizes) >= UNSAVED_BYTES
