"""The ingest step: read and count every source's rows, reject what needs no audio to reject, and find the files."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from attrs import frozen

from audiotok.errors import AudiotokError
from audiotok.filters.asking import Filters
from audiotok.ingest import records
from audiotok.ingest.caching import Cached, cached, first_rows
from audiotok.ingest.cells import MEDIA_SUFFIXES
from audiotok.ingest.locating import locate
from audiotok.ingest.partitions import MOST_AUDIO_BYTES, cut
from audiotok.ingest.reader import Piece, Reader
from audiotok.io import archives
from audiotok.io.database import Database, open_database, select, verdict
from audiotok.io.overlap import ExportFolder
from audiotok.io.tables import VERDICT, Partition, with_columns, write_columns
from audiotok.store.cache import Cache

ROUND_ROWS = 50_000  # of shards; a table is read in one round however long
SORTED_ROWS = 1_000_000  # at a time, since a sort spills a copy of its rows to disk
SPAN_IN_ID = "coalesce('@' || start_s || '-' || coalesce(end_s::VARCHAR, ''), '')"
_PART_IN_ID = f"""
    CASE WHEN cell IS NULL THEN '' WHEN regexp_matches(uri, '{archives.SUFFIX}$', 'i') THEN '' ELSE '#' || row END
    || {SPAN_IN_ID} || coalesce('#channel-' || channel, '')"""

# Tables in two folders may each spell a file of their own alike. The first keeps the id, and others gain their folder.
_NAMESAKES = """
    UPDATE checked SET id = source || '/' || folder || checked.id[length(source) + 1:] FROM (
        SELECT id, arg_min((uri, cell), position) AS first FROM checked WHERE folder IS NOT NULL
        GROUP BY id HAVING min(uri) <> max(uri) OR min(cell) <> max(cell)
    ) AS shared WHERE checked.id = shared.id AND (uri, cell) IS DISTINCT FROM first;

    -- A tar may hold one name twice.
    UPDATE checked SET id = checked.id || '#' || row FROM (
        SELECT id, arg_min(cell, position) AS first FROM checked WHERE cell IS NOT NULL
        GROUP BY id HAVING min(cell) <> max(cell)
    ) AS shared WHERE checked.id = shared.id AND cell <> first"""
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
    in_slices: Callable[[pa.Table], Iterator[pa.Table]]  # cuts a partition further
    cache: Cache
    scratch: str
    counted: Callable[[int], object]  # is told how many records there are so far
    export_folders: Sequence[ExportFolder] = ()  # which may hold no file that a row names

    @property
    def round_bytes(self) -> float:
        return min(self.most_remote_bytes, MOST_AUDIO_BYTES)


@frozen
class Reading:
    """Of the corpus so far. The last partition's is that of all of it."""

    at: float  # of two runs, the one that read later decides what is current
    rows: dict[str, int]  # from each source. Publishing holds the ledger to these.
    warnings: tuple[str, ...] = ()
    records: int = 0
    partitions: int = 0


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
    """One round of reading. Most corpora take one, but shards of audio are read only a little ahead of the stages."""

    partitions: tuple[Clips, ...]
    reused: bool  # no table had to be read
    reading: Reading
    unread: tuple[tuple[Reader, Piece], ...]


def each_round(sources: Sources, read: Callable[[Sources, Ingested | None], Ingested]) -> Iterator[Ingested]:
    yield (ingested := read(sources, None))
    while ingested.unread:
        yield (ingested := read(sources, ingested))


def each_partition(sources: Sources) -> Iterator[Clips]:
    return (clips for ingested in each_round(sources, ingest) for clips in ingested.partitions)


