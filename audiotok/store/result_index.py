"""Find a stage's stored results by key, at a cost that follows the keys asked for and not the size of the store.

The shards are the truth. A saved index only spares opening each one, and is mended against their listing. During a run
the index lies in scratch files that are mapped while they are searched, so its memory does not grow either.
"""

import json
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
from audiotok.store.shards import SHARD_NAME, index_schema, read_shard_index
from audiotok.store.table_cache import matches_checksum, write_checksum

CHUNK_ROWS = 1 << 16
SORTED_ROWS = 1 << 20  # lists of sorted hashes are merged up to this length
UNSAVED_SHARDS, UNSAVED_BYTES = 16, 64 << 20  # reading this much costs less than writing a large index again
READ_THREADS = 8
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93], np.uint64)


def _hashes(keys: pa.Array) -> NDArray[np.uint64]:
    fixed = keys.cast(pa.binary(HEX_DIGITS))
    words = np.frombuffer(fixed.buffers()[1], np.uint64, 4 * len(fixed), HEX_DIGITS * fixed.offset)
    return np.asarray(words.reshape(-1, 4) @ _MIXERS)


class ResultIndex:
    """Use it from one thread at a time."""

    def __init__(self, folder: str, saved_uri: str, schema: pa.Schema, scratch: str, *, heal: bool = True) -> None:
        """Damaged shards are left out. With `heal`, the store may be written to, to set them aside."""
        self.folder = folder
        self._saved_uri = saved_uri
        self._result_schema, self._schema = schema, index_schema(schema)
        self._scratch = scratch
        self._chunks: list[str] = []  # Arrow files of entries
        self._starts = [0]  # each chunk's first entry, and then the count of all
        self._sorted: list[tuple[str, int]] = []  # files of [2, length]: hashes in order, and their entries
        listed, saved = self._listed(), self._saved_stamps()
        damaged, newly_damaged = find_damaged_shards(folder, listed, saved, heal=heal)
        self.newly_damaged = [f"{folder}/{name}" for name in sorted(newly_damaged)]
        self._left_out = damaged
        self._stamps = {name: stamp for name, stamp in listed.items() if name not in damaged}  # as they were checked
        self._saved = saved
        self.shards: set[str] = set()
        if good := pa.array(sorted(saved.keys() & self._stamps.keys()), pa.string()):
            batches = read_batches(saved_uri, rows=CHUNK_ROWS)
            whole = len(good) == len(saved)
            self.add(pa.table(it if whole else it.filter(pc.is_in(it["shard"], good))) for it in batches)
        self._add_shards(set(self._stamps))

    def _listed(self) -> dict[str, files.FileStat]:
        return {name: stamp for name, stamp in files.stat_folder(self.folder).items() if SHARD_NAME.fullmatch(name)}

    def _saved_stamps(self) -> dict[str, files.FileStat]:
        if not matches_checksum(self._saved_uri):
            return {}
        with files.open_read(self._saved_uri) as file:
            stamps = json.loads(pq.read_metadata(file).metadata[b"stamps"])
        return {name: (size, mark) for name, (size, mark) in stamps.items()}

    def refresh(self) -> None:
        """Take in shards that nobody reported, such as those of a job that then failed."""
        self._add_shards(self._listed().keys() - self._left_out)

    def _add_shards(self, listed: set[str]) -> None:
        def indexes(uris: list[str]) -> Iterator[pa.Table]:
            with ThreadPoolExecutor(READ_THREADS) as threads:
                for start in range(0, len(uris), 8 * READ_THREADS):
                    group = uris[start : start + 8 * READ_THREADS]
                    yield from threads.map(lambda uri: read_shard_index(uri, self._result_schema), group)

        self.add(indexes([f"{self.folder}/{name}" for name in sorted(listed - self.shards)]))

    def add(self, tables: Iterable[pa.Table]) -> None:
        waiting: list[pa.Table] = []
        for table in tables:
            waiting.append(table.cast(self._schema))
            if sum(map(len, waiting)) >= CHUNK_ROWS:
                self._add_chunk(pa.concat_tables(waiting))
                waiting = []
        if sum(map(len, waiting)):
            self._add_chunk(pa.concat_tables(waiting))

    def _add_chunk(self, table: pa.Table) -> None:
        [entries] = table.combine_chunks().to_batches()
        with pa.ipc.new_file(chunk := new_scratch_path(self._scratch), self._schema) as writer:
            writer.write_batch(entries)
        first, kept = self._starts[-1], list(self._sorted)
        pairs = np.stack([_hashes(entries["key"]), np.arange(first, first + len(entries), dtype=np.uint64)])
        while kept and kept[-1][1] <= 2 * pairs.shape[1] and kept[-1][1] + pairs.shape[1] <= SORTED_ROWS:
            pairs = np.concatenate([np.load(kept.pop()[0]), pairs], axis=1)
        path = f"{new_scratch_path(self._scratch)}.npy"
        Path(path).write_bytes(npy_bytes(pairs.take(pairs[0].argsort(), axis=1)))
        # Only now, so that a full disk leaves the index as it was.
        merged, self._sorted = self._sorted[len(kept) :], [*kept, (path, pairs.shape[1])]
        self._chunks.append(chunk)
        self._starts.append(first + len(entries))
        self.shards.update(entries["shard"].unique().to_pylist())
        for path, _ in merged:
            os.unlink(path)

    def find(self, keys: pa.ChunkedArray) -> pa.Table:
        """The newest entry for each key, in their order: a row of nulls where there is none, or the key is null."""
        wanted = keys.combine_chunks().drop_null()
        hashes = np.sort(_hashes(wanted)) if len(wanted) else np.zeros(0, np.uint64)
        numbers = np.sort(np.concatenate([np.zeros(0, np.uint64), *self._matches(hashes)])).astype(np.int64)
        numbers = np.delete(numbers, np.flatnonzero(np.diff(numbers) == 0))  # several times faster than np.unique
        parts = [self._schema.empty_table()]
        while len(numbers):
            at = bisect_right(self._starts, numbers[0]) - 1
            here, numbers = np.split(numbers, [np.searchsorted(numbers, self._starts[at + 1])])
            with pa.memory_map(self._chunks[at]) as file:
                parts.append(pa.ipc.open_file(file).read_all().take(here - self._starts[at]))
        entries = pa.concat_tables(parts)
        if self._repeats(entries):
            entries = entries.sort_by([("shard", "descending")])  # a shard's name starts with its run's time
        return entries.take(pc.index_in(keys, entries["key"]))

    @staticmethod
    def _repeats(entries: pa.Table) -> bool:
        return len(entries) > 1 and not np.diff(np.sort(_hashes(entries["key"].combine_chunks()))).all()

    def _matches(self, hashes: NDArray[np.uint64]) -> Iterator[NDArray[np.uint64]]:
        for path, length in self._sorted:
            known, entries = np.load(path, mmap_mode="r")
            at, left = np.searchsorted(known, hashes), hashes
            while len(at):  # a key that was computed again has several entries
                same = (at < length) & (known[at.clip(max=length - 1)] == left)
                yield entries[at[same]]
                at, left = at[same] + 1, left[same]

    def save(self) -> None:
        listed = self._listed() if self.shards - self._stamps.keys() else {}
        stamps = {name: it for name in sorted(self.shards) if (it := self._stamps.get(name) or listed.get(name))}
        unsaved = [size for name, (size, mark) in stamps.items() if self._saved.get(name) != (size, mark)]
        is_large = self._starts[-1] > CHUNK_ROWS
        if stamps == self._saved or (is_large and len(unsaved) < UNSAVED_SHARDS and sum(unsaved) < UNSAVED_BYTES):
            return
        with (
            files.atomic_write(self._saved_uri) as file,
            pq.ParquetWriter(
                file, self._schema, compression="zstd", use_dictionary=["shard"], write_statistics=False
            ) as writer,
        ):
            for chunk in self._chunks:
                with pa.memory_map(chunk) as entries:
                    writer.write_table(pa.ipc.open_file(entries).read_all())
            writer.add_key_value_metadata({"stamps": json.dumps(dict.fromkeys(sorted(self.shards), (0, "")) | stamps)})
        write_checksum(self._saved_uri)
        self._saved = stamps
