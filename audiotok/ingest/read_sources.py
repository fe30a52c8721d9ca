"""The ingest step: read and count the rows of every source, find their files, and cut them into partitions.

Each row gives a record (one use of a piece of audio), or two if it is a vote. Records that can be rejected without
their audio are rejected here: the `verdict` column holds the reason, and is null while a record is accepted.

Sources are read in rounds, chunk by chunk. Most corpora take one round. Shards that contain their own audio take
several, so that they are read only a little ahead of the stages.

Terms:

    source      one input of the user's recipe (YAML file), such as a table or a folder of audio
    chunk       a part of a source whose records are read together, and cached in one or more Parquet tables
    shard       a file that contains its own audio, such as a WebDataset tar. Each shard is one chunk.
    round       one call of `ingest`
    partition   a slice of the corpus that fits in memory
    stage       a later computation on each clip, such as a codec
    position    a record's index in the whole corpus
    uri, cell   the file that holds a record's audio, and where the audio is inside it if it is an archive or a table

A round keeps three tables in a DuckDB database. In DuckDB's SQL, `FROM t` alone means `SELECT * FROM t`.

    checked     one row for each record, with the columns of `_CHECKED_SCHEMA`
    found       one row for each `uri`, with its real `path`, `size` and `mark` (etag), or else the `reason` and
                `detail` of why it was not found
    files       the same as `found`, with the positions of the `first` and the `last` record that names the file
"""

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from attrs import frozen

from audiotok.audio.media_suffixes import MEDIA_SUFFIXES
from audiotok.errors import AudiotokError
from audiotok.ingest.corpus_shard import FILE_HASH, CorpusShard, file_hash
from audiotok.ingest.edits.deferred_rejections import DEFERRED_VERDICT, defer_rejections, edited_recordings
from audiotok.ingest.edits.read_edits import Edits
from audiotok.ingest.locate_files import locate_files
from audiotok.ingest.partitions import MAX_AUDIO_BYTES, cut_into_partitions
from audiotok.ingest.record import SCHEMA
from audiotok.ingest.record_cache import CachedRecords, first_rows_chunk, get_or_read_records
from audiotok.ingest.source_reader import SourceChunk, SourceReader
from audiotok.io import archives
from audiotok.io.database import Database, open_database, select_in_memory, sql_rejection
from audiotok.io.export_overlap import ExportFolder
from audiotok.io.scratch_tables import REJECTION_TYPE, Partition, with_columns, write_columns
from audiotok.recipe.filters.filter_set import FilterSet
from audiotok.store.table_cache import TableCache

ROUND_ROWS = 50_000  # limits a round of shards; a table of paths is read in one round, however long it is
SORTED_ROWS = 1_000_000  # rows sorted at a time, since a sort spills a copy of its rows to disk

# This gives "@1.5-3.0" for a span from 1.5 to 3 seconds, and an empty string for a whole file.
SPAN_SUFFIX_SQL = "coalesce('@' || start_s || '-' || coalesce(end_s::VARCHAR, ''), '')"
# A clip's id is SOURCE/AUDIO. Its row is added if the audio is in a table's cell, and then any span and channel.
_CLIP_ID_SQL = f"""
    source || '/' || audio
    || CASE
        WHEN cell IS NULL THEN ''
        WHEN regexp_matches(uri, '{archives.SUFFIX_PATTERN}$', 'i') THEN ''
        ELSE '#' || row
    END
    || {SPAN_SUFFIX_SQL}
    || coalesce('#channel-' || channel, '')"""

_MAKE_IDS_UNIQUE_SQL = """
    -- Tables in two folders may name different files alike. The first file keeps the id, and others add their folder.
    UPDATE checked SET id = source || '/' || folder || checked.id[length(source) + 1:]
    FROM (
        SELECT id, arg_min((uri, cell), position) AS first FROM checked
        WHERE folder IS NOT NULL
        GROUP BY id HAVING min(uri) <> max(uri) OR min(cell) <> max(cell)
    ) AS shared
    WHERE checked.id = shared.id AND (uri, cell) IS DISTINCT FROM first;

    -- A tar may hold two members of one name. The first keeps the id, and others add their row.
    UPDATE checked SET id = checked.id || '#' || row
    FROM (
        SELECT id, arg_min(cell, position) AS first FROM checked
        WHERE cell IS NOT NULL
        GROUP BY id HAVING min(cell) <> max(cell)
    ) AS shared
    WHERE checked.id = shared.id AND cell <> first"""

