"""The ingest step: read and count every source's rows, reject what needs no audio to reject, and find the files."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from attrs import frozen

from audiotok.filters.asking import Filters
from audiotok.ingest import records
from audiotok.ingest.locating import locate
from audiotok.ingest.partitions import cut
from audiotok.ingest.reader import Reader, read_records, rows_read, write_records
from audiotok.io.database import open_database, select, verdict
from audiotok.io.tables import VERDICT, Partition, with_columns, write_columns
from audiotok.store.cache import Cache, seal

SPAN_IN_ID = "coalesce('@' || start_s || '-' || coalesce(end_s::VARCHAR, ''), '')"

# Tables in two folders may each spell a file of their own alike. The first keeps the id, and others gain their folder.
_NAMESAKES = """
    UPDATE checked SET id = source || '/' || folder || checked.id[length(source) + 1:] FROM (
        SELECT id, arg_min(uri, position) AS first_uri FROM checked WHERE folder IS NOT NULL
        GROUP BY id HAVING min(uri) <> max(uri)
    ) AS shared WHERE checked.id = shared.id AND uri <> first_uri"""
_AS_READ = [field for field in records.SCHEMA if field.name not in ("reason", "detail", "captioned")]
_ADDED = [("position", pa.int64()), ("source", pa.string()), ("id", pa.string()), ("verdict", VERDICT)]
_CHECKED = pa.schema([*_AS_READ, *_ADDED])


@dataclass(frozen=True)
class Sources:
    readers: Sequence[Reader]
    filters: Filters
    empty_captions: bool  # are let through
    limit: int | None
    forced: bool
    most_remote_bytes: float  # of a partition's files
    cache: Cache
    scratch: str
    counted: Callable[[int], object]  # is told how many records there are


@frozen
class Reading:
    """Of the whole corpus."""

    rows: dict[str, int]  # from each source. Publishing holds the ledger to these.
    at: float  # of two runs, the one that read later decides what is current


@frozen
class Clips(Partition):
    """Records, each with its `position` in the corpus, its clip's `id`, and the `path` and stamp of its file."""

    schema = pa.schema(
        [
            *(it for it in _CHECKED if it.name not in ("uri", "folder")),
            ("path", pa.string()),
            ("size", pa.int64()),
            ("mark", pa.string()),
        ]
    )

    reading: Reading


@frozen
class Ingested:
    partitions: tuple[Clips, ...]
    reused: bool  # no table had to be read


def ingest(sources: Sources) -> Ingested:
    tables, reused = {}, True
    read_at = min(reader.listed_at or time.time() for reader in sources.readers)
    for reader in sources.readers:
        key = reader.key(sources.limit)
        tables[reader.name], there = sources.cache.locate("ingest", key, sources.forced)
        if not there:
            write_records(reader, tables[reader.name], sources.limit, key)
            seal(tables[reader.name])
            reused = False
    rows = {name: rows_read(uri) for name, uri in tables.items()}
    with open_database() as db:
        db.load("checked", _CHECKED, _checked(tables, sources))
        db.rows(_NAMESAKES)
        locate(db, "FROM checked WHERE verdict IS NULL", into="found")
        db.create("firsts", "SELECT uri, min(position) AS first FROM checked WHERE uri IS NOT NULL GROUP BY uri")
        # A file's records go together, so that it is downloaded and decoded once however its rows are scattered.
        by_file = f"""
            SELECT checked.* EXCLUDE (uri, folder)
                REPLACE (coalesce(verdict, {verdict("reason", "detail")}) AS verdict),
                path, size, mark, coalesce(first, position) AS first
            FROM checked LEFT JOIN found USING (uri) LEFT JOIN firsts USING (uri) ORDER BY first, position"""
        partitions = tuple(
            Clips(number, (write_columns(sources.scratch, table.drop_columns("first")),), Reading(rows, read_at))
            for number, table in enumerate(cut(db.batches(by_file), sources.most_remote_bytes))
        )
        sources.counted(db.value("SELECT count(*) FROM checked"))
    return Ingested(partitions, reused)


def _checked(tables: dict[str, str], sources: Sources) -> Iterator[pa.RecordBatch]:
    uncaptioned = "false" if sources.empty_captions else "captioned AND captions = []"
    id_and_verdict = f"""
        source || '/' || audio || if(cell IS NULL, '', '#' || row) || {SPAN_IN_ID},
        coalesce(
            {verdict("reason", "detail", broken="reason <> 'tie'")},
            {verdict(f"CASE WHEN {uncaptioned} THEN 'no_caption' END", "'the caption is empty'")})"""
    position = 0
    for name, uri in tables.items():
        for table in read_records(uri):
            positions = np.arange(position, position := position + len(table))
            table = with_columns(table, {"position": positions, "source": pa.repeat(name, len(table))})
            table = with_columns(
                table, dict(zip(("id", "verdict"), select(id_and_verdict, table).columns, strict=True))
            )
            table = with_columns(table, {"verdict": sources.filters.verdicts(table)})
            yield from table.select(_CHECKED.names).cast(_CHECKED).to_batches()
