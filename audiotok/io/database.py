"""SQL over tables too long for memory, which spills to disk past a fixed size, and over those that fit."""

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

# DuckDB keeps what fits, needed or not. So it starts with less, and gets more once it holds `LARGE_BYTES` of tables.
MEMORY_BYTES, LARGE_MEMORY_BYTES, LARGE_INPUT_BYTES = 256_000_000, 512_000_000, 96 << 20
BATCH_COPIES, MAX_MEMORY_BYTES = 24, 4_000_000_000  # for rows with very long text
THREADS = 2  # each needs its own share of that memory
PART_ROWS = 100_000
INSERT_BYTES = 32 << 20
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
_SELF_CONTAINED = {"autoinstall_known_extensions": False, "python_enable_replacements": False}


def sql_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def sql_identifier(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


def sql_strip(text: str) -> str:
    """As Python's `strip`."""
    return f"trim({text}, {sql_literal(_WHITESPACE)})"


def sql_rejection(reason: str, detail: str, broken: str = "true") -> str:
    return f"CASE WHEN {reason} IS NOT NULL THEN {{reason: {reason}, detail: {detail}, broken: {broken}}} END"


@contextmanager
def _interruptible(connection: duckdb.DuckDBPyConnection) -> Iterator[None]:
    """DuckDB turns Ctrl-C and Prefect's Cancel into an error of its own, which would pass for a fault to retry."""
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    handlers = {number: it for number, it in usual.items() if callable(it)}
    stops: list[BaseException] = []

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            handlers[signal.Signals(number)](number, frame)
        except BaseException as stop:
            stops.append(stop)
            connection.interrupt()  # or it may run the query to its end first
            raise

    in_main = threading.current_thread() is threading.main_thread()
    for number in handlers if in_main else ():
        signal.signal(number, handle)
    try:
        yield
    except Exception:
        if stops:
            raise stops[0] from None
        raise
    finally:
        for number in handlers if in_main else ():
            signal.signal(number, handlers[number])


@cache
def _in_memory() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1, **_SELF_CONTAINED})


def select_in_memory(columns: str, table: pa.Table) -> pa.Table:
    """Work out expressions for each row of a table that is in memory, in order. Any thread may call it."""
    with _in_memory().cursor() as cursor, _interruptible(cursor):
        cursor.register("given", table)
        return cursor.sql(f"SELECT {columns} FROM given").to_arrow_table()


