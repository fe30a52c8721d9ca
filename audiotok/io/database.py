"""Run SQL with DuckDB.

`open_database` is for tables that may not fit in memory: it spills to disk above a fixed memory limit.
`select_in_memory` is for one Arrow table that is already in memory. The `sql_*` functions build parts of a query.

A *step* is one part of a run, such as merge or publish. Steps pass tables to each other as files in a temporary
*scratch* folder. The class `Table` holds the path of such a Parquet file, and an `OrderedTable` is one whose rows are
in their final order. `pa.Table` is an Arrow table in memory. A parameter `table: str` names a table in the database.
"""

import glob
import signal
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from itertools import islice
from types import FrameType
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.checksums import Checksum
from audiotok.io.parquet_batches import BATCH_ROWS, read_batches
from audiotok.io.scratch import scratch_folder
from audiotok.io.scratch_tables import OrderedTable, Table, new_scratch_path

# DuckDB fills all the memory that it is allowed, whether it needs it or not. So a database starts with a small limit,
# and gets the large one only when its tables exceed `LARGE_INPUT_BYTES`.
MEMORY_BYTES = 256_000_000
LARGE_MEMORY_BYTES = 512_000_000
LARGE_INPUT_BYTES = 96 << 20
# Rows with very long text need more: room for this many copies of one batch of rows, up to `MAX_MEMORY_BYTES`.
BATCH_COPIES = 24
MAX_MEMORY_BYTES = 4_000_000_000

THREADS = 2  # Few, because each thread needs its own share of the memory.
PART_ROWS = 100_000  # The rows in one part of `create_in_parts`.
INSERT_BYTES = 32 << 20  # `load` collects this much for each INSERT.

_LAST_WHITESPACE_CODE_POINT = 0x3000
_WHITESPACE = "".join(chr(code) for code in range(_LAST_WHITESPACE_CODE_POINT + 1) if chr(code).isspace())
# DuckDB must not download extensions, or take Python variables for tables.
_ISOLATION_CONFIG = {"autoinstall_known_extensions": False, "python_enable_replacements": False}


def sql_literal(text: str) -> str:
    """Quote text as an SQL string."""
    return "'" + text.replace("'", "''") + "'"


def sql_identifier(column: str) -> str:
    """Quote a column's name for SQL."""
    return '"' + column.replace('"', '""') + '"'


def sql_strip(expression: str) -> str:
    """Return SQL that trims the same whitespace from a text expression as Python's `str.strip` does."""
    return f"trim({expression}, {sql_literal(_WHITESPACE)})"


def sql_rejection(reason: str, detail: str, broken: str = "true") -> str:
    """Return SQL for the struct `{reason, detail, broken}`, which says why a row is left out of the dataset.

    Each argument is an SQL expression. `reason` gives a short code such as 'too_long', and where it is NULL the whole
    struct is NULL. `broken` is true for bad data, and false for a row that was dropped on purpose.
    """
    return f"CASE WHEN {reason} IS NOT NULL THEN {{reason: {reason}, detail: {detail}, broken: {broken}}} END"


def _python_signal_handlers() -> dict[int, Callable[[int, FrameType | None], Any]]:
    """Return the current Python handlers of SIGINT, SIGTERM and SIGHUP, by signal number.

    The dict is empty outside the main thread, because only the main thread may replace a handler.
    """
    if threading.current_thread() is not threading.main_thread():
        return {}
    handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        handler = signal.getsignal(signal_number)
        if callable(handler):
            handlers[signal_number] = handler
    return handlers


