"""Decode audio in background threads while a model runs, with a bound on how far ahead they get.

A *stream* is an iterator that decodes one clip. Each of its items is a *block* of samples.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def _next_or_none(stream: Iterator[T]) -> T | None:
    return next(stream, None)


def read_ahead(
    streams: Iterable[Iterator[T]], threads: int, on_wait: Callable[[float], object] = lambda _seconds: None
) -> Iterator[Iterator[T]]:
    """Yield the same streams in the same order, with their blocks prefetched by a pool of threads.

    The stream in use and the next `2 * threads` streams each keep one block ready. Each time the consumer takes a
    block, `on_wait` is called with the seconds that it had to wait.
    """

    def consume(stream: Iterator[T], next_block: Future[T | None]) -> Iterator[T]:
        """Yield a stream's blocks. Before yielding a block, start to decode the next block in a thread."""
        while True:
            wait_start = time.perf_counter()
            block = next_block.result()
            on_wait(time.perf_counter() - wait_start)
            if block is None:
                return
            next_block = pool.submit(_next_or_none, stream)
            yield block

    with ThreadPoolExecutor(threads) as pool:
        started_streams: deque[Iterator[T]] = deque()
        for stream in streams:
            first_block = pool.submit(_next_or_none, stream)
            started_streams.append(consume(stream, first_block))
            if len(started_streams) > 2 * threads:
                yield started_streams.popleft()
        while started_streams:
            yield started_streams.popleft()
