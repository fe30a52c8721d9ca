"""For formats that come in numbered parts: write them side by side, and keep those whose rows are unchanged."""

import hashlib
import json
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import joblib

from audiotok.exports.folder import Folder
from audiotok.io.digests import digest_of

Write = Callable[[Path, Iterator[Any]], None]

MAX_THREADS = 8
SPOOL_BYTES = 1 << 20


class _Part:
    """A part's rows wait on disk, so that memory does not depend on how many it holds."""

    def __init__(self, stem: str) -> None:
        self.stem = stem
        self.rows = 0
        self.hash = hashlib.sha256()
        self.spool = tempfile.SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115

    def add(self, row: Any) -> None:
        line = json.dumps(row).encode() + b"\n"
        self.spool.write(line)
        self.hash.update(line)
        self.rows += 1

    def write(self, write: Write, path: Path) -> None:
        with self.spool:
            self.spool.seek(0)
            write(path, map(json.loads, self.spool))


def _parts(rows: Iterable[tuple[str, Any]], size: int) -> Iterator[_Part]:
    open_parts: dict[str, _Part] = {}
    numbers: Counter[str] = Counter()
    for series, row in rows:
        if series not in open_parts:
            open_parts[series] = _Part(f"{series}-{numbers[series]:05d}")
            numbers[series] += 1
        open_parts[series].add(row)
        if open_parts[series].rows == size:
            yield open_parts.pop(series)
    yield from open_parts.values()


def write_parts(
    folder: Folder, rows: Iterable[tuple[str, Any]], size: int, suffix: str, settings: Any, write: Write
) -> int:
    """Write each row to the series of parts that it names. Rows and `settings` are JSON. Returns the count of rows."""
    threads = min(joblib.cpu_count(), MAX_THREADS)
    count = 0
    with ThreadPoolExecutor(threads) as pool:
        writing: deque[Future[None]] = deque()
        for part in _parts(rows, size):
            count += part.rows
            name, signature = part.stem + suffix, digest_of(settings, part.hash.hexdigest())
            if folder.keep(name, signature):
                part.spool.close()
            else:
                writing.append(pool.submit(part.write, write, folder.draft(name, rows=part.rows, signature=signature)))
            if len(writing) >= threads:
                writing.popleft().result()
        for future in writing:
            future.result()
    return count
