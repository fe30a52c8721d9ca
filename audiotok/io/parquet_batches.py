"""Our own Parquet files, a batch of rows at a time."""

import hashlib
from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.io import files

BATCH_ROWS = 2048


def read_batches(
    uri: str, columns: Sequence[str] | None = None, rows: int = BATCH_ROWS, skip_groups: Collection[int] = ()
) -> Iterator[pa.RecordBatch]:
    """`without` are row groups to pass over."""
    with files.open_read(uri) as file:
        parquet = pq.ParquetFile(file, pre_buffer=False)
        if groups := [group for group in range(parquet.num_row_groups) if group not in skip_groups]:
            # A table with long rows has small groups, and its batches should be no larger.
            rows = min(rows, max(1, *(parquet.metadata.row_group(group).num_rows for group in groups)))
            yield from parquet.iter_batches(rows, groups, columns, use_threads=False)


def row_group_digests(uri: str) -> Iterator[bytes]:
    """Of each row group's bytes, which are not decoded."""
    with files.open_read(uri) as file:
        about = pq.read_metadata(file)
        for group in map(about.row_group, range(about.num_row_groups)):
            first, last = group.column(0), group.column(group.num_columns - 1)
            start, end = (it.dictionary_page_offset or it.data_page_offset for it in (first, last))
            file.seek(start)
            yield hashlib.sha256(file.read(end + last.total_compressed_size - start)).digest()
