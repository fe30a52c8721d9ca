"""Measure how long an activity was going on in at least one thread."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """A clock that runs while any thread is inside a `running()` block. Time in overlapping blocks counts once."""

    def __init__(self) -> None:
        self._total_seconds = 0.0
        self._last_update_time = 0.0
        self._active_blocks = 0
        self._lock = threading.Lock()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the clock running until the block ends."""
        self._update(active_blocks_change=1)
        try:
            yield
        finally:
            self._update(active_blocks_change=-1)

    def seconds(self) -> float:
        """Return the total so far, including the time in blocks that have not yet ended."""
        return self._update(active_blocks_change=0)

    def _update(self, active_blocks_change: int) -> float:
        """Bring the total up to date, adjust the count of active blocks, and return the total."""
        with self._lock:
            now = time.perf_counter()
            if self._active_blocks:
                self._total_seconds += now - self._last_update_time
            self._last_update_time = now
            self._active_blocks += active_blocks_change
            return self._total_seconds
