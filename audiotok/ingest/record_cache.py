"""Cache the records of each chunk of a source as a Parquet table in the store, so that it is parsed only once.

A chunk is a part of a source that is read by itself, such as one table or one shard. A large chunk may be divided into
blocks that are cached separately, so that an edit to one line changes only one block. A record is one use of a piece
of audio: a row gives one record, or two if it is a vote.

A source is one input of the user's recipe, and the store is the folder where audiotok keeps its results. A cache key is
a hash of everything that the records of a chunk or a block depend on.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.ingest.record import SCHEMA, Record
from audiotok.ingest.source_reader import SourceChunk, SourceReader
from audiotok.io import files
from audiotok.io.digests import digest_of
from audiotok.io.parquet_batches import read_batches
from audiotok.store.table_cache import TableCache, write_checksum

REVISION = 6  # raise this when the same source would give other records
# These limit a Parquet row group.
GROUP_RECORDS = 16_384
GROUP_BYTES = 8 << 20
# These limit the records held as Python objects. With more, the garbage collector would take a quarter of the time.
BATCH_RECORDS = 256
BATCH_CHARACTERS = 4 << 20


@dataclass(frozen=True)
class CachedRecords:
    """One cached table of records. Its `row` column counts from 1, wherever in the source the table starts."""

    uri: str
    is_new: bool  # this run wrote it

    def row_count_and_warnings(self) -> tuple[int, list[str]]:
        """Return how many rows of the source the table was made from, and the warnings that reading them gave."""
        with files.open_read(self.uri) as file:
            # `write_records` stores the two as a JSON list in the Parquet metadata, under "account".
            row_count, warnings = json.loads(pq.read_metadata(file).metadata[b"account"])
        return row_count, warnings

    def records(self) -> Iterator[pa.Table]:
        """Yield the records, one row group at a time."""
        with files.open_read(self.uri) as file:
            parquet = pq.ParquetFile(file)
            for row_group in range(parquet.num_row_groups):
                yield parquet.read_row_group(row_group, use_threads=False)


def first_rows_chunk(reader: SourceReader, limit: int) -> SourceChunk:
    """Return a chunk with the records of only the first `limit` rows of a source."""

    def records() -> Iterator[Record]:
        for record in reader.records():
            if record.row > limit:
                break
            yield record
        # The reader has also counted the row past the limit that ended the loop.
        reader.rows_read = min(reader.rows_read, limit)

    all_cache_inputs = [chunk.cache_inputs for chunk in reader.chunks()]
    return SourceChunk((all_cache_inputs, limit), records)


def get_or_read_records(
    reader: SourceReader, chunk: SourceChunk, cache: TableCache, recompute: bool
) -> list[CachedRecords]:
    """Return the cached tables of a chunk, after reading those that are not cached. With `recompute`, read them all."""
    if not chunk.blocks:
        return [_get_or_read_table(reader, chunk, _cache_key(chunk), cache, recompute)]

    # The keys of a chunk's blocks are cached too, so that an unchanged chunk is not even opened.
    block_list_uri, has_block_list = cache.locate("blocks", _cache_key(chunk), recompute)
    if has_block_list:  # This is never true with `recompute`.
        cached_tables = _find_cached_blocks(block_list_uri, cache)
        if cached_tables is not None:
            return cached_tables

    keys = []
    tables = []
    for block in chunk.blocks():
        key = _cache_key(block)
        keys.append(key)
        tables.append(_get_or_read_table(reader, block, key, cache, recompute))
    with files.atomic_write(block_list_uri) as file:
        pq.write_table(pa.table({"key": pa.array(keys, pa.string())}), file)
    write_checksum(block_list_uri)
    return tables


def _find_cached_blocks(block_list_uri: str, cache: TableCache) -> list[CachedRecords] | None:
    """Return the cached table of every block in a list, or None if any of them is missing from the cache.

    The list is a Parquet file with one column, which holds the blocks' cache keys.
    """
    keys = [key for batch in read_batches(block_list_uri) for key in batch[0].to_pylist()]
    locations = [cache.locate("ingest", key, recompute=False) for key in keys]
    if not all(is_cached for _, is_cached in locations):
        return None
    return [CachedRecords(uri, is_new=False) for uri, _ in locations]


def _cache_key(chunk: SourceChunk) -> str:
    return digest_of(REVISION, chunk.cache_inputs)


def _get_or_read_table(
    reader: SourceReader, chunk: SourceChunk, key: str, cache: TableCache, recompute: bool
) -> CachedRecords:
    """Return the table that is cached under `key`, after writing it from `chunk` if it is absent."""
    uri, is_cached = cache.locate("ingest", key, recompute)
    if not is_cached:
        write_records(reader, chunk, uri)
        write_checksum(uri)
    return CachedRecords(uri, is_new=not is_cached)


def write_records(reader: SourceReader, chunk: SourceChunk, uri: str) -> None:
    """Read a chunk, and write its records to a Parquet file. The file's metadata gets the row count and warnings."""
    # Reading the chunk adds to these two attributes of the reader, so they are reset first.
    reader.rows_read = 0
    reader.read_warnings = []
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
    with files.atomic_write(uri) as file, pq.ParquetWriter(file, SCHEMA, **options) as writer:
        for row_group in _to_row_groups(_to_batches(chunk.records())):
            writer.write_table(row_group)
        writer.add_key_value_metadata({"account": json.dumps([reader.rows_read, reader.read_warnings])})


def _to_row_groups(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Join small batches into tables that are large enough to be Parquet row groups."""
    pending: list[pa.RecordBatch] = []
    record_count = 0
    size_bytes = 0
    for batch in batches:
        if record_count >= GROUP_RECORDS or size_bytes > GROUP_BYTES:
            yield pa.Table.from_batches(pending).combine_chunks()
            pending = []
            record_count = 0
            size_bytes = 0
        pending.append(batch)
        record_count += len(batch)
        size_bytes += batch.get_total_buffer_size()
    if pending:
        yield pa.Table.from_batches(pending).combine_chunks()


def _to_batches(records: Iterator[Record]) -> Iterator[pa.RecordBatch]:
    """Convert records to small Arrow batches, none of which is empty."""
    get_values = attrgetter(*SCHEMA.names)  # gives a tuple of a record's fields, in the order of the schema
    row_type = pa.struct(SCHEMA)
    pending: list[tuple[Any, ...]] = []
    character_count = 0
    for record in records:
        pending.append(get_values(record))
        character_count += len(record.audio) + len(record.extras) + sum(map(len, record.captions))
        if len(pending) == BATCH_RECORDS or character_count > BATCH_CHARACTERS:
            yield pa.RecordBatch.from_struct_array(pa.array(pending, row_type))
            pending = []
            character_count = 0
    if pending:
        yield pa.RecordBatch.from_struct_array(pa.array(pending, row_type))
