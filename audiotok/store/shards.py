"""Write and read shards, the immutable Parquet files that hold a stage's results.

Each row has a `key`, which is the digest of one input. The row holds either the stage's result for that input, or the
`reason` and `detail` of the failure to compute it. A shard's index is all its columns except the arrays.

A stage is a computation that runs on every clip, such as a codec. A digest is a hash of some content. A row group is a
block of rows that Parquet reads as a unit, and the footer is the part of the file that says where each block is.
"""

import os
import re
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import groupby
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from audiotok.errors import AudiotokError, BadInput
from audiotok.io import files
from audiotok.io.array_cells import from_cell, is_array, to_cell
from audiotok.io.digests import digest_file
from audiotok.io.folder_walk import FolderWalk

# A shard is closed when it reaches either limit. This bounds the work that a crash can lose.
SHARD_BYTES = 256 << 20
SHARD_SECONDS = 120.0
ROW_GROUP_BYTES = 256 << 10  # reading one clip means fetching its whole row group
SHARD_NAME = re.compile(r"\d{20}-.*-[0-9a-f]{32}\.parquet")  # the run's id, the job, and the digest of the file
KEY_FIELDS = [pa.field("key", pa.string()), pa.field("reason", pa.string()), pa.field("detail", pa.string())]
_LOCATION_FIELDS = [pa.field("shard", pa.string()), pa.field("shard_row", pa.int32())]
_CACHED_FOOTERS = 256
_TABLE_OVERHEAD_BYTES = 4096  # the memory that a cached table is taken to use beside its buffers

_Outcome = tuple[str, dict[str, Any] | BadInput]  # an input's key, and its result or its failure


def shard_name(uri: str) -> str:
    """Return the file name at the end of a shard's URI."""
    return uri.rpartition("/")[2]


def digest_in_name(uri: str) -> str:
    """Return the digest that a shard had when it was written, which is the last part of its name."""
    return uri.removesuffix(".parquet").rpartition("-")[2]


def is_shard(uri: str) -> bool:
    """Return True if this file is named like a shard."""
    return SHARD_NAME.fullmatch(shard_name(uri)) is not None


def list_shards(store_uri: str) -> Iterator[str]:
    """Return an iterator over the URIs of all shards in the store."""
    return (uri for uri in FolderWalk(f"{store_uri}/results") if is_shard(uri))


def holds_arrays(uri: str) -> bool:
    """Return True if the shard has an array column that users can read. An unreadable shard gives False.

    An array column that is marked "hidden" is an intermediate result for another stage, and does not count.
    """
    with suppress(pa.ArrowInvalid), files.open_read(uri) as file:
        return any(is_array(field) and b"hidden" not in field.metadata for field in pq.read_schema(file))
    return False


def write_shard(prefix: str, schema: pa.Schema, outcomes: Iterator[_Outcome]) -> pa.Table:
    """Write one shard, named `PREFIX-DIGEST.parquet`, and return its index.

    `outcomes` yields (key, result or failure), and `schema` is the schema of a result. Writing stops early if the shard
    reaches its size or time limit. The caller then passes the same iterator again, for the next shard.
    """
    with files.staging_path(prefix) as staged_path:
        # The final name includes the file's digest, so the file is first written to a temporary local path.
        with staged_path.open("wb") as file:
            _write_outcomes(file, schema, outcomes)
        uri = f"{prefix}-{digest_file(str(staged_path))}.parquet"
        index = read_shard_index(uri, schema, local_copy=str(staged_path))
        files.put_atomically(staged_path, uri)
    return index


def _write_outcomes(file: IO[bytes], schema: pa.Schema, outcomes: Iterator[_Outcome]) -> None:
    """Write outcomes to `file` as Parquet, until they run out or the shard reaches its size or time limit.

    Each outcome becomes one row. Rows are buffered, and written as a row group once their arrays reach
    `ROW_GROUP_BYTES`. `to_cell` turns an array into bytes.
    """
    shard_schema = pa.schema([*KEY_FIELDS, *schema])
    # Tokens hardly compress, and they are the column that is read most often.
    compression = "none" if "tokens" in schema.names else "zstd"
    deadline = time.monotonic() + SHARD_SECONDS
    pending_rows: list[dict[str, Any]] = []
    pending_bytes = 0
    with pq.ParquetWriter(
        file,
        shard_schema,
        compression=compression,
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    ) as writer:
        for key, outcome in outcomes:
            if isinstance(outcome, BadInput):
                row: dict[str, Any] = {"key": key, "reason": outcome.reason, "detail": outcome.detail}
            else:
                row = {"key": key} | {field.name: to_cell(field, outcome[field.name]) for field in schema}
            pending_rows.append(row)
            pending_bytes += sum(len(cell) for cell in row.values() if isinstance(cell, bytes))
            if pending_bytes >= ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_pylist(pending_rows, shard_schema))
                pending_rows = []
                pending_bytes = 0
            if file.tell() >= SHARD_BYTES or time.monotonic() >= deadline:
                break
        if pending_rows:
            writer.write_table(pa.Table.from_pylist(pending_rows, shard_schema))


def index_schema(schema: pa.Schema) -> pa.Schema:
    """Return the schema of a shard's index: the key fields, the result's non-array fields, and the row's location."""
    scalar_fields = [field.remove_metadata() for field in schema if not is_array(field)]
    return pa.schema([*KEY_FIELDS, *scalar_fields, *_LOCATION_FIELDS])


