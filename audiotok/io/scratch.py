"""A temporary folder that even `kill -9` leaves behind only until the next one is made."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "audiotok-scratch-"
_SECONDS_TO_LOCK = 60  # a younger folder's maker may not have locked it yet


@contextmanager
def _held(folder: str | Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def scratch_folder() -> Iterator[str]:
    for other in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # in use, or another user's
            if other.stat().st_mtime < time.time() - _SECONDS_TO_LOCK:
                with _held(other):
                    shutil.rmtree(other)
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder, _held(folder):
        yield folder
