"""Write an export's rows to numbered files in parallel, and keep the files whose rows have not changed.

A part is one such file, for example `train-00003.parquet`. A series is all the parts with one prefix, here `train`.

A row's weight is how much of a part's size limit it uses: by default 1, or else for example its bytes. A part's
signature is a hash of its rows and the export's settings. A file with an unchanged signature is not written again.
"""

import hashlib
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from audiotok.io.digests import digest_of
from audiotok.io.thread_pool import bounded_thread_pool
from audiotok.outputs.exports.output_folder import OutputFolder

PartWriter = Callable[[Path, Iterator[Any]], None]  # writes the rows of one part to a path

SPOOL_BYTES = 1 << 20  # A part's rows move from memory to a temporary file when they take more than this.


class _Part:
    """The rows of one part that is not yet written. They wait in a temporary file, so that memory use is bounded."""

    def __init__(self, stem: str) -> None:
        self.stem = stem  # the file's name without its suffix
        self.row_count = 0
        self.weight = 0.0  # the total of the rows' weights
        self.hash = hashlib.sha256()  # of all rows so far
        # The rows wait here as lines of JSON. The file is closed when the part has been written or kept.
        self.spool = tempfile.SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115

    def add(self, row: Any, weight: float) -> None:
        """Append a row to the temporary file as a line of JSON, and update the hash and the totals."""
        line = json.dumps(row).encode() + b"\n"
        self.spool.write(line)
        self.hash.update(line)
        self.row_count += 1
        self.weight += weight


class ChangedPart(NamedTuple):
    """A part that has to be written. Close its `spool` afterwards."""

    path: Path  # where to write it
    row_count: int
    spool: IO[bytes]  # the rows, as lines of JSON

    def rows(self) -> Iterator[Any]:
        """Return the rows from the first. They have passed through JSON, so a tuple has become a list."""
        self.spool.seek(0)
        return map(json.loads, self.spool)


def _group_into_parts(
    rows: Iterable[tuple[str, Any]], max_weight: float, weigh: Callable[[Any], float], digits: int
) -> Iterator[_Part]:
    """Group (series, row) tuples into parts whose total weight is at most `max_weight`.

    Each series has one open part. That part is yielded when the next row would not fit in it, or when the rows end. The
    parts of a series are numbered from 0, with `digits` digits.
    """
    open_part_by_series: dict[str, _Part] = {}
    part_count_by_series: Counter[str] = Counter()
    for series, row in rows:
        weight = weigh(row)
        if series in open_part_by_series and open_part_by_series[series].weight + weight > max_weight:
            yield open_part_by_series.pop(series)
        if series not in open_part_by_series:
            open_part_by_series[series] = _Part(f"{series}-{part_count_by_series[series]:0{digits}d}")
            part_count_by_series[series] += 1
        open_part_by_series[series].add(row, weight)
    yield from open_part_by_series.values()


def changed_parts(
    folder: OutputFolder,
    rows: Iterable[tuple[str, Any]],
    size: float,
    suffix: str,
    settings: Any,
    weigh: Callable[[Any], float] = lambda _row: 1,
    digits: int = 5,
) -> Iterator[ChangedPart]:
    """Add each part to the export, and yield those that are new or changed. See `write_parts` for the arguments."""
    for part in _group_into_parts(rows, size, weigh, digits):
        name = part.stem + suffix
        signature = digest_of(settings, part.hash.hexdigest())
        if folder.keep(name, signature):
            part.spool.close()
        else:
            # `draft` adds the file to the export, and returns the local path at which to write it.
            path = folder.draft(name, rows=part.row_count, signature=signature)
            yield ChangedPart(path, part.row_count, part.spool)


def write_parts(
    folder: OutputFolder,
    rows: Iterable[tuple[str, Any]],
    size: float,
    suffix: str,
    settings: Any,
    write: PartWriter,
    weigh: Callable[[Any], float] = lambda _row: 1,
    digits: int = 5,
) -> int:
    """Write rows to files named SERIES-NUMBER + `suffix`, and return the number of rows.

    A file of the previous export is kept, and not written again, if it was made from the same rows and settings.

    Args:
        folder: The export's folder.
        rows: Tuples of a series' name and a row. Rows pass through JSON, so `write` receives a tuple as a list.
        size: The largest total weight of one file's rows. A row that is heavier than this gets a file of its own.
        suffix: The end of each file's name, such as ".parquet".
        settings: A JSON value with everything but the rows that a file's bytes depend on.
        write: A function that writes one file, given its path and its rows. It is called from several threads.
        weigh: A function that returns a row's weight. By default each row weighs 1, so `size` is a number of rows.
        digits: The width of NUMBER.
    """
    row_count = 0

    def counted_rows() -> Iterator[tuple[str, Any]]:
        nonlocal row_count
        for row in rows:
            row_count += 1
            yield row

    def write_part(part: ChangedPart) -> None:
        with part.spool:
            write(part.path, part.rows())

    with bounded_thread_pool() as submit:
        for part in changed_parts(folder, counted_rows(), size, suffix, settings, weigh, digits):
            submit(write_part, part)
    return row_count
