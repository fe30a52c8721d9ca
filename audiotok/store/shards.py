"""Results live in shards: immutable Parquet files with a key, a fault or a result in each row."""

import os
import re
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate, groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from audiotok.errors import AudiotokError, BadInput
from audiotok.io import files
from audiotok.io.array_cells import from_cell, is_array, to_cell
from audiotok.io.digests import digest_file
from audiotok.io.folder_walk import FolderWalk

# A shard closes at either limit, which bounds what a crash can lose.
SHARD_BYTES = 256 << 20
SHARD_SECONDS = 120.0
ROW_GROUP_BYTES = 256 << 10  # what a reader of one clip has to fetch
SHARD_NAME = re.compile(r"\d{20}-.*-[0-9a-f]{32}\.parquet")  # the run, the job and the digest
KEY_FIELDS = [pa.field("key", pa.string()), pa.field("reason", pa.string()), pa.field("detail", pa.string())]


def digest_in_name(uri: str) -> str:
    return uri.removesuffix(".parquet").rpartition("-")[2]


def list_shards(store: str) -> Iterator[str]:
    return (uri for uri in FolderWalk(f"{store}/results") if SHARD_NAME.fullmatch(uri.rpartition("/")[2]))


def holds_arrays(uri: str) -> bool:
    """That a version may point at. False too for a shard that is too damaged to tell."""
    with suppress(pa.ArrowInvalid), files.open_read(uri) as file:
        return any(is_array(field) and b"hidden" not in field.metadata for field in pq.read_schema(file))
    return False


def write_shard(prefix: str, schema: pa.Schema, outcomes: Iterator[tuple[str, dict[str, Any] | BadInput]]) -> pa.Table:
    """Take outcomes until they end or the shard is full, and give its index. Its name ends in its digest."""
    full_schema = pa.schema([*KEY_FIELDS, *schema])
    packing = "none" if "tokens" in schema.names else "zstd"  # tokens are near noise, and are read the most
    deadline = time.monotonic() + SHARD_SECONDS
    group: list[dict[str, Any]] = []
    group_bytes = 0
    with files.staging_path(prefix) as draft:
        with (
            draft.open("wb") as file,
            pq.ParquetWriter(
                file,
                full_schema,
                compression=packing,
                use_dictionary=False,
                write_statistics=False,
                write_page_checksum=True,
            ) as writer,
        ):
            for key, outcome in outcomes:
                if isinstance(outcome, BadInput):
                    group.append({"key": key, "reason": outcome.reason, "detail": outcome.detail})
                else:
                    group.append({"key": key} | {field.name: to_cell(field, outcome[field.name]) for field in schema})
                group_bytes += sum(len(cell) for cell in group[-1].values() if isinstance(cell, bytes))
                if group_bytes >= ROW_GROUP_BYTES:
                    writer.write_table(pa.Table.from_pylist(group, full_schema))
                    group, group_bytes = [], 0
                if file.tell() >= SHARD_BYTES or time.monotonic() >= deadline:
                    break
            if group:
                writer.write_table(pa.Table.from_pylist(group, full_schema))
        uri = f"{prefix}-{digest_file(str(draft))}.parquet"
        index = read_shard_index(uri, schema, str(draft))
        files.put_atomically(draft, uri)
    return index


def index_schema(schema: pa.Schema) -> pa.Schema:
    """All of a result but its arrays, and where it lies."""
    scalars = [field.remove_metadata() for field in schema if not is_array(field)]
    return pa.schema([*KEY_FIELDS, *scalars, ("shard", pa.string()), ("shard_row", pa.int32())])


def read_shard_index(uri: str, schema: pa.Schema, copy: str | None = None) -> pa.Table:
    wanted = index_schema(schema)
    try:
        with files.open_read(copy or uri) as file:
            table = pq.ParquetFile(file).read(wanted.names[:-2], use_threads=False)
    except pa.ArrowInvalid as error:
        raise AudiotokError(f"{uri} is damaged ({error}). Delete it, and a run computes its results again.") from error
    names = [uri.rpartition("/")[2]] * len(table)
    return pa.table([*table.columns, names, range(len(table))], schema=wanted)


class RowReader:
    """Random access to Parquet rows through bounded caches. It keeps no file open, so it survives a fork."""

    def __init__(self, cache_bytes: int = 8 << 20) -> None:
        self._cache_bytes = cache_bytes
        self._footer = lru_cache(256)(_Footer)
        groups = LRUCache[Any, pa.Table](cache_bytes, lambda table: table.get_total_buffer_size() + 4096)
        self._group = cached(groups, lock=threading.Lock())(self._read_group)

    def __reduce__(self) -> tuple[type["RowReader"], tuple[int]]:
        return RowReader, (self._cache_bytes,)

    def array(self, uri: str, row: int, column: str) -> NDArray[Any]:
        group, at = self._find(uri, row)
        table = self._group(uri, group, (column,))
        return from_cell(table.field(0), table.column(0)[at])

    def rows(self, uri: str, rows: Sequence[int], columns: tuple[str, ...]) -> list[dict[str, Any]]:
        """Each row group is read once, whatever the rows' order."""
        found: dict[int, dict[str, Any]] = {}
        for group, members in groupby(sorted(rows), lambda row: self._find(uri, row)[0]):
            wanted, table = list(members), self._group(uri, group, columns)
            places = [row - self._footer(uri).starts[group] for row in wanted]
            part = table.slice(places[0], 1) if len(places) == 1 else table.take(places)
            found.update(zip(wanted, part.to_pylist(), strict=True))
        return [found[row] for row in rows]

    def columns(self, uri: str) -> list[str]:
        return list(self._footer(uri).metadata.schema.to_arrow_schema().names)

    def _find(self, uri: str, row: int) -> tuple[int, int]:
        starts = self._footer(uri).starts
        group = bisect_right(starts, row) - 1
        return group, row - starts[group]

    def _read_group(self, uri: str, group: int, columns: tuple[str, ...]) -> pa.Table:
        footer = self._footer(uri)
        with _opened(uri, footer.size) as file:
            parquet = pq.ParquetFile(
                file, metadata=footer.metadata, pre_buffer=files.is_remote(uri), page_checksum_verification=True
            )
            return parquet.read_row_group(group, columns, use_threads=False)


@contextmanager
def _opened(uri: str, size: int | None = None) -> Iterator[Any]:
    """With no reading ahead, so that only the columns that are asked for are fetched."""
    try:
        remote = files.is_remote(uri)
        with files.filesystem(uri).open(uri, cache_type="none", size=size) if remote else pa.OSFile(uri) as file:
            yield file
    except FileNotFoundError as error:
        raise AudiotokError(f"{uri} is gone from the store. Run the recipe to compute it again.") from error
    except (OSError, pa.ArrowInvalid) as error:
        if not isinstance(error, pa.ArrowInvalid) and (type(error) is not OSError or error.errno):  # not Parquet's own
            raise
        raise AudiotokError(f"{uri} is damaged. Run `audiotok verify` on the store, and then the recipe.") from error


class _Footer:
    def __init__(self, uri: str) -> None:
        with _opened(uri) as file:
            self.size, self.metadata = file.seek(0, os.SEEK_END), pq.read_metadata(file)
        groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        self.starts = [0, *accumulate(group.num_rows for group in groups)]
