"""Work that lets go of the interpreter, done side by side and never far ahead."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import joblib

MAX_THREADS = 8


@contextmanager
def bounded_thread_pool(threads: int | None = None) -> Iterator[Callable[..., None]]:
    """Give a function that starts `work(*arguments)`, and waits while every thread is busy. Any fault is raised."""
    most = threads or min(joblib.cpu_count(), MAX_THREADS)
    running: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(most) as pool:

        def start(work: Callable[..., Any], *arguments: Any) -> None:
            running.append(pool.submit(work, *arguments))
            if len(running) > most:
                running.popleft().result()

        yield start
        for future in running:
            future.result()
