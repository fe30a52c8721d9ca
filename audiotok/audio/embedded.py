"""Audio that lies inside another file: in a table's cell, or as a member of an archive."""

import struct
import threading
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from io import BytesIO
from itertools import accumulate
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from audiotok.errors import BadInput
from audiotok.io import archives, files
from audiotok.io.row_groups import open_row_groups


class EmbeddedAudioReader:
    """For one batch, from any thread. A row group is read once, and a compressed tar forwards only."""

    def __init__(self, wanted: Iterable[tuple[str, str]]) -> None:
        self._coming: dict[str, list[str]] = defaultdict(list)  # each compressed tar's cells, the next one last
        for uri, cell in set(wanted):
            if archives.is_compressed_tar(uri):
                self._coming[uri].append(cell)
        for cells in self._coming.values():
            cells.sort(key=archives.member_offset, reverse=True)
        self._early: dict[tuple[str, str], BinaryIO] = {}  # members that were passed on the way to another
        self._archive: tuple[str, BinaryIO] | None = None
        self._groups: dict[str, tuple[str, range, pa.ChunkedArray]] = {}  # each column's last row group
        self._lock, self._open = threading.Lock(), ExitStack()
        weakref.finalize(self, self._open.close)

    def read(self, uri: str, stamp: files.FileStat, cell: str) -> BinaryIO:
        with self._lock:
            return (
                self._member(uri, stamp, cell) if archives.is_archive(uri) else _as_file(self._cell(uri, stamp, cell))
            )

    def _member(self, uri: str, stamp: files.FileStat, cell: str) -> BinaryIO:
        if not self._archive or self._archive[0] != uri:
            self._archive = None
            self._open.close()
            self._archive = uri, self._open.enter_context(archives.open_archive(uri, stamp))
        coming = self._coming[uri]
        while coming and archives.member_offset(coming[-1]) <= archives.member_offset(cell):
            passed = coming.pop()
            self._early[uri, passed] = archives.read_member(self._archive[1], passed)
        return self._early.pop((uri, cell), None) or archives.read_member(self._archive[1], cell)

    def _cell(self, uri: str, stamp: files.FileStat, cell: str) -> Any:
        column, _, number = cell.rpartition(":")
        row, held = int(number), self._groups.get(column)
        if held is None or held[0] != uri or row not in held[1]:
            with open_row_groups(uri, stamp) as groups:
                starts = [0, *accumulate(groups.sizes)]
                group = bisect_right(starts, row) - 1
                held = uri, range(starts[group], starts[group + 1]), groups.read(group, [column])[column]
            self._groups[column] = held
        return held[2][row - held[1].start].as_py()


def _as_file(cell: Any) -> BytesIO:
    """A file's bytes, `{bytes, path}`, or `{array, sampling_rate}` with any channels first."""
    if not isinstance(cell, dict) or cell.get("bytes") is not None:
        return BytesIO(cell["bytes"] if isinstance(cell, dict) else cell)
    from scipy.io import wavfile  # libsndfile would put the time in the header, and so in the digest

    try:
        samples = np.array(cell["array"], np.float32)
        if not 0 < (rate_hz := int(cell["sampling_rate"])) < 1 << 20:
            raise ValueError(f"its sampling_rate is {rate_hz}")
        wavfile.write(file := BytesIO(), rate_hz, samples.T if len(samples) < len(samples.T) else samples)
    except (TypeError, ValueError, struct.error) as error:
        raise BadInput("undecodable", f"the array is no sound: {error}") from error
    return file
