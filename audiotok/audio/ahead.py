"""Decode ahead of a model, in threads, by a bounded amount."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def _drain(pool: ThreadPoolExecutor, stream: Iterator[T], coming: Future[T | None]) -> Iterator[T]:
    while (block := coming.result()) is not None:
        coming = pool.submit(_next, stream)
        yield block


def _next(stream: Iterator[T]) -> T | None:
    return next(stream, None)


def read_ahead(streams: Iterable[Iterator[T]], threads: int) -> Iterator[Iterator[T]]:
    """Give the same streams in order. The one in use and the next `2 * threads` each keep one block ready."""
    with ThreadPoolExecutor(threads) as pool:
        started: deque[Iterator[T]] = deque()
        for stream in streams:
            started.append(_drain(pool, stream, pool.submit(_next, stream)))
            if len(started) > 2 * threads:
                yield started.popleft()
        while started:
            yield started.popleft()