@contextmanager
def _interruptible(connection: duckdb.DuckDBPyConnection) -> Iterator[None]:
    """Let Ctrl-C or a cancellation from Prefect stop a running query, and raise the original exception for it.

    DuckDB replaces an exception from a signal handler with an error of its own. That error would look transient, and
    the task would be retried. So each handler is wrapped to remember what it raised.
    """
    original_handlers = _python_signal_handlers()
    raised_by_handlers: list[BaseException] = []

    def handle_and_remember(signal_number: int, frame: FrameType | None) -> None:
        try:
            original_handlers[signal_number](signal_number, frame)
        except BaseException as interruption:
            raised_by_handlers.append(interruption)
            connection.interrupt()  # Without this, DuckDB may finish the query first.
            raise

    for signal_number in original_handlers:
        signal.signal(signal_number, handle_and_remember)
    try:
        yield
    except Exception:
        if raised_by_handlers:
            raise raised_by_handlers[0] from None
        raise
    finally:
        for signal_number, handler in original_handlers.items():
            signal.signal(signal_number, handler)


@cache
def _shared_connection() -> duckdb.DuckDBPyConnection:
    """Return this process's single-threaded, in-memory DuckDB connection, which `select_in_memory` uses."""
    return duckdb.connect(config={"threads": 1, **_ISOLATION_CONFIG})


def select_in_memory(columns: str, table: pa.Table) -> pa.Table:
    """Return the result of `SELECT columns FROM table`, with the rows in their order. This is thread-safe."""
    with _shared_connection().cursor() as cursor, _interruptible(cursor):
        cursor.register("given", table)
        return cursor.sql(f"SELECT {columns} FROM given").to_arrow_table()


def _bytes_per_batch(total_bytes: int, row_count: int) -> float:
    """Estimate the size of the first `BATCH_ROWS` rows, out of `row_count` rows that take `total_bytes`."""
    fraction_in_batch = min(BATCH_ROWS / (row_count or 1), 1)
    return total_bytes * fraction_in_batch


