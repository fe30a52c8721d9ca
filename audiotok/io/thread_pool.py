"""A thread pool with backpressure, for work that releases the GIL."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import joblib

MAX_THREADS = 8


@contextmanager
def bounded_thread_pool(threads: int | None = None) -> Iterator[Callable[..., None]]:
    """Yield a function `submit(work, *arguments)` that runs `work(*arguments)` in a thread.

    `submit` blocks while all the threads are busy, so that waiting work cannot pile up in memory. The end of the
    `with` block waits for all the work. An exception from `work` is raised by a later `submit`, or at that end.
    By default there is one thread for each core, up to `MAX_THREADS`.
    """
    thread_count = threads or min(joblib.cpu_count(), MAX_THREADS)
    pending: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:

        def submit(work: Callable[..., Any], *arguments: Any) -> None:
            pending.append(pool.submit(work, *arguments))
            if len(pending) > thread_count:
                oldest = pending.popleft()
                oldest.result()

        yield submit
        for future in pending:
            future.result()
