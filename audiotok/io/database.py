"""A scratch database. Tables as long as the corpus live here, and spill to disk past a fixed size."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.io import files
from audiotok.io.digests import digest_file
from audiotok.io.parquet import BATCH_ROWS, read_batches
from audiotok.io.scratch import scratch_folder

# DuckDB keeps what fits, needed or not. So it starts with less, and gets more once a table of `LARGE_BYTES` is loaded.
MEMORY_LIMIT, LARGE_MEMORY_LIMIT, LARGE_BYTES = "256MB", "512MB", 96 << 20
THREADS = 2  # each needs its own share of that memory
PART_ROWS = 100_000
INSERT_BYTES = 32 << 20


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


class Database:
    """Files come and go as Arrow streams, so no path is ever part of a query. Use it from one thread."""

    def __init__(self, scratch: str) -> None:
        self.scratch = scratch
        self._defined: set[str] = set()
        self._db = duckdb.connect(
            config={
                "memory_limit": MEMORY_LIMIT,
                "threads": THREADS,
                "temp_directory": f"{scratch}/spill",
                "preserve_insertion_order": False,
                "autoinstall_known_extensions": False,
                "python_enable_replacements": False,
            }
        )
        self._db.execute("SET enable_progress_bar = false")
        self._fault: Exception | None = None

    def close(self) -> None:
        self._db.close()

    def rows(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        try:
            return self._db.execute(query, parameters).fetchall()
        except duckdb.Error:
            if fault := self._fault:
                self._fault = None
                raise fault from fault.__cause__
            raise

    def value(self, query: str, *parameters: object) -> Any:
        return self.rows(query, *parameters)[0][0]

    def create(self, table: str, query: str, *parameters: object) -> None:
        self.rows(f"CREATE OR REPLACE TABLE {table} AS {query}", *parameters)

    def create_in_parts(self, table: str, query: str, rows: int, key: str) -> None:
        """For a query that gathers lists, which cannot spill. `{part}` in it stands for a condition on `key`."""
        parts = rows // PART_ROWS + 1
        self.create(table, query.replace("{part}", "false"))
        for part in range(parts):
            self.rows(f"INSERT INTO {table} " + query.replace("{part}", f"hash({key}) % {parts} = {part}"))

    def load(self, table: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        self._through_arrow(f"CREATE OR REPLACE TABLE {table} AS FROM incoming", schema.empty_table())
        waiting: list[pa.RecordBatch] = []
        size = total = 0
        for batch in batches:
            if total <= LARGE_BYTES < (total := total + batch.nbytes):
                self._db.execute("SET memory_limit = ?", [LARGE_MEMORY_LIMIT])
            waiting.append(batch)
            size += batch.nbytes
            if size >= INSERT_BYTES:
                self._through_arrow(f"INSERT INTO {table} FROM incoming", pa.Table.from_batches(waiting))
                waiting, size = [], 0
        if waiting:
            self._through_arrow(f"INSERT INTO {table} FROM incoming", pa.Table.from_batches(waiting))

    def load_file(self, table: str, uri: str, columns: Sequence[str] | None = None) -> None:
        with files.reading(uri) as file:
            schema = pq.ParquetFile(file).read_row_groups([], columns).schema
        self.load(table, schema, read_batches(uri, columns))

    def _through_arrow(self, statement: str, incoming: pa.Table) -> None:
        self._db.register("incoming", incoming)
        self._db.execute(statement)
        self._db.unregister("incoming")

    def batches(self, query: str) -> Iterator[pa.RecordBatch]:
        """Stream a result. Other queries may run meanwhile."""
        with self._db.cursor() as cursor:
            yield from cursor.sql(query).to_arrow_reader(BATCH_ROWS)

    def dicts(self, query: str) -> list[dict[str, Any]]:
        return [row for batch in self.batches(query) for row in batch.to_pylist()]

    def stream(self, query: str) -> Iterator[tuple[Any, ...]]:
        for batch in self.batches(query):
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    def save(self, query: str, uri: str, metadata: dict[str, str] | None = None) -> str:
        """Write a result as Parquet, and give the file's digest."""
        with self._db.cursor() as cursor, files.writing(uri) as file:
            reader = cursor.sql(query).to_arrow_reader(BATCH_ROWS)
            with pq.ParquetWriter(file, reader.schema, compression="zstd", write_statistics=False) as writer:
                for batch in reader:
                    writer.write_batch(batch)
                writer.add_key_value_metadata(metadata or {})
            file.flush()
            return digest_file(file.name)

    def checksum(self, query: str) -> str:
        """Name a result's rows, whatever their order."""
        return str(self.value(f"SELECT sum(md5_number_lower(to_json(each))) FROM ({query}) AS each"))

    def define(self, name: str, function: Callable[[str], Any], returns: pa.DataType) -> None:
        """Make a Python function of one text callable from queries. Its exceptions come out as they are."""
        if name in self._defined:  # by an earlier attempt of the same step
            return
        self._defined.add(name)

        def over(texts: pa.ChunkedArray) -> pa.Array:
            try:
                return pa.array([None if text is None else function(text) for text in texts.to_pylist()], returns)
            except Exception as error:
                self._fault = error
                raise

        over.__signature__ = inspect.signature(lambda texts: None)  # type: ignore[attr-defined]
        [sql_type] = self._db.from_arrow(pa.schema({"value": returns}).empty_table()).types
        self._db.create_function(name, over, ["VARCHAR"], sql_type, type="arrow", null_handling="special")  # type: ignore[call-overload]


@contextmanager
def open_database() -> Iterator[Database]:
    with scratch_folder() as scratch, closing(Database(scratch)) as db:
        yield db
