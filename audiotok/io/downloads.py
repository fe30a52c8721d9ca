"""Read users' remote files through a download cache of bounded size, which all processes on a machine share.

The cache has two halves, the folders `new` and `old`. Downloads go into `new`. When that reaches half of the size
limit, `old` is deleted and `new` is renamed to `old`. So the most recent half of the limit is always cached, and
nothing has to scan millions of files to find the oldest.

`diskcache` is not used. It cannot adopt a downloaded file by renaming it, so it would copy every download. It evicts
a fixed number of entries for each write, whatever their size, so one large file can leave it far over its limit. And
its SQLite index does not work on a network file system, where home folders often are.

`filelock` is not used either. It waits by polling, every 50 ms by default, while `flock` wakes a waiter at once. Every
download takes the lock on the size counter, so those delays would add up over many small files.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.digests import digest_of

DEFAULT_CACHE_GB = 20
_FILE_OVERHEAD_KIB = 4  # A file takes up to one disk block more than its size.


def cache_limit_bytes() -> int:
    """Return the cache's size limit, which the environment variable AUDIOTOK_CACHE_GB can set."""
    gigabytes = os.environ.get("AUDIOTOK_CACHE_GB") or DEFAULT_CACHE_GB
    try:
        return int(float(gigabytes) * 1e9)
    except (OverflowError, ValueError):
        raise AudiotokError(f"AUDIOTOK_CACHE_GB should be a number of gigabytes, not '{gigabytes}'.") from None


def open_cached(uri: str, stat: files.FileStat | None = None) -> BufferedReader:
    """Open a local file, or the cached copy of a remote file, which is downloaded first if necessary.

    `stat` is the file's size and etag. If the caller has it from a listing, a cached file costs no request at all.
    """
    if not files.is_remote(uri):
        return open(uri, "rb")
    stat = stat or files.stat(uri)
    size, _ = stat
    cache = _cache_folder()
    cached_name = digest_of(uri, stat)  # A hash in hex, so a file that has changed gets a new name.
    # Two hex digits select one of 256 locks. Another process that wants this file waits here, and then finds it cached.
    lock_id = cached_name[:2]
    with _open_locked(cache / f"lock-{lock_id}"):
        for half in ("new", "old"):
            cached_path = cache / half / cached_name
            with suppress(FileNotFoundError):
                if cached_path.stat().st_size == size:  # A copy of another size was cut short.
                    return cached_path.open("rb")

        partial_path = cache / f"draft-{lock_id}"
        try:
            _download(uri, stat, partial_path)
            file = partial_path.open("rb")
            os.fsync(file.fileno())
            _move_into_cache(cache, partial_path, cached_name)
        finally:
            partial_path.unlink(missing_ok=True)
        return file


@contextmanager
def local_copy(uri: str, stat: files.FileStat | None = None) -> Iterator[str]:
    """Yield a local path at which a local or remote file can be read until the `with` block ends."""
    if not files.is_remote(uri):
        yield uri
        return
    with open_cached(uri, stat) as file:
        yield f"/dev/fd/{file.fileno()}"  # This path still works if the cache deletes the file meanwhile.


def _cache_folder() -> Path:
    """Return the cache's folder, and create it if necessary."""
    default_root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "audiotok")
    root = Path(os.environ.get("AUDIOTOK_CACHE") or default_root).expanduser()
    folder = root / "audiotok-downloads"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@contextmanager
def _open_locked(path: Path) -> Iterator[BinaryIO]:
    """Open or create a file, and wait for an exclusive lock on it. The lock ends with the `with` block."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def _download(uri: str, stat: files.FileStat, destination: Path) -> None:
    """Download a file. Raise FileChanged if it no longer matches `stat`, even if the download itself failed."""
    try:
        files.filesystem(uri).get_file(uri, str(destination))
    finally:
        files.check_unchanged(uri, stat)


def _move_into_cache(cache: Path, downloaded: Path, cached_name: str) -> None:
    """Move a downloaded file into the cache's `new` folder.

    If that would take `new` over half of the size limit, first delete `old` and rename `new` to `old`.
    """
    # The file `used` stores one number as its own length: a length of N bytes means that `new` holds N KiB.
    # So `fstat` reads the number, and `truncate` sets it.
    with _open_locked(cache / "used") as counter:
        file_kib = os.path.getsize(downloaded) // 1024 + _FILE_OVERHEAD_KIB
        used_kib = os.fstat(counter.fileno()).st_size + file_kib
        if used_kib * 1024 > cache_limit_bytes() / 2:
            shutil.rmtree(cache / "old", ignore_errors=True)
            with suppress(FileNotFoundError):
                (cache / "new").rename(cache / "old")
            used_kib = file_kib
        counter.truncate(used_kib)
        (cache / "new").mkdir(exist_ok=True)
        downloaded.rename(cache / "new" / cached_name)
