"""Read users' Parquet and Arrow files a group of rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.io import downloads, files


class RowGroups:
    """A Parquet file's row groups, or the batches of an Arrow file such as Hugging Face `datasets` saves."""

    def __init__(self, source: pq.ParquetFile | pa.Table) -> None:
        self._source = source
        if isinstance(source, pq.ParquetFile):
            self.schema = source.schema_arrow
            self.sizes = [source.metadata.row_group(group).num_rows for group in range(source.num_row_groups)]
        else:
            self.schema = source.schema
            self.sizes = [batch.num_rows for batch in source.to_batches()]

    def read(self, group: int, columns: list[str]) -> pa.Table:
        if isinstance(self._source, pq.ParquetFile):
            return self._source.read_row_group(group, columns, use_threads=False)
        return self._source.slice(sum(self.sizes[:group]), self.sizes[group]).select(columns)


@contextmanager
def open_row_groups(uri: str, stamp: files.FileStat | None = None) -> Iterator[RowGroups]:
    if uri.lower().endswith(".arrow"):
        with downloads.local_copy(uri, stamp) as path, pa.memory_map(path) as mapped:
            (table := pa.ipc.open_stream(mapped).read_all()).validate(full=True)  # or a wrong offset would be a crash
            yield RowGroups(table)
    else:
        with downloads.open_cached(uri, stamp) as file:
            yield RowGroups(pq.ParquetFile(file))