# This is the schema of the database table `checked`: the records with their ids and verdicts, before files are found.
_CHECKED_SCHEMA = pa.schema(
    [
        *(column for column in SCHEMA if column.name not in ("reason", "detail", "captioned")),
        ("position", pa.int64()),
        ("source", pa.string()),
        ("id", pa.string()),
        ("verdict", REJECTION_TYPE),
    ]
)


@dataclass(frozen=True)
class IngestConfig:
    """The ingest step's part of a recipe."""

    readers: Sequence[SourceReader]
    filters: FilterSet  # the filters that need no audio
    allow_empty_captions: bool
    limit: int | None  # read only this many rows of each source
    recompute: bool  # ignore the cached records
    max_remote_bytes: float  # limits the size of one partition's files on S3
    cache: TableCache
    scratch: str  # the folder for the partitions' files
    export_folders: Sequence[ExportFolder] = ()  # no row may name a file that an export would replace
    edits: Edits | None = None  # None unless there is at least one edit
    corpus_shard: CorpusShard | None = None  # Only this shard's records are kept. It is None in a whole run.
    project_folder: str = ""  # the folder that holds the store; `file_hash` takes paths relative to it
    names_clip_ids: bool = False  # The recipe has edits, or conditions on ids.

    def skips(self, chunk: SourceChunk) -> bool:
        """Return True if the chunk is a file of audio that belongs to another shard of the corpus, and is not read."""
        if not self.corpus_shard or not chunk.container:
            return False
        # The id of a clip in a table's cell holds its row's number, which counts the rows of all the earlier files.
        # Skipping a table would change the later ids, and the recipe would then name the wrong clips.
        if self.names_clip_ids and not archives.is_archive(chunk.container):
            return False
        return not self.corpus_shard.holds(file_hash(chunk.container, self.project_folder))

    @property
    def max_round_bytes(self) -> float:
        """Return the most audio that one round may read from shards."""
        return min(self.max_remote_bytes, MAX_AUDIO_BYTES)


@frozen
class IngestTotals:
    """The counts of everything that has been read so far. The last partition therefore has the corpus's totals."""

    started_at: float  # Unix time; of two concurrent runs, the one that read later decides the current version
    rows: dict[str, int]  # by source; publishing checks that the ledger has exactly these counts
    warnings: tuple[str, ...] = ()
    records: int = 0
    partitions: int = 0
    other_shards_records: int = 0  # how many of `records` were left out, since they belong to other shards


@frozen
class IngestedPartition(Partition):
    """A partition of records, each with its `position` in the corpus and its clip's `id`.

    A record also has the `path`, `size` and `mark` (modification time or ETag) of its file.
    """

    schema = pa.schema(
        [
            *(column for column in _CHECKED_SCHEMA if column.name not in ("uri", "folder")),
            ("path", pa.string()),
            ("size", pa.int64()),
            ("mark", pa.string()),
        ]
    )

    ingest_totals: IngestTotals  # at the end of this partition's round


@frozen
class IngestRound:
    """The result of one round of reading."""

    partitions: tuple[IngestedPartition, ...]
    reused: bool  # every chunk's records were already cached
    ingest_totals: IngestTotals
    unread: tuple[tuple[SourceReader, SourceChunk], ...]  # the chunks that are left for later rounds


class _SourceTable(NamedTuple):
    """One cached table of records, with its place in its source."""

    records: CachedRecords
    source: str
    rows_before: int  # how many rows of the source come before this table
    container: str | None  # the file that the table was read from, if that contains its own audio


@dataclass
class _ChunksRead:
    """The tables that one round has read, with the row counts and warnings of all rounds so far."""

    rows: Counter[str]  # by source
    warnings: dict[str, None]  # used as an ordered set
    tables: list[_SourceTable] = field(default_factory=list)


