"""Read audio that is stored inside another file: in a cell of a Parquet or Arrow table, or in a tar or zip archive.

A *cell* is a string that says where the audio is in that file. For a table it is `COLUMN:ROW`. For an archive it gives
the offset and size of a *member*, which is one file in the archive. A *row group* is a run of a table's rows that is
stored and read together. A `stat` is a file's size and etag, which identify a remote file in the download cache.
"""

import struct
import threading
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from io import BytesIO
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from audiotok.errors import BadInput
from audiotok.io import archives, files
from audiotok.io.row_groups import open_row_groups

_RATE_LIMIT_HZ = 1 << 20


class _CachedRowGroup(NamedTuple):
    """One column of one row group of a table."""

    uri: str
    rows: range  # The group's row numbers in the whole table.
    values: pa.ChunkedArray


class EmbeddedAudioReader:
    """A thread-safe reader for the embedded audio of one batch of clips.

    It keeps the latest row group and the latest archive open, since neighbouring clips usually share them. It is told
    all the batch's `(uri, cell)` pairs in advance, so that it can read each gzipped tar in a single forward pass.
    """

    def __init__(self, locations: Iterable[tuple[str, str]]) -> None:
        # For each gzipped tar, the cells that are not read yet. The one with the lowest offset is last.
        self._unread_cells: dict[str, list[str]] = defaultdict(list)
        for uri, cell in set(locations):
            if archives.is_compressed_tar(uri):
                self._unread_cells[uri].append(cell)
        for cells in self._unread_cells.values():
            cells.sort(key=archives.member_offset, reverse=True)
        # Copies of the members that were read early because they lie before a requested member, by (uri, cell).
        self._saved_members: dict[tuple[str, str], BinaryIO] = {}

        self._archive_uri: str | None = None
        self._archive: BinaryIO | None = None
        self._archive_closer = ExitStack()
        weakref.finalize(self, self._archive_closer.close)
        self._row_group_by_column: dict[str, _CachedRowGroup] = {}
        self._lock = threading.Lock()

    def read(self, uri: str, stat: files.FileStat, cell: str) -> BinaryIO:
        """Return a temporary copy of the audio file at `cell` of the archive or table at `uri`."""
        with self._lock:
            if archives.is_archive(uri):
                return self._read_archive_member(uri, stat, cell)
            return _cell_value_to_file(self._read_table_cell(uri, stat, cell))

    def _open_archive(self, uri: str, stat: files.FileStat) -> BinaryIO:
        """Return the archive as an open file. If another archive was open, close that one."""
        if self._archive is None or self._archive_uri != uri:
            self._archive = None
            self._archive_closer.close()
            self._archive = self._archive_closer.enter_context(archives.open_archive(uri, stat))
            self._archive_uri = uri
        return self._archive

    def _read_archive_member(self, uri: str, stat: files.FileStat, cell: str) -> BinaryIO:
        """Return a copy of an archive's member.

        Seeking backwards in a gzipped tar means decompressing it again from its start. So the batch's other members
        that lie before this one are copied on the way, and kept until they are asked for.
        """
        archive = self._open_archive(uri, stat)
        unread_cells = self._unread_cells[uri]
        while unread_cells and archives.member_offset(unread_cells[-1]) <= archives.member_offset(cell):
            next_cell = unread_cells.pop()
            self._saved_members[uri, next_cell] = archives.read_member(archive, next_cell)
        # No copy was saved if the archive is not a gzipped tar, or if this member has been requested before.
        return self._saved_members.pop((uri, cell), None) or archives.read_member(archive, cell)

    def _read_table_cell(self, uri: str, stat: files.FileStat, cell: str) -> Any:
        """Return the Python value at `COLUMN:ROW` of a table. Its row group is read unless it is already cached."""
        column, _, row_text = cell.rpartition(":")
        row = int(row_text)
        group = self._row_group_by_column.get(column)
        if group is None or group.uri != uri or row not in group.rows:
            group = _read_row_group(uri, stat, column, row)
            self._row_group_by_column[column] = group
        return group.values[row - group.rows.start].as_py()


def _read_row_group(uri: str, stat: files.FileStat, column: str, row: int) -> _CachedRowGroup:
    """Read one column of the row group that contains `row`."""
    with open_row_groups(uri, stat) as groups:
        first_rows = [0, *accumulate(groups.sizes)]  # Groups of 10 and 5 rows give [0, 10, 15].
        index = bisect_right(first_rows, row) - 1
        rows = range(first_rows[index], first_rows[index + 1])
        return _CachedRowGroup(uri, rows, groups.read(index, [column])[column])


def _cell_value_to_file(value: Any) -> BytesIO:
    """Return an in-memory audio file for the value of a table's cell.

    The value is a file's bytes, or one of the two dicts of Hugging Face `datasets`: `{bytes, path}` or
    `{array, sampling_rate}`.
    """
    if not isinstance(value, dict):
        return BytesIO(value)
    if value.get("bytes") is not None:
        return BytesIO(value["bytes"])
    return _array_to_wav(value)


def _array_to_wav(array_and_rate: dict[str, Any]) -> BytesIO:
    """Encode `{array, sampling_rate}` as a float32 WAV. Of an array's two axes, the shorter one is the channels."""
    # libsndfile is not used, since it writes the current time into the header. That would change the file's hash.
    from scipy.io import wavfile

    wav = BytesIO()
    try:
        samples = np.array(array_and_rate["array"], np.float32)
        rate_hz = int(array_and_rate["sampling_rate"])
        if not 0 < rate_hz < _RATE_LIMIT_HZ:
            raise ValueError(f"its sampling_rate is {rate_hz}")
        is_channels_first = len(samples) < len(samples.T)
        wavfile.write(wav, rate_hz, samples.T if is_channels_first else samples)
    except (TypeError, ValueError, struct.error) as error:
        raise BadInput("undecodable", f"the array is no sound: {error}") from error
    return wav
