"""What one worker has read or decoded, left in shared memory for the next, so that it is not done twice.

A file's bytes go by their digest, and a clip's samples by its content. Nothing depends on it: what finds no room is not
left, and whoever finds nothing reads or decodes the clip itself.
"""

import math
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import FileIO
from typing import Self

import numpy as np

from audiotok.audio.blocks import BLOCK_SAMPLES, AudioBlock, MonoResampler
from audiotok.audio.chunking import Samples

FILE_BYTES_SUBFOLDER = "files"  # the shelf for bytes
REUSABLE_SIZES = range(64 << 10, 8 << 20)  # the sizes that are worth writing over


@dataclass(frozen=True)
class AudioSpec:
    """The form in which a stage takes its audio."""

    stage: str
    rate_hz: int
    max_seconds: float | None = None

    @property
    def subfolder(self) -> str:
        return f"{self.stage}-{self.rate_hz}"


@dataclass
class DecodedAudioCache:
    """One job's access to a partition's."""

    folder: str
    specs: tuple[AudioSpec, ...] = ()  # of the stages to come
    free_bytes: int = 0  # bytes that this job may still leave

    def open_entry(self, shelf: str, name: str) -> FileIO | None:
        try:
            return FileIO(f"{self.folder}/{shelf}/{name}")
        except FileNotFoundError:
            return None

    def list_entries(self, shelf: str) -> list[str]:
        try:
            return os.listdir(f"{self.folder}/{shelf}")
        except FileNotFoundError:
            return []

    def take(self, want: AudioSpec, content: str) -> Iterator[Samples] | None:
        """They are the taker's alone, since once they are read their file is written over."""
        path = f"{self.folder}/{want.subfolder}/{content}"
        try:
            os.rename(path, own := f"{path}-{os.urandom(8).hex()}")
        except FileNotFoundError:
            return None
        return self._samples(FileIO(own))

    def _samples(self, file: FileIO) -> Iterator[Samples]:
        with file:
            about = os.fstat(file.fileno())
            for start in range(0, count := about.st_size // 4, BLOCK_SAMPLES):
                samples = np.empty(min(count - start, BLOCK_SAMPLES), np.float32)
                if file.readinto(samples.data) != samples.nbytes:
                    raise OSError(f"{file.name} was cut short")
                yield samples
        with suppress(OSError):
            if shelf := self.spares_of(about.st_size):
                os.makedirs(shelf, exist_ok=True)
                os.rename(file.name, f"{shelf}/{about.st_ino}")
            else:
                os.unlink(file.name)

    @property
    def spare_folder(self) -> str:
        """Writing over a spare file takes a fifth of the time that fresh pages do. All partitions share them."""
        return f"{os.path.dirname(self.folder)}/spare"

    def spares_of(self, size: int) -> str | None:
        """The shelf of those within a tenth or so of a size."""
        return f"{self.spare_folder}/{round(4 * math.log2(size))}" if size in REUSABLE_SIZES else None

    def tee(self, blocks: Iterable[AudioBlock], content: str) -> Iterator[AudioBlock]:
        """Give the same blocks. If they come to their end, the clip is left for every stage that wants it."""
        with ExitStack() as stack:
            drafts = [
                (stack.enter_context(CacheEntryWriter(self, it.subfolder)), MonoResampler(it.rate_hz, it.max_seconds))
                for it in self.specs
            ]
            for block in blocks:
                for draft, resampler in drafts:
                    for samples in resampler.take(block) if draft.has_room else ():
                        draft.write(np.ascontiguousarray(samples).data)
                yield block
            for draft, resampler in drafts:
                for samples in resampler.end():
                    draft.write(samples.data)
                draft.commit(content)


class CacheEntryWriter:
    """A file that is left whole or not at all. Where there is no room, writing to it does nothing."""

    def __init__(self, stash: DecodedAudioCache, shelf: str) -> None:
        self.has_room = stash.free_bytes > 0
        self._stash, self._shelf = stash, f"{stash.folder}/{shelf}"
        self._path = f"{self._shelf}/draft-{threading.get_native_id()}"
        self._file: FileIO | None = None
        self._size = 0

    def write(self, content: bytes | memoryview) -> None:
        self._size += (size := memoryview(content).nbytes)
        with suppress(OSError):
            if self.has_room and self._size <= self._stash.free_bytes:
                self._file = self._file or self._opened(size)
                if self._file.write(content) == size:
                    return
        self._discard()

    def _opened(self, size: int) -> FileIO:
        if shelf := self._stash.spares_of(size):
            with suppress(OSError, StopIteration), os.scandir(shelf) as spares:
                os.rename(next(spares), self._path)
        return FileIO(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "w")

    def commit(self, name: str) -> None:
        if self._file:
            with suppress(OSError):
                self._file.truncate()
                os.rename(self._path, f"{self._shelf}/{name}")
                self._stash.free_bytes -= self._size
                self._file.close()
                self._file = None

    def _discard(self) -> None:
        self.has_room = False
        if self._file:
            self._file.close()
            self._file = None
            with suppress(OSError):
                os.unlink(self._path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._discard()
