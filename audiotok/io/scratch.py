"""Temporary files, and a folder that even `kill -9` leaves behind only until the next one is made."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

IN_MEMORY_BYTES, _STEP_BYTES = 64 << 20, 4 << 20
SHARED_MEMORY = "/dev/shm"
_PREFIX = "audiotok-scratch-"
_SECONDS_TO_LOCK = 60  # a younger, empty folder's maker may not have locked it yet


def copy_to_temporary(source: BinaryIO, size: int) -> BinaryIO:
    """A copy of the next `size` bytes: in memory, or if they are many, in a file with no name and no buffer."""
    copy: Any = BytesIO() if size <= IN_MEMORY_BYTES else tempfile.TemporaryFile()  # noqa: SIM115
    while (left := size - copy.tell()) and (step := source.read(min(left, _STEP_BYTES))):
        copy.write(step)
    copy.seek(0)
    unbuffered: BinaryIO = copy if size <= IN_MEMORY_BYTES else copy.detach()
    return unbuffered


@contextmanager
def _held(folder: str | Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def remove_abandoned(parent: str | None = None) -> None:
    for other in Path(parent or tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # in use, or another user's
            if any(other.iterdir()) or other.stat().st_mtime < time.time() - _SECONDS_TO_LOCK:
                with _held(other):
                    shutil.rmtree(other)


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[str]:
    remove_abandoned(parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as folder, _held(folder):
        yield folder
