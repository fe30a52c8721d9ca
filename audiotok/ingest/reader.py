"""What reads a source, and the table of records that it leaves in the store."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import takewhile
from operator import attrgetter
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.errors import AudiotokError
from audiotok.ingest.records import SCHEMA, Record
from audiotok.io import files
from audiotok.io.digests import digest_of

REVISION = 3  # raise it when the same table would give other records
GROUP_RECORDS, GROUP_BYTES = 16_384, 8 << 20
# Few records wait as Python objects, or its garbage collector would take a quarter of the time.
BATCH_RECORDS, BATCH_CHARACTERS = 256, 4 << 20


class Reader(ABC):
    """Of one source or pair table. Making it checks that it can be read, and raises AudiotokError if not."""

    name: str
    notes: list[str]  # choices that the run should mention
    columns: list[str]  # the other columns, which travel in `extras`
    aliases: dict[str, str]  # a column that became `audio` or `captions`, and which
    listed_at: float | None = None  # when it saw its inputs, if that was before they are read
    rows_read = 0  # so far. It is counted where rows come in, apart from the records, so that it can check them.

    @abstractmethod
    def inputs(self) -> Any:
        """JSON that changes whenever the records would."""

    @abstractmethod
    def records(self) -> Iterator[Record]: ...

    def key(self, limit: int | None) -> str:
        return digest_of(REVISION, self.inputs(), limit)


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


def write_records(reader: Reader, uri: str, limit: int | None, key: str) -> None:
    """Stream a source into Parquet, up to row `limit`. `key` is the reader's, from before."""
    records = takewhile(lambda record: record.row <= limit, reader.records()) if limit else reader.records()
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
    with files.writing(uri) as file, pq.ParquetWriter(file, SCHEMA, **options) as writer:
        group: list[pa.RecordBatch] = []
        count = size = 0
        for batch in filter(len, _batches(records)):
            if count >= GROUP_RECORDS or size > GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group).combine_chunks())
                group, count, size = [], 0, 0
            group.append(batch)
            count, size = count + len(batch), size + batch.get_total_buffer_size()
        if not group:
            raise AudiotokError(f"{reader.name} has no rows.")
        if reader.key(limit) != key:  # a fault that may pass, so it is read again
            raise BlockingIOError(f"{reader.name} changed while it was being read. Run again when it is whole.")
        writer.write_table(pa.Table.from_batches(group).combine_chunks())
        writer.add_key_value_metadata({"rows": str(min(reader.rows_read, limit or reader.rows_read))})


def rows_read(uri: str) -> int:
    with files.reading(uri) as file:
        return int(pq.read_metadata(file).metadata[b"rows"])


def read_records(uri: str) -> Iterator[pa.Table]:
    with files.reading(uri) as file:
        parquet = pq.ParquetFile(file)
        for group in range(parquet.num_row_groups):
            yield parquet.read_row_group(group, use_threads=False)