class Database:
    """One step's own. It knows only the tables that it is given and those that it makes. Use it from one thread."""

    def __init__(self, scratch: str) -> None:
        self.scratch = scratch
        self._bytes, self._limit = 0, MEMORY_BYTES
        limits: dict[str, Any] = {
            "memory_limit": f"{MEMORY_BYTES}B",
            "threads": THREADS,
            "temp_directory": f"{scratch}/spill",
        }
        self.connection = duckdb.connect(config={**limits, "preserve_insertion_order": False, **_SELF_CONTAINED})
        self.connection.execute("SET enable_progress_bar = false; SET parquet_metadata_cache = true")

    def close(self) -> None:
        self.connection.close()

    def rows(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        return self.connection.execute(query, parameters).fetchall()

    def value(self, query: str, *parameters: object) -> Any:
        return self.rows(query, *parameters)[0][0]

    def create(self, table: str, query: str, *parameters: object) -> None:
        self.rows(f"CREATE OR REPLACE TABLE {table} AS {query}", *parameters)

    def view(self, name: str, query: str) -> None:
        self.rows(f"CREATE OR REPLACE VIEW {name} AS {query}")

    def attach(self, name: str, table: Table) -> None:
        about = pq.read_metadata(table.path)
        groups = map(about.row_group, range(about.num_row_groups))
        at_once = max((it.total_byte_size * min(BATCH_ROWS / (it.num_rows or 1), 1) for it in groups), default=0)
        self._hold(files.stat(table.path)[0], at_once)
        columns = "file_row_number AS position, *" if isinstance(table, OrderedTable) else "*"
        self.view(
            name,
            f"SELECT {columns} FROM read_parquet({sql_literal(glob.escape(table.path))}, hive_partitioning = false)",
        )

    def create_in_parts(self, table: str, query: str, rows: int, key: str) -> None:
        """For a query that gathers lists, which cannot spill. `{part}` in it stands for a condition on `key`."""
        parts = -(-rows // PART_ROWS)
        self.create(table, query.replace("{part}", "false"))
        for part in range(parts):
            self.rows(f"INSERT INTO {table} " + query.replace("{part}", f"hash({key}) % {parts} = {part}"))

    def load(self, table: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        self._through_arrow(f"CREATE OR REPLACE TABLE {table} AS FROM incoming", schema.empty_table())
        waiting: list[pa.RecordBatch] = []
        size = 0
        for batch in batches:
            self._hold(added := batch.nbytes, added * min(BATCH_ROWS / (len(batch) or 1), 1))
            waiting.append(batch)
            size += added
            if size >= INSERT_BYTES:
                self._through_arrow(f"INSERT INTO {table} FROM incoming", pa.Table.from_batches(waiting))
                waiting, size = [], 0
        if waiting:
            self._through_arrow(f"INSERT INTO {table} FROM incoming", pa.Table.from_batches(waiting))

    def load_rows(self, table: str, schema: pa.Schema, rows: Iterable[tuple[Any, ...]]) -> None:
        def batches(left: Iterator[tuple[Any, ...]]) -> Iterator[pa.RecordBatch]:
            while batch := list(islice(left, BATCH_ROWS)):
                yield pa.record_batch(list(zip(*batch, strict=True)), schema=schema)

        self.load(table, schema, batches(iter(rows)))

    def load_file(self, table: str, uri: str, columns: Sequence[str] | None = None) -> None:
        with files.open_read(uri) as file:
            schema = pq.ParquetFile(file).read_row_groups([], columns).schema
        self.load(table, schema, read_batches(uri, columns))

    def _hold(self, size: int, at_once: float) -> None:
        """`at_once` is the size of the rows that DuckDB takes together, which cannot spill however long they are."""
        self._bytes += size
        limit = min(
            max(LARGE_MEMORY_BYTES if self._bytes > LARGE_INPUT_BYTES else MEMORY_BYTES, int(BATCH_COPIES * at_once)),
            MAX_MEMORY_BYTES,
        )
        if limit > self._limit:
            self._limit = limit
            self.connection.execute("SET memory_limit = ?", [f"{limit}B"])

    def _through_arrow(self, statement: str, incoming: pa.Table) -> None:
        self.connection.register("incoming", incoming)
        self.connection.execute(statement)
        self.connection.unregister("incoming")

    def batches(self, query: str, rows: int = BATCH_ROWS) -> Iterator[pa.RecordBatch]:
        """Stream a result. Other queries may run meanwhile."""
        with self.connection.cursor() as cursor:
            yield from cursor.sql(query).to_arrow_reader(rows)

    def dicts(self, query: str) -> list[dict[str, Any]]:
        return [row for batch in self.batches(query) for row in batch.to_pylist()]

    def stream(self, query: str) -> Iterator[tuple[Any, ...]]:
        for batch in self.batches(query):
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    def to_parquet(self, query: str, scratch: str) -> Table:
        """Write a result where it outlasts this database, for a later step."""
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
        """As `hand_on`, in the order of `position`, and in groups small enough for random access.

        `transform` may change the batches on their way to the file, and removes the columns named in `without`.
        """
        path, checksum = new_scratch_path(scratch), Checksum()
        with self.connection.cursor() as cursor:
            in_order = cursor.sql(f"SELECT * EXCLUDE (position) FROM ({query}) ORDER BY position")
            reader = in_order.to_arrow_reader(BATCH_ROWS)
            schema = pa.schema([field for field in reader.schema if field.name not in dropped_columns])
            options = {"compression": "zstd", "write_statistics": False, "use_dictionary": False}
            with pq.ParquetWriter(path, schema, **options) as writer:
                for batch in transform(reader):
                    writer.write_batch(batch)
                    checksum.add(batch)
        return OrderedTable(path, str(checksum))

    def checksum(self, query: str) -> str:
        """Name a result's rows, whatever their order."""
        return str(self.value(f"SELECT sum(md5_number_lower(to_json(each))) FROM ({query}) AS each"))


@contextmanager
def open_database(**tables: Table) -> Iterator[Database]:
    with scratch_folder() as scratch, closing(Database(scratch)) as db, _interruptible(db.connection):
        for name, table in tables.items():
            db.attach(name, table)
        try:
            yield db
        except (duckdb.OutOfMemoryException, OSError) as error:
            if "Out of Memory" not in str(error) or "max_temp_directory_size" in str(error):
                raise
            raise AudiotokError(
                f"The rows' text is too long to handle in {MAX_MEMORY_BYTES / 1e9:.0f} GB of memory. "
                "Keep any 2,048 rows "
                f"together under {MAX_MEMORY_BYTES // BATCH_COPIES / 1e6:.0f} MB, by leaving out long columns."
            ) from error
