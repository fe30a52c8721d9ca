"""Decode ahead of a model, in threads, by a bounded amount."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def _next(stream: Iterator[T]) -> T | None:
    return next(stream, None)


def read_ahead(
    streams: Iterable[Iterator[T]], threads: int, on_wait: Callable[[float], object] = lambda _seconds: None
) -> Iterator[Iterator[T]]:
    """Give the same streams in order. The one in use and the next `2 * threads` each keep one block ready."""

    def drain(stream: Iterator[T], coming: Future[T | None]) -> Iterator[T]:
        while True:
            asked = time.perf_counter()
            block = coming.result()
            on_wait(time.perf_counter() - asked)
            if block is None:
                return
            coming = pool.submit(_next, stream)
            yield block

    with ThreadPoolExecutor(threads) as pool:
        started: deque[Iterator[T]] = deque()
        for stream in streams:
            started.append(drain(stream, pool.submit(_next, stream)))
            if len(started) > 2 * threads:
                yield started.popleft()
        while started:
            yield started.popleft()
