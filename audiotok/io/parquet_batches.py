"""Read the Parquet files that audiotok wrote, a batch of rows at a time."""

import hashlib
from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.io import files

BATCH_ROWS = 2048


def read_batches(
    uri: str, columns: Sequence[str] | None = None, rows: int = BATCH_ROWS, skip_groups: Collection[int] = ()
) -> Iterator[pa.RecordBatch]:
    """Yield a Parquet file's rows in batches of at most `rows`. `skip_groups` lists row groups to leave out."""
    with files.open_read(uri) as file:
        parquet = pq.ParquetFile(file, pre_buffer=False)
        group_indices = [index for index in range(parquet.num_row_groups) if index not in skip_groups]
        if not group_indices:
            return
        # A table with long rows is written in small row groups. To bound memory, a batch is no larger than those.
        largest_group_rows = max(parquet.metadata.row_group(index).num_rows for index in group_indices)
        batch_rows = min(rows, max(largest_group_rows, 1))
        yield from parquet.iter_batches(batch_rows, group_indices, columns, use_threads=False)


def row_group_digests(uri: str) -> Iterator[bytes]:
    """Yield the SHA-256 of each row group's raw bytes. Nothing is decoded, so this is a fast way to compare files."""
    with files.open_read(uri) as file:
        metadata = pq.read_metadata(file)
        for index in range(metadata.num_row_groups):
            group = metadata.row_group(index)
            last_column = group.column(group.num_columns - 1)
            start = _column_offset(group.column(0))
            end = _column_offset(last_column) + last_column.total_compressed_size
            file.seek(start)
            yield hashlib.sha256(file.read(end - start)).digest()


def _column_offset(column: pq.ColumnChunkMetaData) -> int:
    """Return the offset in the file at which a column chunk starts."""
    return int(column.dictionary_page_offset or column.data_page_offset)