class Database:
    """A private DuckDB database for one step. Use it from one thread only.

    It sees only the tables that are attached to it, loaded into it or created in it.
    """

    def __init__(self, scratch: str) -> None:
        self.scratch = scratch  # A folder that is deleted together with this database.
        self._input_bytes = 0
        self._memory_limit = MEMORY_BYTES
        config: dict[str, Any] = {
            "memory_limit": f"{MEMORY_BYTES}B",
            "threads": THREADS,
            "temp_directory": f"{scratch}/spill",
            "preserve_insertion_order": False,
            **_ISOLATION_CONFIG,
        }
        self.connection = duckdb.connect(config=config)
        self.connection.execute("SET enable_progress_bar = false; SET parquet_metadata_cache = true")

    def close(self) -> None:
        self.connection.close()

    def rows(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        """Run a statement, and return all the rows of its result."""
        return self.connection.execute(query, parameters).fetchall()

    def value(self, query: str, *parameters: object) -> Any:
        """Run a query, and return the first column of its first row."""
        return self.rows(query, *parameters)[0][0]

    def create(self, table: str, query: str, *parameters: object) -> None:
        """Create or replace a table with the result of a query."""
        self.rows(f"CREATE OR REPLACE TABLE {table} AS {query}", *parameters)

    def view(self, name: str, query: str) -> None:
        """Create or replace a view."""
        self.rows(f"CREATE OR REPLACE VIEW {name} AS {query}")

    def attach(self, name: str, table: Table) -> None:
        """Make a Parquet file available as a view, and raise the memory limit if the file needs more.

        The view of an `OrderedTable` has an extra column, `position`, with each row's number.
        """
        metadata = pq.read_metadata(table.path)
        row_groups = (metadata.row_group(index) for index in range(metadata.num_row_groups))
        batch_byte_counts = (_bytes_per_batch(group.total_byte_size, group.num_rows) for group in row_groups)
        file_bytes, _ = files.stat(table.path)
        self._raise_memory_limit(file_bytes, max(batch_byte_counts, default=0))

        columns = "file_row_number AS position, *" if isinstance(table, OrderedTable) else "*"
        path = sql_literal(glob.escape(table.path))  # DuckDB takes a path as a glob pattern.
        self.view(name, f"SELECT {columns} FROM read_parquet({path}, hive_partitioning = false)")

    def create_in_parts(self, table: str, query: str, rows: int, key: str) -> None:
        """Create a table by running a query on about `PART_ROWS` of its input rows at a time.

        Use this for a query that aggregates into lists, because DuckDB cannot spill those to disk. `rows` is the number
        of input rows. The query must contain `{part}`, which is replaced with a condition that selects one part by the
        hash of the column that `key` names. For example: `SELECT id, list(text) FROM rows WHERE {part} GROUP BY id`.
        """
        part_count = (rows + PART_ROWS - 1) // PART_ROWS
        self.create(table, query.replace("{part}", "false"))  # An empty table with the right columns.
        for part in range(part_count):
            part_query = query.replace("{part}", f"hash({key}) % {part_count} = {part}")
            self.rows(f"INSERT INTO {table} {part_query}")

    def load(self, table: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        """Create or replace a table with the rows of Arrow batches, and raise the memory limit if they need more.

        The batches are collected, and inserted about `INSERT_BYTES` at a time.
        """
        self._execute_with_incoming(f"CREATE OR REPLACE TABLE {table} AS FROM incoming", schema.empty_table())
        insert = f"INSERT INTO {table} FROM incoming"
        pending: list[pa.RecordBatch] = []
        pending_bytes = 0
        for batch in batches:
            added_bytes = batch.nbytes
            self._raise_memory_limit(added_bytes, _bytes_per_batch(added_bytes, len(batch)))
            pending.append(batch)
            pending_bytes += added_bytes
            if pending_bytes >= INSERT_BYTES:
                self._execute_with_incoming(insert, pa.Table.from_batches(pending))
                pending = []
                pending_bytes = 0
        if pending:
            self._execute_with_incoming(insert, pa.Table.from_batches(pending))

    def load_rows(self, table: str, schema: pa.Schema, rows: Iterable[tuple[Any, ...]]) -> None:
        """Create or replace a table with rows that are given as tuples, in the order of the schema's columns."""
        self.load(table, schema, _rows_to_batches(rows, schema))

    def load_file(self, table: str, uri: str, columns: Sequence[str] | None = None) -> None:
        """Create or replace a table with the given columns of a local or remote Parquet file. None means all."""
        with files.open_read(uri) as file:
            schema = pq.ParquetFile(file).read_row_groups([], columns).schema  # This reads no rows.
        self.load(table, schema, read_batches(uri, columns))

    def _raise_memory_limit(self, added_bytes: int, batch_bytes: float) -> None:
        """Count `added_bytes` of new input, and raise DuckDB's memory limit if the input now calls for that.

        `batch_bytes` is the size of one batch of the new rows. DuckDB processes a batch as a whole, and cannot spill
        part of it however long the rows are.
        """
        self._input_bytes += added_bytes
        limit_for_input = LARGE_MEMORY_BYTES if self._input_bytes > LARGE_INPUT_BYTES else MEMORY_BYTES
        limit_for_batch = int(BATCH_COPIES * batch_bytes)
        limit = min(max(limit_for_input, limit_for_batch), MAX_MEMORY_BYTES)
        if limit > self._memory_limit:
            self._memory_limit = limit
            self.connection.execute("SET memory_limit = ?", [f"{limit}B"])

    def _execute_with_incoming(self, statement: str, incoming: pa.Table) -> None:
        """Run a statement that refers to the given Arrow table by the name `incoming`."""
        self.connection.register("incoming", incoming)
        self.connection.execute(statement)
        self.connection.unregister("incoming")

    def batches(self, query: str, rows: int = BATCH_ROWS) -> Iterator[pa.RecordBatch]:
        """Yield a query's result in batches of up to `rows` rows. Other queries may run between the batches."""
        with self.connection.cursor() as cursor:
            yield from cursor.sql(query).to_arrow_reader(rows)

    def dicts(self, query: str) -> list[dict[str, Any]]:
        """Return a query's result as one dict for each row."""
        return [row for batch in self.batches(query) for row in batch.to_pylist()]

    def stream(self, query: str) -> Iterator[tuple[Any, ...]]:
        """Yield a query's rows as tuples, with only one batch in memory at a time."""
        for batch in self.batches(query):
            columns = [column.to_pylist() for column in batch.columns]
            yield from zip(*columns, strict=True)

    def to_parquet(self, query: str, scratch: str) -> Table:
        """Write a query's result to a new Parquet file in `scratch`, for a later step to read."""
        table = Table(new_scratch_path(scratch))
        options = f"FORMAT parquet, ROW_GROUP_SIZE {8 * BATCH_ROWS}, ROW_GROUP_SIZE_BYTES '32MB'"
        self.rows(f"COPY ({query}) TO {sql_literal(table.path)} ({options})")
        return table

    def to_ordered_parquet(
        self,
        query: str,
        scratch: str,
        transform: Callable[[Iterable[pa.RecordBatch]], Iterable[pa.RecordBatch]] = iter,
        dropped_columns: Collection[str] = (),
    ) -> OrderedTable:
        """Write a query's result to a new Parquet file in `scratch`, as a finished table of the dataset.

        The rows are sorted by the query's `position` column, which is itself not written. The row groups are small
        enough for random access. `transform` may change the batches before they are written. If it removes columns,
        name them in `dropped_columns`. The returned object has the file's path and a checksum of the written values.
        """
        path = new_scratch_path(scratch)
        checksum = Checksum()
        with self.connection.cursor() as cursor:
            sorted_rows = cursor.sql(f"SELECT * EXCLUDE (position) FROM ({query}) ORDER BY position")
            reader = sorted_rows.to_arrow_reader(BATCH_ROWS)
            schema = pa.schema([field for field in reader.schema if field.name not in dropped_columns])
            options = {"compression": "zstd", "write_statistics": False, "use_dictionary": False}
            with pq.ParquetWriter(path, schema, **options) as writer:
                for batch in transform(reader):
                    writer.write_batch(batch)
                    checksum.add(batch)
        return OrderedTable(path, str(checksum))

    def checksum(self, query: str) -> str:
        """Return a checksum of a query's rows, which does not depend on their order."""
        # Each row is written as JSON and hashed to a 64-bit number. The sum of those is the same in any order.
        return str(self.value(f"SELECT sum(md5_number_lower(to_json(each))) FROM ({query}) AS each"))


def _rows_to_batches(rows: Iterable[tuple[Any, ...]], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Group tuples into Arrow batches of up to `BATCH_ROWS`. A tuple has one value for each column of `schema`."""
    remaining = iter(rows)
    while batch_rows := list(islice(remaining, BATCH_ROWS)):
        columns = list(zip(*batch_rows, strict=True))
        yield pa.record_batch(columns, schema=schema)


@contextmanager
def open_database(**tables: Table) -> Iterator[Database]:
    """Open a temporary database in which each keyword argument is attached as a view of that name.

    Running out of memory is raised as an AudiotokError, since a retry would not help.
    """
    with scratch_folder() as scratch, closing(Database(scratch)) as db, _interruptible(db.connection):
        for name, table in tables.items():
            db.attach(name, table)
        try:
            yield db
        except (duckdb.OutOfMemoryException, OSError) as error:
            is_disk_full = "max_temp_directory_size" in str(error)  # DuckDB calls this "Out of Memory" too.
            if "Out of Memory" not in str(error) or is_disk_full:
                raise
            max_memory_gb = MAX_MEMORY_BYTES / 1e9
            max_batch_mb = MAX_MEMORY_BYTES // BATCH_COPIES / 1e6
            raise AudiotokError(
                f"The rows' text is too long to handle in {max_memory_gb:.0f} GB of memory. Keep any 2,048 rows "
                f"together under {max_batch_mb:.0f} MB, by leaving out long columns."
            ) from error
