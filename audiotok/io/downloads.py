"""Users' remote files, through a cache of bounded size that all of a machine's processes share.

The cache has two halves. When the new one is full, the old one is dropped and the new one takes its place. So the
latest half of the limit is always there, and nothing has to scan millions of files for the oldest.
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


def cache_limit_bytes() -> int:
    given = os.environ.get("AUDIOTOK_CACHE_GB") or DEFAULT_CACHE_GB
    try:
        return int(float(given) * 1e9)
    except (OverflowError, ValueError):
        raise AudiotokError(f"AUDIOTOK_CACHE_GB should be a number of gigabytes, not '{given}'.") from None


def _folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "audiotok")
    folder = Path(os.environ.get("AUDIOTOK_CACHE") or usual).expanduser() / "audiotok-downloads"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def _admit(folder: Path, path: Path, key: str) -> None:
    with _locked(folder / "used") as used:  # a sparse file, whose length counts the new half's KiB
        kib = os.path.getsize(path) // 1024 + 4
        if (total := os.fstat(used.fileno()).st_size + kib) * 1024 > cache_limit_bytes() / 2:
            shutil.rmtree(folder / "old", ignore_errors=True)
            with suppress(FileNotFoundError):
                (folder / "new").rename(folder / "old")
            total = kib
        used.truncate(total)
        (folder / "new").mkdir(exist_ok=True)
        path.rename(folder / "new" / key)


def open_cached(uri: str, stamp: files.FileStat | None = None) -> BufferedReader:
    """Open a file, local or not. With its stamp from a listing, a file that is in the cache costs no request."""
    if not files.is_remote(uri):
        return open(uri, "rb")
    stamp = stamp or files.stat(uri)
    folder, key = _folder(), digest_of(uri, stamp)
    with _locked(folder / f"lock-{key[:2]}"):  # whoever wants the same file waits for this download
        for half in ("new", "old"):
            with suppress(FileNotFoundError):
                if (folder / half / key).stat().st_size == stamp[0]:  # or else it was cut
                    return (folder / half / key).open("rb")
        draft = folder / f"draft-{key[:2]}"
        try:
            try:
                files.filesystem(uri).get_file(uri, str(draft))
            finally:
                files.check_unchanged(uri, stamp)
            file = draft.open("rb")
            os.fsync(file.fileno())
            _admit(folder, draft, key)
        finally:
            draft.unlink(missing_ok=True)
        return file


@contextmanager
def local_copy(uri: str, stamp: files.FileStat | None = None) -> Iterator[str]:
    if not files.is_remote(uri):
        yield uri
        return
    with open_cached(uri, stamp) as file:
        yield f"/dev/fd/{file.fileno()}"  # good even after the cache has dropped the file
