"""Each piece's records, as a table in the store's cache. A piece is read only if its table is not there."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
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

REVISION = 5  # raise it when the same table would give other records
GROUP_RECORDS, GROUP_BYTES = 16_384, 8 << 20
# Few records wait as Python objects, or its garbage collector would take a quarter of the time.
BATCH_RECORDS, BATCH_CHARACTERS = 256, 4 << 20


@dataclass(frozen=True)
class CachedRecords:
    """A table of records, whose rows count from 1."""

    uri: str
    is_new: bool

    def row_count_and_warnings(self) -> tuple[int, list[str]]:
        """How many rows were read for it, and what reading them warned of."""
        with files.open_read(self.uri) as file:
            rows, warnings = json.loads(pq.read_metadata(file).metadata[b"account"])
        return rows, warnings

    def records(self) -> Iterator[pa.Table]:
        with files.open_read(self.uri) as file:
            parquet = pq.ParquetFile(file)
            for group in range(parquet.num_row_groups):
                yield parquet.read_row_group(group, use_threads=False)


def first_rows_chunk(reader: SourceReader, limit: int) -> SourceChunk:
    def records() -> Iterator[Record]:
        yield from takewhile(lambda record: record.row <= limit, reader.records())
        reader.rows_read = min(reader.rows_read, limit)

    return SourceChunk(([piece.cache_inputs for piece in reader.chunks()], limit), records)


def get_or_read_records(
    reader: SourceReader, piece: SourceChunk, cache: TableCache, forced: bool
) -> list[CachedRecords]:
    def table(piece: SourceChunk) -> tuple[str, CachedRecords]:
        uri, there = cache.locate("ingest", key := digest_of(REVISION, piece.cache_inputs), forced)
        if not there:
            write_records(reader, piece, uri)
            write_checksum(uri)
        return key, CachedRecords(uri, not there)

    if not piece.blocks:
        return [table(piece)[1]]
    listing, there = cache.locate("blocks", digest_of(REVISION, piece.cache_inputs), forced)
    if there:
        found = [cache.locate("ingest", key, forced) for it in read_batches(listing) for key in it[0].to_pylist()]
        if all(is_whole for _, is_whole in found):
            return [CachedRecords(uri, False) for uri, _ in found]
    blocks = list(map(table, piece.blocks()))
    with files.atomic_write(listing) as file:
        pq.write_table(pa.table({"key": pa.array([key for key, _ in blocks], pa.string())}), file)
    write_checksum(listing)
    return [it for _, it in blocks]


def write_records(reader: SourceReader, piece: SourceChunk, uri: str) -> None:
    reader.rows_read, reader.read_warnings = 0, []
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
    with files.atomic_write(uri) as file, pq.ParquetWriter(file, SCHEMA, **options) as writer:
        group: list[pa.RecordBatch] = []
        count = size = 0
        for batch in filter(len, _batches(piece.records())):
            if count >= GROUP_RECORDS or size > GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group).combine_chunks())
                group, count, size = [], 0, 0
            group.append(batch)
            count, size = count + len(batch), size + batch.get_total_buffer_size()
        if group:
            writer.write_table(pa.Table.from_batches(group).combine_chunks())
        writer.add_key_value_metadata({"account": json.dumps([reader.rows_read, reader.read_warnings])})


def _batches(records: Iterator[Record]) -> Iterator[pa.RecordBatch]:
    values, row_type = attrgetter(*SCHEMA.names), pa.struct(SCHEMA)
    waiting: list[tuple[Any, ...]] = []
    characters = 0
    for record in records:
        waiting.append(values(record))
        characters += len(record.audio) + len(record.extras) + sum(map(len, record.captions))
        if len(waiting) == BATCH_RECORDS or characters > BATCH_CHARACTERS:
            yield pa.RecordBatch.from_struct_array(pa.array(waiting, row_type))
            waiting, characters = [], 0
    yield pa.RecordBatch.from_struct_array(pa.array(waiting, row_type))