def ingest(config: IngestConfig, previous: IngestRound | None = None) -> IngestRound:
    """Read the first round of the sources, or the round after `previous`.

    This reads chunks, gives each record an id and a verdict, looks up the audio files, and checks that no export would
    overwrite them. It then cuts the records into partitions, and writes each to a file in `config.scratch`.
    """
    if previous:
        earlier_totals = previous.ingest_totals
        unread_chunks = deque(previous.unread)
    else:
        earlier_totals = _initial_totals(config.readers)
        unread_chunks = deque(_list_chunks(config))
    chunks_read = _read_chunks(unread_chunks, earlier_totals, config)

    with open_database() as db:
        db.load("checked", _checked_schema(config), _check_records(chunks_read.tables, earlier_totals.records, config))
        db.rows(_MAKE_IDS_UNIQUE_SQL)
        record_count = earlier_totals.records + db.value("SELECT count(*) FROM checked")
        other_shards_count = _remove_other_shards(db, config.corpus_shard) if config.corpus_shard else 0
        locate_files(db, "FROM checked WHERE verdict IS NULL", into="found")
        _check_export_folders(db, config.export_folders)
        batches = _records_grouped_by_file(db, earlier_totals.records, record_count)
        partition_tables = cut_into_partitions(batches, config.max_remote_bytes, earlier_totals.partitions)
        partition_paths = [write_columns(config.scratch, table.drop_columns("first")) for table in partition_tables]

    totals = IngestTotals(
        started_at=earlier_totals.started_at,
        rows=dict(chunks_read.rows),
        warnings=tuple(chunks_read.warnings),
        records=record_count,
        partitions=earlier_totals.partitions + len(partition_paths),
        other_shards_records=earlier_totals.other_shards_records + other_shards_count,
    )
    partitions = [
        IngestedPartition(number, (path,), totals)
        for number, path in enumerate(partition_paths, earlier_totals.partitions)
    ]
    reused = not any(table.records.is_new for table in chunks_read.tables)
    return IngestRound(tuple(partitions), reused, totals, tuple(unread_chunks))


def _initial_totals(readers: Sequence[SourceReader]) -> IngestTotals:
    """Return the totals before the first round: no rows, the readers' warnings, and when the first listing began."""
    started_at = min(reader.listed_at or time.time() for reader in readers)
    warnings = tuple(warning for reader in readers for warning in reader.warnings)
    return IngestTotals(started_at, rows={}, warnings=warnings)


def _list_chunks(config: IngestConfig) -> Iterator[tuple[SourceReader, SourceChunk]]:
    """Yield each chunk of each source with its reader. With a `limit`, a source is one chunk of its first rows."""
    for reader in config.readers:
        chunks = [first_rows_chunk(reader, config.limit)] if config.limit else reader.chunks()
        for chunk in chunks:
            if not config.skips(chunk):
                yield reader, chunk


def _remove_other_shards(db: Database, shard: CorpusShard) -> int:
    """Delete the records of the corpus's other shards from the table `checked`, and return their number."""
    return int(db.value(f"DELETE FROM checked WHERE {FILE_HASH} % ? <> ?", shard.count, shard.index))


def _read_chunks(
    unread: deque[tuple[SourceReader, SourceChunk]], earlier_totals: IngestTotals, config: IngestConfig
) -> _ChunksRead:
    """Take chunks from the front of `unread` and read them, until the round is full or none is left.

    A chunk that is in the cache is not parsed again. The round is full at `ROUND_ROWS` rows or `max_round_bytes` of
    audio, but it ends only before a chunk that contains its own audio. Raise AudiotokError if a source has no rows.
    """
    chunks_read = _ChunksRead(Counter(earlier_totals.rows), dict.fromkeys(earlier_totals.warnings))
    round_rows = 0
    round_audio_bytes = 0  # counts only the chunks that were not cached
    while unread:
        reader, chunk = unread[0]
        has_too_much_audio = round_audio_bytes > 0 and round_audio_bytes + chunk.audio_bytes > config.max_round_bytes
        if chunk.audio_bytes and (round_rows >= ROUND_ROWS or has_too_much_audio):
            break
        unread.popleft()

        for cached_table in get_or_read_records(reader, chunk, config.cache, config.recompute):
            rows_before = chunks_read.rows[reader.name]
            chunks_read.tables.append(_SourceTable(cached_table, reader.name, rows_before, chunk.container))
            row_count, warnings = cached_table.row_count_and_warnings()
            chunks_read.rows[reader.name] += row_count
            chunks_read.warnings |= dict.fromkeys(warnings)
            round_rows += row_count
            if cached_table.is_new:
                round_audio_bytes += chunk.audio_bytes

        next_reader = unread[0][0] if unread else None
        source_has_more_chunks = next_reader is not None and next_reader.name == reader.name
        may_have_skipped_chunks = config.corpus_shard and chunk.container
        if not source_has_more_chunks and not may_have_skipped_chunks and not chunks_read.rows[reader.name]:
            raise AudiotokError(f"{reader.name} has no rows.")
    return chunks_read


def _checked_schema(config: IngestConfig) -> pa.Schema:
    schema = _CHECKED_SCHEMA
    if config.edits:
        schema = schema.append(pa.field(DEFERRED_VERDICT, REJECTION_TYPE))
    if config.corpus_shard:
        schema = schema.append(pa.field(FILE_HASH, pa.int64()))
    return schema


