"""For formats that come in numbered parts: write them side by side, and keep those whose rows are unchanged."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import joblib

from audiotok.digests import digest_of
from audiotok.exports.folder import Folder

Row = TypeVar("Row")
MAX_THREADS = 8


def _parts(rows: Iterable[tuple[str, Row]], size: int) -> Iterator[tuple[str, list[Row]]]:
    open_parts = defaultdict(list)
    numbers: Counter[str] = Counter()
    for series, row in rows:
        open_parts[series].append(row)
        if len(open_parts[series]) == size:
            yield f"{series}-{numbers[series]:05d}", open_parts.pop(series)
            numbers[series] += 1
    for series, part in open_parts.items():
        yield f"{series}-{numbers[series]:05d}", part


def write_parts(
    folder: Folder,
    rows: Iterable[tuple[str, Row]],
    size: int,
    suffix: str,
    settings: Any,
    write: Callable[[Path, list[Row]], None],
) -> int:
    """Write each row to the series of parts that it names. Rows and `settings` are JSON. Returns the count of rows."""
    threads = min(joblib.cpu_count(), MAX_THREADS)
    count = 0
    with ThreadPoolExecutor(threads) as pool:
        writing: deque[Future[None]] = deque()
        for stem, part in _parts(rows, size):
            count += len(part)
            signature = digest_of(settings, part)
            if not folder.keep(stem + suffix, signature):
                writing.append(
                    pool.submit(write, folder.draft(stem + suffix, rows=len(part), signature=signature), part)
                )
            if len(writing) >= threads:
                writing.popleft().result()
        for future in writing:
            future.result()
    return count
