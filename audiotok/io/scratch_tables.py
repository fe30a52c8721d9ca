"""The tables that one step of a run passes to the next.

The data is in files in the run's temporary *scratch* folder. The classes here hold only the files' paths, so they are
cheap to pass between Prefect tasks. They are attrs classes and not dataclasses, because Prefect looks inside a
dataclass and would draw an edge in its graph for each field.

A *record* is one use of a piece of audio. A row of a user's table gives one record, or two for a preference vote.
A *step* is one part of a run, such as filtering. A *stage* computes a result for each clip, such as its tokens. A
*shard* is a Parquet file that holds a stage's results.
"""

import os
import uuid
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import ClassVar

import pyarrow as pa
import pyarrow.parquet as pq
from attrs import frozen

# The type of the `verdict` column, which says why a record was rejected. It is null for an accepted record.
# `broken` is true for bad data, and false for a record that was dropped on purpose, as by a filter.
REJECTION_TYPE = pa.struct({"reason": pa.string(), "detail": pa.string(), "broken": pa.bool_()})
# Where a stage's result is in the store: the name of a shard, and a row in that shard.
RESULT_LOCATION_TYPE = pa.struct({"shard": pa.string(), "row": pa.int32()})


def new_scratch_path(scratch: str) -> str:
    """Return a unique path for a new file in the scratch folder."""
    return f"{scratch}/{uuid.uuid4().hex}"


@frozen
class Table:
    """A Parquet file for DuckDB to query. It may be as long as the whole corpus, and not fit in memory."""

    path: str

    @classmethod
    def write(cls, scratch: str, parts: Iterable[pa.Table]) -> "Table":
        """Write Arrow tables one after another to a new file. There must be at least one, and all of one schema."""
        path = new_scratch_path(scratch)
        writer = None
        for part in parts:
            if writer is None:
                writer = pq.ParquetWriter(path, part.schema, use_dictionary=False, write_statistics=False)
            writer.write_table(part)
        assert writer
        writer.close()
        return cls(path)


@frozen
class OrderedTable(Table):
    """A table whose rows are in their final order, ready to publish. A query sees each row's number as `position`."""

    checksum: str  # A checksum of the table's values, and not of the file's bytes.


def write_columns(scratch: str, columns: pa.Table) -> str:
    """Write columns to a new Arrow file in the scratch folder, for a `Partition` to use. Return the file's path."""
    path = new_scratch_path(scratch)
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_file(path, columns.schema, options=options) as writer:
        writer.write_table(columns.combine_chunks())
    return path


@frozen
class Partition:
    """A slice of the corpus's records that is small enough to fit in memory.

    Its columns are spread over several Arrow files, each with one row for every record. Each step adds a file. If two
    files have a column of the same name, the later file's column is used.
    """

    schema: ClassVar[pa.Schema] = pa.schema([])  # The columns that must be present. Subclasses add to this.

    number: int  # The partition's index in the run, from 0.
    files: tuple[str, ...]

    def __attrs_post_init__(self) -> None:
        """Raise TypeError unless the files have every column of `schema`, each with the right type."""
        type_by_column = {field.name: field.type for path in self.files for field in _read_schema(path)}
        missing = [field.name for field in self.schema if type_by_column.get(field.name) != field.type]
        if missing:
            raise TypeError(f"{type(self).__name__} lacks {', '.join(missing)}, or holds them in another type")

    @property
    def scratch(self) -> str:
        """The scratch folder that this partition's files are in."""
        return os.path.dirname(self.files[0])

    def read(self, names: Sequence[str] | None = None) -> pa.Table:
        """Read the named columns into one table, or by default all columns.

        A name that no file has is ignored. If several files have a column, the last file's column is returned.
        """
        column_by_name: dict[str, pa.ChunkedArray] = {}
        for path in self.files:
            names_in_file = _read_schema(path).names
            indices = [index for index, name in enumerate(names_in_file) if names is None or name in names]
            if not indices:
                continue
            with pa.OSFile(path) as file:
                options = pa.ipc.IpcReadOptions(included_fields=indices, use_threads=False)
                table = pa.ipc.open_file(file, options=options).read_all()
            column_by_name.update(zip(table.column_names, table.columns, strict=True))
        return pa.table(column_by_name)

    def add_columns(self, columns: pa.Table) -> tuple[str, ...]:
        """Write the columns to a new file, and return this partition's `files` with the new path at the end.

        This partition does not change. The caller makes a new partition from the returned paths.
        """
        return *self.files, write_columns(self.scratch, columns)


@lru_cache(1024)  # Caching is safe, because a scratch file never changes and its name is never reused.
def _read_schema(path: str) -> pa.Schema:
    with pa.OSFile(path) as file:
        return pa.ipc.open_file(file).schema


def with_columns(table: pa.Table, columns: dict[str, pa.Array | pa.ChunkedArray]) -> pa.Table:
    """Return the table with these columns added. A column of the same name is replaced."""
    old_column_by_name = dict(zip(table.column_names, table.columns, strict=True))
    return pa.table(old_column_by_name | columns)