def ingest(sources: Sources, before: Ingested | None = None) -> Ingested:
    """Read the first round, or the one after `before`."""
    if before:
        reading, unread = before.reading, deque(before.unread)
    else:
        read_at = min(reader.listed_at or time.time() for reader in sources.readers)
        reading = Reading(read_at, {}, tuple(it for reader in sources.readers for it in reader.warnings))
        unread = deque(
            (reader, piece)
            for reader in sources.readers
            for piece in ([first_rows(reader, sources.limit)] if sources.limit else reader.pieces())
        )
    tables, rows, warnings, audio_bytes = [], Counter(reading.rows), dict.fromkeys(reading.warnings), 0
    while unread:
        is_long = rows.total() - sum(reading.rows.values()) >= ROUND_ROWS
        if (coming := unread[0][1].audio_bytes) and (is_long or 0 < audio_bytes > sources.round_bytes - coming):
            break
        reader, piece = unread.popleft()
        for table in cached(reader, piece, sources.cache, sources.forced):
            tables.append((table, reader.name, rows[reader.name]))
            count, said = table.account()
            rows[reader.name] += count
            warnings |= dict.fromkeys(said)
            audio_bytes += piece.audio_bytes * table.is_new
        if not (rows[reader.name] or (unread and unread[0][0] is reader)):
            raise AudiotokError(f"{reader.name} has no rows.")
    with open_database() as db:
        db.load("checked", _CHECKED, _checked(tables, reading.records, sources))
        db.rows(_NAMESAKES)
        locate(db, "FROM checked WHERE verdict IS NULL", into="found")
        _check_export_folders(db, sources.export_folders)
        count = reading.records + db.value("SELECT count(*) FROM checked")
        cuts = cut(_by_file(db, reading.records, count), sources.most_remote_bytes, reading.partitions)
        paths = [
            write_columns(sources.scratch, it.drop_columns("first"))
            for table in cuts
            for it in sources.in_slices(table)
        ]
    sources.counted(count)
    so_far = Reading(reading.at, dict(rows), tuple(warnings), count, reading.partitions + len(paths))
    partitions = tuple(Clips(number, (path,), so_far) for number, path in enumerate(paths, reading.partitions))
    return Ingested(partitions, not any(table.is_new for table, *_ in tables), so_far, tuple(unread))


def _check_export_folders(db: Database, folders: Sequence[ExportFolder]) -> None:
    """A row that a filter has already rejected counts too, since the user may want its file tomorrow."""
    named = "SELECT path FROM found WHERE path IS NOT NULL UNION ALL SELECT uri FROM checked WHERE verdict IS NOT NULL"
    for folder in folders:
        writes_audio = any(name.endswith(MEDIA_SUFFIXES) for name in folder.sample_files)
        paths = (path for batch in db.batches(named) for path in batch[0].drop_null().to_pylist())
        folder.check_files(paths, follow_file_links=writes_audio)


def _by_file(db: Database, start: int, end: int) -> Iterator[pa.RecordBatch]:
    """A file's records go together, so that it is downloaded and decoded once however its rows are scattered."""
    places = "SELECT uri, min(position) AS first, max(position) AS last FROM checked WHERE uri IS NOT NULL GROUP BY uri"
    db.create("files", f"FROM ({places}) LEFT JOIN found USING (uri)")
    db.rows("DROP TABLE found")
    for low in range(start, end, SORTED_ROWS):
        high = low + SORTED_ROWS - 1
        files = f"FROM files WHERE first BETWEEN {low} AND {high}"
        last = db.value(f"SELECT greatest(max(last), {high}) {files}")
        yield from db.batches(f"""
            SELECT checked.* EXCLUDE (uri, folder)
                REPLACE (coalesce(verdict, {verdict("reason", "detail")}) AS verdict),
                path, size, mark, coalesce(first, position) AS first
            FROM checked LEFT JOIN ({files}) USING (uri)
            WHERE position BETWEEN {low} AND {last} AND (first IS NOT NULL OR (uri IS NULL AND position <= {high}))
            ORDER BY first, position""")


def _checked(tables: list[tuple[Cached, str, int]], position: int, sources: Sources) -> Iterator[pa.RecordBatch]:
    """With each table come its source, and how many of that source's rows lie before it."""
    uncaptioned = "false" if sources.empty_captions else "captioned AND captions = []"
    id_and_verdict = f"""
        source || '/' || audio || {_PART_IN_ID},
        coalesce(
            {verdict("reason", "detail", broken="reason <> 'tie'")},
            {verdict(f"CASE WHEN {uncaptioned} THEN 'no_caption' END", "'the caption is empty'")})"""
    for cached_table, name, rows_before in tables:
        for table in cached_table.records():
            positions = np.arange(position, position := position + len(table))
            places = {"position": positions, "row": pc.add(table["row"], rows_before)}
            table = with_columns(table, places | {"source": pa.repeat(name, len(table))})
            table = with_columns(
                table, dict(zip(("id", "verdict"), select(id_and_verdict, table).columns, strict=True))
            )
            table = with_columns(table, {"verdict": sources.filters.verdicts(table)})
            yield from table.select(_CHECKED.names).cast(_CHECKED).to_batches()
