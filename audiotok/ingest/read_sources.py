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
from audiotok.ingest import record as records
from audiotok.ingest.cells import MEDIA_SUFFIXES
from audiotok.ingest.locate_files import locate_files
from audiotok.ingest.partitions import MAX_AUDIO_BYTES, cut_into_partitions
from audiotok.ingest.record_cache import CachedRecords, first_rows_chunk, get_or_read_records
from audiotok.ingest.source_reader import SourceChunk, SourceReader
from audiotok.io import archives
from audiotok.io.database import Database, open_database, select_in_memory, sql_rejection
from audiotok.io.export_overlap import ExportFolder
from audiotok.io.scratch_tables import REJECTION_TYPE, Partition, with_columns, write_columns
from audiotok.recipe.filters.filter_set import FilterSet
from audiotok.store.table_cache import TableCache

ROUND_ROWS = 50_000  # of shards; a table is read in one round however long
SORTED_ROWS = 1_000_000  # at a time, since a sort spills a copy of its rows to disk
SPAN_SUFFIX_SQL = "coalesce('@' || start_s || '-' || coalesce(end_s::VARCHAR, ''), '')"
_PART_IN_ID = f"""
    CASE WHEN cell IS NULL THEN ''
    WHEN regexp_matches(uri, '{archives.SUFFIX_PATTERN}$', 'i') THEN '' ELSE '#' || row END
    || {SPAN_SUFFIX_SQL} || coalesce('#channel-' || channel, '')"""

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
_ADDED = [("position", pa.int64()), ("source", pa.string()), ("id", pa.string()), ("verdict", REJECTION_TYPE)]
_CHECKED = pa.schema([*_AS_READ, *_ADDED])


@dataclass(frozen=True)
class IngestConfig:
    readers: Sequence[SourceReader]
    filters: FilterSet
    empty_captions: bool  # are let through
    limit: int | None
    forced: bool
    most_remote_bytes: float  # of a partition's files
    in_slices: Callable[[pa.Table], Iterator[pa.Table]]  # cuts a partition further
    cache: TableCache
    scratch: str
    counted: Callable[[int], object]  # is told how many records there are so far
    export_folders: Sequence[ExportFolder] = ()  # which may hold no file that a row names

    @property
    def round_bytes(self) -> float:
        return min(self.most_remote_bytes, MAX_AUDIO_BYTES)


@frozen
class IngestTotals:
    """Of the corpus so far. The last partition's is that of all of it."""

    started_at: float  # of two runs, the one that read later decides what is current
    rows: dict[str, int]  # from each source. Publishing holds the ledger to these.
    warnings: tuple[str, ...] = ()
    records: int = 0
    partitions: int = 0


@frozen
class IngestedPartition(Partition):
    """Records, each with its `position` in the corpus, its clip's `id`, and the `path` and stamp of its file."""

    schema = pa.schema(
        [
            *(it for it in _CHECKED if it.name not in ("uri", "folder")),
            ("path", pa.string()),
            ("size", pa.int64()),
            ("mark", pa.string()),
        ]
    )

    reading: IngestTotals


@frozen
class IngestRound:
    """One round of reading. Most corpora take one, but shards of audio are read only a little ahead of the stages."""

    partitions: tuple[IngestedPartition, ...]
    reused: bool  # no table had to be read
    reading: IngestTotals
    unread: tuple[tuple[SourceReader, SourceChunk], ...]


def each_round(
    sources: IngestConfig, read: Callable[[IngestConfig, IngestRound | None], IngestRound]
) -> Iterator[IngestRound]:
    yield (ingested := read(sources, None))
    while ingested.unread:
        yield (ingested := read(sources, ingested))


def each_partition(sources: IngestConfig) -> Iterator[IngestedPartition]:
    return (clips for ingested in each_round(sources, ingest) for clips in ingested.partitions)


