"""Our own Parquet files, a batch of rows at a time."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.io import files

BATCH_ROWS = 2048


def read_batches(uri: str, columns: Sequence[str] | None = None, rows: int = BATCH_ROWS) -> Iterator[pa.RecordBatch]:
    with files.reading(uri) as file:
        yield from pq.ParquetFile(file, pre_buffer=False).iter_batches(rows, columns=columns, use_threads=False)
