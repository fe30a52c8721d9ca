"""The time during which something was going on in any thread."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = self._since = 0.0
        self._running = 0
        self._lock = threading.Lock()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._change(1)
        try:
            yield
        finally:
            self._change(-1)

    def seconds(self) -> float:
        return self._change(0)

    def _change(self, by: int) -> float:
        with self._lock:
            now = time.perf_counter()
            self._seconds += (now - self._since) * bool(self._running)
            self._since, self._running = now, self._running + by
            return self._seconds