def _check_records(tables: list[_SourceTable], first_position: int, config: IngestConfig) -> Iterator[pa.RecordBatch]:
    """Yield the records, each with its `position` in the corpus, its `source`, its `id` and its `verdict`.

    The verdict is the first that applies of: the reader's rejection, an empty caption, and the recipe's filters. Each
    record's `row` is also changed to count from the start of its source. The batches have `_checked_schema`.
    """
    # These four are SQL expressions. A rejection is a struct of `reason`, `detail` and `broken`, or NULL. `broken`
    # means bad data, which a tied vote is not. `captioned` is true if the record's source has a place for a caption.
    lacks_caption = "false" if config.allow_empty_captions else "captioned AND captions = []"
    reader_rejection = sql_rejection("reason", "detail", broken="reason <> 'tie'")
    caption_rejection = sql_rejection(f"CASE WHEN {lacks_caption} THEN 'no_caption' END", "'the caption is empty'")
    id_and_verdict_sql = f"{_CLIP_ID_SQL}, coalesce({reader_rejection}, {caption_rejection})"

    schema = _checked_schema(config)
    edited = edited_recordings(config.edits) if config.edits else None
    position = first_position
    for table in tables:
        for records in table.records.records():
            numbering = {
                "position": np.arange(position, position + len(records)),
                "row": pc.add(records["row"], table.rows_before),
                "source": pa.repeat(table.source, len(records)),
            }
            position += len(records)
            records = with_columns(records, numbering)
            ids, verdicts = select_in_memory(id_and_verdict_sql, records).columns
            records = with_columns(records, {"id": ids, "verdict": verdicts})
            is_in_other_shard = None
            if shard := config.corpus_shard:
                uris = records["uri"].to_pylist()
                hashes = np.array([file_hash(table.container or uri, config.project_folder) for uri in uris], np.int64)
                records = with_columns(records, {FILE_HASH: hashes})
                is_in_other_shard = pa.chunked_array([hashes % shard.count != shard.index])
            records = with_columns(records, {"verdict": config.filters.rejections(records, skip=is_in_other_shard)})
            if edited is not None:
                records = defer_rejections(records, edited)
            yield from records.select(schema.names).cast(schema).to_batches()


def _check_export_folders(db: Database, folders: Sequence[ExportFolder]) -> None:
    """Raise AudiotokError if an export could replace or delete a file that a row names.

    A row that a filter has rejected counts too, since the user may want its file in a later run.
    """
    # The files of rejected records were not looked up, so they are in `checked` but not in `found`.
    named_files_sql = """
        SELECT path FROM found WHERE path IS NOT NULL
        UNION ALL SELECT uri FROM checked WHERE verdict IS NOT NULL"""
    for folder in folders:
        # Following a link to a file costs a system call for each file, so it is done only if the export writes audio.
        writes_audio = any(name.endswith(MEDIA_SUFFIXES) for name in folder.sample_files)
        paths = (path for batch in db.batches(named_files_sql) for path in batch[0].drop_null().to_pylist())
        folder.check_files(paths, follow_file_links=writes_audio)


def _records_grouped_by_file(db: Database, start_position: int, end_position: int) -> Iterator[pa.RecordBatch]:
    """Yield the records of `checked` joined with their files in `found`, with the records of each file together.

    A file is then downloaded and decoded once, however scattered its rows are. Files come in the order of their first
    records, whose positions are in the added column `first`.

    The batches have the columns of `IngestedPartition.schema`, and `first`. A record whose file was not found gets that
    as its verdict. This drops the table `found`.
    """
    file_positions_sql = """
        SELECT uri, min(position) AS first, max(position) AS last FROM checked WHERE uri IS NOT NULL GROUP BY uri"""
    db.create("files", f"FROM ({file_positions_sql}) LEFT JOIN found USING (uri)")
    db.rows("DROP TABLE found")

    # To keep each sort small, a pass takes only the files whose first record is in one range of positions. It yields
    # all their records, which may lie beyond the range, and also the records in the range that name no file.
    for range_start in range(start_position, end_position, SORTED_ROWS):
        range_end = range_start + SORTED_ROWS - 1
        files_in_range_sql = f"FROM files WHERE first BETWEEN {range_start} AND {range_end}"
        last_position = db.value(f"SELECT greatest(max(last), {range_end}) {files_in_range_sql}")
        yield from db.batches(f"""
            SELECT
                checked.* EXCLUDE (uri, folder)
                    REPLACE (coalesce(verdict, {sql_rejection("reason", "detail")}) AS verdict),
                path, size, mark, coalesce(first, position) AS first
            FROM checked LEFT JOIN ({files_in_range_sql}) USING (uri)
            WHERE position BETWEEN {range_start} AND {last_position}
                AND (first IS NOT NULL OR (uri IS NULL AND position <= {range_end}))
            ORDER BY first, position""")
