"""Handles to the tables that one step of a run hands to the next. The tables lie in the run's scratch folder.

Handles are made with attrs, not dataclasses. Prefect looks inside a dataclass, and would draw an edge for each field.
"""

import os
import uuid
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import ClassVar

import pyarrow as pa
import pyarrow.parquet as pq
from attrs import frozen

REJECTION_TYPE = pa.struct(
    {"reason": pa.string(), "detail": pa.string(), "broken": pa.bool_()}
)  # null while a record stands
RESULT_LOCATION_TYPE = pa.struct({"shard": pa.string(), "row": pa.int32()})  # of a stored result


def new_scratch_path(scratch: str) -> str:
    return f"{scratch}/{uuid.uuid4().hex}"


@frozen
class Table:
    """A Parquet file as long as the corpus, for a `Database` to query."""

    path: str

    @classmethod
    def write(cls, scratch: str, parts: Iterable[pa.Table]) -> "Table":
        """There must be a part at least, and all of one schema."""
        path, writer = new_scratch_path(scratch), None
        for part in parts:
            writer = writer or pq.ParquetWriter(path, part.schema, use_dictionary=False, write_statistics=False)
            writer.write_table(part)
        assert writer
        writer.close()
        return cls(path)


@frozen
class OrderedTable(Table):
    """One in the form that a version holds. It is in order, and a query gets each row's number as its `position`."""

    checksum: str


def write_columns(scratch: str, columns: pa.Table) -> str:
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_file(path := new_scratch_path(scratch), columns.schema, options=options) as writer:
        writer.write_table(columns.combine_chunks())
    return path


@frozen
class Partition:
    """A slice of the corpus that fits in memory.

    Each step adds a file of columns, with a cell for each record. A later file's column replaces an earlier one's.
    """

    schema: ClassVar[pa.Schema] = pa.schema([])  # the columns that a handle of this type promises

    number: int  # from 0
    files: tuple[str, ...]

    def __attrs_post_init__(self) -> None:
        types = {field.name: field.type for path in self.files for field in _schema(path)}
        if lacking := [field.name for field in self.schema if types.get(field.name) != field.type]:
            raise TypeError(f"{type(self).__name__} lacks {', '.join(lacking)}, or holds them in another type")

    @property
    def scratch(self) -> str:
        return os.path.dirname(self.files[0])

    def read(self, names: Sequence[str] | None = None) -> pa.Table:
        columns: dict[str, pa.ChunkedArray] = {}
        for path in self.files:
            if wanted := [at for at, name in enumerate(_schema(path).names) if names is None or name in names]:
                with pa.OSFile(path) as file:
                    options = pa.ipc.IpcReadOptions(included_fields=wanted, use_threads=False)
                    table = pa.ipc.open_file(file, options=options).read_all()
                columns.update(zip(table.column_names, table.columns, strict=True))
        return pa.table(columns)

    def add_columns(self, columns: pa.Table) -> tuple[str, ...]:
        """The files of a partition that has these columns as well."""
        return *self.files, write_columns(self.scratch, columns)


@lru_cache(1024)  # such a file never changes, and its name is never used again
def _schema(path: str) -> pa.Schema:
    with pa.OSFile(path) as file:
        return pa.ipc.open_file(file).schema


def with_columns(table: pa.Table, columns: dict[str, pa.Array | pa.ChunkedArray]) -> pa.Table:
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)
