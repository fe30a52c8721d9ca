"""Read users' Parquet and Arrow files, one group of rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.io import downloads, files


class RowGroups:
    """The row groups of a Parquet file, or the record batches of an Arrow file such as Hugging Face `datasets` saves.

    `schema` is the file's Arrow schema, and `sizes` is the number of rows in each group.
    """

    def __init__(self, source: pq.ParquetFile | pa.Table) -> None:
        self._source = source
        if isinstance(source, pq.ParquetFile):
            self.schema = source.schema_arrow
            self.sizes = [source.metadata.row_group(group).num_rows for group in range(source.num_row_groups)]
        else:
            self.schema = source.schema
            self.sizes = [batch.num_rows for batch in source.to_batches()]

    def read(self, group: int, columns: list[str]) -> pa.Table:
        """Read the given columns of the group with this index."""
        if isinstance(self._source, pq.ParquetFile):
            return self._source.read_row_group(group, columns, use_threads=False)
        first_row = sum(self.sizes[:group])
        return self._source.slice(first_row, self.sizes[group]).select(columns)


@contextmanager
def open_row_groups(uri: str, stat: files.FileStat | None = None) -> Iterator[RowGroups]:
    """Open a local or remote file as an Arrow stream if its name ends in `.arrow`, and otherwise as Parquet."""
    # `stat` is the file's size and etag, which identify a remote file in the download cache.
    if uri.lower().endswith(".arrow"):
        with downloads.local_copy(uri, stat) as path, pa.memory_map(path) as mapped:
            table = pa.ipc.open_stream(mapped).read_all()
            table.validate(full=True)  # Without this, a wrong offset in a damaged file would crash the process.
            yield RowGroups(table)
    else:
        with downloads.open_cached(uri, stat) as file:
            yield RowGroups(pq.ParquetFile(file))