def read_shard_index(uri: str, schema: pa.Schema, local_copy: str | None = None) -> pa.Table:
    """Return the index of the shard at `uri`. If `local_copy` is given, that file is read instead of `uri`.

    `schema` is the schema of the stage's results. The index has the shard's non-array columns, and two added columns
    that locate each row: `shard` (the file name) and `shard_row`.
    """
    entry_schema = index_schema(schema)
    stored_columns = entry_schema.names[: -len(_LOCATION_FIELDS)]
    try:
        with files.open_read(local_copy or uri) as file:
            table = pq.ParquetFile(file).read(stored_columns, use_threads=False)
    except pa.ArrowInvalid as error:
        raise AudiotokError(f"{uri} is damaged ({error}). Delete it, and a run computes its results again.") from error
    shard_column = [shard_name(uri)] * len(table)
    row_column = range(len(table))
    return pa.table([*table.columns, shard_column, row_column], schema=entry_schema)


class RowReader:
    """A reader of single rows of Parquet files, with a cache of footers and of up to `cache_bytes` of row groups.

    It keeps no file open, so it can be used after a fork, as in a DataLoader's workers.
    """

    def __init__(self, cache_bytes: int = 8 << 20) -> None:
        self._cache_bytes = cache_bytes
        # These two attributes are memoized functions: (uri) -> footer, and (uri, row group, columns) -> table.
        self._cached_footer = lru_cache(_CACHED_FOOTERS)(_ParquetFooter)
        row_groups = LRUCache[Any, pa.Table](cache_bytes, getsizeof=_memory_bytes)
        self._cached_row_group = cached(row_groups, lock=threading.Lock())(self._read_row_group)

    def __reduce__(self) -> tuple[type["RowReader"], tuple[int]]:
        """Pickle the reader without its caches."""
        return RowReader, (self._cache_bytes,)

    def array(self, uri: str, row: int, column: str) -> NDArray[Any]:
        """Return the array that is stored in one cell of a shard."""
        group, row_in_group = self._locate_row(uri, row)
        table = self._cached_row_group(uri, group, (column,))
        return from_cell(table.field(0), table.column(0)[row_in_group])

    def rows(self, uri: str, rows: Sequence[int], columns: tuple[str, ...]) -> list[dict[str, Any]]:
        """Return the rows with these numbers as dicts, in the order given. Each row group is read only once."""

        def group_of(row: int) -> int:
            return self._locate_row(uri, row)[0]

        values_by_row: dict[int, dict[str, Any]] = {}
        for group, rows_in_group in groupby(sorted(rows), group_of):
            row_numbers = list(rows_in_group)
            table = self._cached_row_group(uri, group, columns)
            group_start = self._cached_footer(uri).group_starts[group]
            offsets = [row - group_start for row in row_numbers]
            selected = table.slice(offsets[0], 1) if len(offsets) == 1 else table.take(offsets)  # slicing is faster
            values_by_row.update(zip(row_numbers, selected.to_pylist(), strict=True))
        return [values_by_row[row] for row in rows]

    def columns(self, uri: str) -> list[str]:
        """Return the names of the file's columns."""
        return list(self._cached_footer(uri).metadata.schema.to_arrow_schema().names)

    def _locate_row(self, uri: str, row: int) -> tuple[int, int]:
        """Return the index of the row group that holds this row, and the row's index in that group."""
        group_starts = self._cached_footer(uri).group_starts
        group = bisect_right(group_starts, row) - 1
        return group, row - group_starts[group]

    def _read_row_group(self, uri: str, group: int, columns: tuple[str, ...]) -> pa.Table:
        """Read some columns of the row group with the index `group`, and verify its page checksums."""
        footer = self._cached_footer(uri)
        with _open_parquet(uri, footer.file_size) as file:
            parquet = pq.ParquetFile(
                file, metadata=footer.metadata, pre_buffer=files.is_remote(uri), page_checksum_verification=True
            )
            return parquet.read_row_group(group, columns, use_threads=False)


def _memory_bytes(table: pa.Table) -> int:
    """Estimate the memory that a table takes in the cache."""
    return int(table.get_total_buffer_size()) + _TABLE_OVERHEAD_BYTES


@contextmanager
def _open_parquet(uri: str, size: int | None = None) -> Iterator[Any]:
    """Open a file of the store for the `with` block, and raise AudiotokError if it proves missing or damaged."""
    try:
        with _open_without_read_ahead(uri, size) as file:
            yield file
    except FileNotFoundError as error:
        raise AudiotokError(f"{uri} is gone from the store. Run the recipe to compute it again.") from error
    except (OSError, pa.ArrowInvalid) as error:
        if not _is_corruption_error(error):
            raise
        raise AudiotokError(f"{uri} is damaged. Run `audiotok verify` on the store, and then the recipe.") from error


def _open_without_read_ahead(uri: str, size: int | None) -> Any:
    """Open a file so that only the requested bytes are fetched. Passing the file's `size` saves a request to S3."""
    if files.is_remote(uri):
        return files.filesystem(uri).open(uri, cache_type="none", size=size)
    return pa.OSFile(uri)


def _is_corruption_error(error: Exception) -> bool:
    """Return True if pyarrow found bad data, and False for an error of the operating system or the network."""
    if isinstance(error, pa.ArrowInvalid):
        return True
    # pyarrow reports some bad data, such as a wrong page checksum, as a plain OSError without an errno.
    return type(error) is OSError and not error.errno


class _ParquetFooter:
    """The size and metadata of a Parquet file, and the number of the first row of each row group."""

    def __init__(self, uri: str) -> None:
        with _open_parquet(uri) as file:
            self.file_size = file.seek(0, os.SEEK_END)
            self.metadata = pq.read_metadata(file)
        self.group_starts = [0]  # ends with the total number of rows
        for group in range(self.metadata.num_row_groups):
            self.group_starts.append(self.group_starts[-1] + self.metadata.row_group(group).num_rows)
