"""Make temporary files, and temporary *scratch* folders that are cleaned up even after `kill -9`.

A process holds a lock on its scratch folder, and the system releases the lock when the process dies. Whoever makes
the next scratch folder deletes the ones that nobody has locked.

`filelock` is not used, because it needs a lock file and cannot lock a folder. audiotok 0.1 locks the folder itself,
so it would delete the scratch folder of a running process that had locked only a file.
"""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, cast

IN_MEMORY_BYTES = 64 << 20  # A temporary copy of up to this size is kept in memory.
SHARED_MEMORY = "/dev/shm"
_COPY_BLOCK_BYTES = 4 << 20
_FOLDER_PREFIX = "audiotok-scratch-"
_SECONDS_TO_LOCK = 60  # An empty folder that is younger than this may be about to be locked by its creator.


def copy_to_temporary(source: BinaryIO, size: int) -> BinaryIO:
    """Copy the next `size` bytes of `source`, or fewer if it ends first. Return the copy, positioned at its start.

    A small copy is a BytesIO. A large one is a temporary file with no name and no buffer.
    """
    if size <= IN_MEMORY_BYTES:
        in_memory = BytesIO()
        _copy_and_rewind(source, in_memory, size)
        return in_memory
    on_disk = tempfile.TemporaryFile()  # noqa: SIM115  The caller closes it.
    _copy_and_rewind(source, on_disk, size)
    return cast(BinaryIO, on_disk.detach())  # `detach` removes the buffer, and returns the raw file.


def _copy_and_rewind(source: BinaryIO, destination: BinaryIO, size: int) -> None:
    """Copy up to `size` bytes from the current position of `source`, and then seek `destination` to its start."""
    remaining = size
    while remaining:
        block = source.read(min(remaining, _COPY_BLOCK_BYTES))
        if not block:
            break
        destination.write(block)
        remaining -= len(block)
    destination.seek(0)


@contextmanager
def _lock_folder(folder: str | Path) -> Iterator[None]:
    """Hold an exclusive lock on a folder. Raise OSError at once if someone else holds it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def remove_abandoned(parent: str | None = None) -> None:
    """Delete the scratch folders that dead processes left in `parent`, by default the system's temporary folder.

    A folder counts as abandoned if its lock can be taken. A new, empty folder is skipped, because its creator may be
    just about to lock it.
    """
    for folder in Path(parent or tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*"):
        with suppress(OSError):  # The folder is in use, or belongs to another user.
            is_empty = not any(folder.iterdir())
            if is_empty and folder.stat().st_mtime >= time.time() - _SECONDS_TO_LOCK:
                continue
            with _lock_folder(folder):
                shutil.rmtree(folder)


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[str]:
    """Yield the path of a new, locked temporary folder, which is deleted when the `with` block ends.

    This first deletes the scratch folders that dead processes left in `parent`.
    """
    remove_abandoned(parent)
    with tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX, dir=parent) as folder, _lock_folder(folder):
        yield folder
