"""For formats that come in numbered parts: write them side by side, and keep those whose rows are unchanged."""

import hashlib
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from audiotok.io.digests import digest_of
from audiotok.io.thread_pool import bounded_thread_pool
from audiotok.outputs.exports.output_folder import OutputFolder

PartWriter = Callable[[Path, Iterator[Any]], None]

SPOOL_BYTES = 1 << 20


class _Part:
    """A part's rows wait on disk, so that memory does not depend on how many it holds."""

    def __init__(self, stem: str) -> None:
        self.stem = stem
        self.rows, self.weight = 0, 0.0
        self.hash = hashlib.sha256()
        self.spool = tempfile.SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115

    def add(self, row: Any, weight: float) -> None:
        line = json.dumps(row).encode() + b"\n"
        self.spool.write(line)
        self.hash.update(line)
        self.rows += 1
        self.weight += weight

    def write(self, write: PartWriter, path: Path) -> None:
        with self.spool:
            self.spool.seek(0)
            write(path, map(json.loads, self.spool))


def _parts(rows: Iterable[tuple[str, Any]], size: float, weigh: Callable[[Any], float], digits: int) -> Iterator[_Part]:
    open_parts: dict[str, _Part] = {}
    numbers: Counter[str] = Counter()
    for series, row in rows:
        weight = weigh(row)
        if series in open_parts and open_parts[series].weight + weight > size:
            yield open_parts.pop(series)
        if series not in open_parts:
            open_parts[series] = _Part(f"{series}-{numbers[series]:0{digits}d}")
            numbers[series] += 1
        open_parts[series].add(row, weight)
    yield from open_parts.values()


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
    """Write each row to the series of parts that it names. Rows and `settings` are JSON. Returns the count of rows.

    A part's rows weigh up to `size` together, unless one alone weighs more.
    """
    count = 0
    with bounded_thread_pool() as start:
        for part in _parts(rows, size, weigh, digits):
            count += part.rows
            name, signature = part.stem + suffix, digest_of(settings, part.hash.hexdigest())
            if folder.keep(name, signature):
                part.spool.close()
            else:
                start(part.write, write, folder.draft(name, rows=part.rows, signature=signature))
    return count