def ingest(sources: IngestConfig, before: IngestRound | None = None) -> IngestRound:
    """Read the first round, or the one after `before`."""
    if before:
        reading, unread = before.reading, deque(before.unread)
    else:
        read_at = min(reader.listed_at or time.time() for reader in sources.readers)
        reading = IngestTotals(read_at, {}, tuple(it for reader in sources.readers for it in reader.warnings))
        unread = deque(
            (reader, piece)
            for reader in sources.readers
            for piece in ([first_rows_chunk(reader, sources.limit)] if sources.limit else reader.chunks())
        )
    tables, rows, warnings, audio_bytes = [], Counter(reading.rows), dict.fromkeys(reading.warnings), 0
    while unread:
        is_long = rows.total() - sum(reading.rows.values()) >= ROUND_ROWS
        if (coming := unread[0][1].audio_bytes) and (is_long or 0 < audio_bytes > sources.round_bytes - coming):
            break
        reader, piece = unread.popleft()
        for table in get_or_read_records(reader, piece, sources.cache, sources.forced):
            tables.append((table, reader.name, rows[reader.name]))
            count, said = table.row_count_and_warnings()
            rows[reader.name] += count
            warnings |= dict.fromkeys(said)
            audio_bytes += piece.audio_bytes * table.is_new
        if not (rows[reader.name] or (unread and unread[0][0] is reader)):
            raise AudiotokError(f"{reader.name} has no rows.")
    with open_database() as db:
        db.load("checked", _CHECKED, _checked(tables, reading.records, sources))
        db.rows(_NAMESAKES)
        locate_files(db, "FROM checked WHERE verdict IS NULL", into="found")
        _check_export_folders(db, sources.export_folders)
        count = reading.records + db.value("SELECT count(*) FROM checked")
        cuts = cut_into_partitions(_by_file(db, reading.records, count), sources.most_remote_bytes, reading.partitions)
        paths = [
            write_columns(sources.scratch, it.drop_columns("first"))
            for table in cuts
            for it in sources.in_slices(table)
        ]
    sources.counted(count)
    so_far = IngestTotals(reading.started_at, dict(rows), tuple(warnings), count, reading.partitions + len(paths))
    partitions = tuple(
        IngestedPartition(number, (path,), so_far) for number, path in enumerate(paths, reading.partitions)
    )
    return IngestRound(partitions, not any(table.is_new for table, *_ in tables), so_far, tuple(unread))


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
                REPLACE (coalesce(verdict, {sql_rejection("reason", "detail")}) AS verdict),
                path, size, mark, coalesce(first, position) AS first
            FROM checked LEFT JOIN ({files}) USING (uri)
            WHERE position BETWEEN {low} AND {last} AND (first IS NOT NULL OR (uri IS NULL AND position <= {high}))
            ORDER BY first, position""")


def _checked(
    tables: list[tuple[CachedRecords, str, int]], position: int, sources: IngestConfig
) -> Iterator[pa.RecordBatch]:
    """With each table come its source, and how many of that source's rows lie before it."""
    uncaptioned = "false" if sources.empty_captions else "captioned AND captions = []"
    id_and_verdict = f"""
        source || '/' || audio || {_PART_IN_ID},
        coalesce(
            {sql_rejection("reason", "detail", broken="reason <> 'tie'")},
            {sql_rejection(f"CASE WHEN {uncaptioned} THEN 'no_caption' END", "'the caption is empty'")})"""
    for cached_table, name, rows_before in tables:
        for table in cached_table.records():
            positions = np.arange(position, position := position + len(table))
            places = {"position": positions, "row": pc.add(table["row"], rows_before)}
            table = with_columns(table, places | {"source": pa.repeat(name, len(table))})
            table = with_columns(
                table, dict(zip(("id", "verdict"), select_in_memory(id_and_verdict, table).columns, strict=True))
            )
            table = with_columns(table, {"verdict": sources.filters.rejections(table)})
            yield from table.select(_CHECKED.names).cast(_CHECKED).to_batches()
