"""The decoded-audio cache, through which worker processes pass audio so that a clip is read and decoded only once.

The cache is a folder, usually in shared memory. There is one for each partition, which is a slice of the corpus.
It has two kinds of subfolder:

- `files` holds the bytes of audio files, each named by the file's hash.
- `STAGE-RATE` holds raw float32 mono samples for one stage, each named by the clip's hash. A *stage* is one computation
  that runs on every clip, such as a codec.

An *entry* is one file in such a subfolder. No result depends on the cache. When it is full, an entry is simply not
written, and a process that finds no entry reads or decodes the clip again.

The file of an entry that has been read is kept as a *spare*, for a later entry to overwrite. That takes a fifth of the
time that writing to newly allocated memory pages does.

`diskcache` is not used. It creates a new file for every entry, so it cannot reuse spares. It also needs a whole value
or a file to read from, whereas `tee` writes several entries at once while the blocks are still being decoded.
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

FILE_BYTES_SUBFOLDER = "files"
REUSABLE_SIZES = range(64 << 10, 8 << 20)  # The sizes, in bytes, of the files that are worth keeping as spares.
_BYTES_PER_SAMPLE = 4  # float32


@dataclass(frozen=True)
class AudioSpec:
    """The form in which one stage takes its audio: mono, at `rate_hz`, and at most `max_seconds` of each clip."""

    stage: str
    rate_hz: int
    max_seconds: float | None = None

    @property
    def subfolder(self) -> str:
        """The name of the cache's subfolder for this stage's samples."""
        return f"{self.stage}-{self.rate_hz}"


@dataclass
class DecodedAudioCache:
    """One job's view of a partition's cache. A job is one worker's batch of clips."""

    folder: str
    specs: tuple[AudioSpec, ...] = ()  # The later stages, for which `tee` stores samples.
    free_bytes: int = 0  # How much this job may still add to the cache.

    def open_entry(self, subfolder: str, name: str) -> FileIO | None:
        """Open an entry for reading, or return None if it is not cached. The entry stays in the cache."""
        try:
            return FileIO(f"{self.folder}/{subfolder}/{name}")
        except FileNotFoundError:
            return None

    def list_entries(self, subfolder: str) -> list[str]:
        """Return the names of the entries in a subfolder, or an empty list if the subfolder does not exist."""
        try:
            return os.listdir(f"{self.folder}/{subfolder}")
        except FileNotFoundError:
            return []

    def take(self, spec: AudioSpec, clip_hash: str) -> Iterator[Samples] | None:
        """Remove a clip's samples from the cache, and return them as a stream. Return None if they are not cached.

        Only one caller gets each entry, because its file may be overwritten as soon as it has been read.
        """
        path = f"{self.folder}/{spec.subfolder}/{clip_hash}"
        claimed_path = f"{path}-{os.urandom(8).hex()}"
        try:
            os.rename(path, claimed_path)  # A rename is atomic, so only one process can succeed.
        except FileNotFoundError:
            return None
        return self._read_and_recycle(FileIO(claimed_path))

    def _read_and_recycle(self, file: FileIO) -> Iterator[Samples]:
        """Yield the samples in a file, in blocks. Then keep the file as a spare, or delete it."""
        with file:
            status = os.fstat(file.fileno())
            sample_count = status.st_size // _BYTES_PER_SAMPLE
            for start in range(0, sample_count, BLOCK_SAMPLES):
                samples = np.empty(min(sample_count - start, BLOCK_SAMPLES), np.float32)
                if file.readinto(samples.data) != samples.nbytes:
                    raise OSError(f"{file.name} was cut short")
                yield samples
        with suppress(OSError):
            if spare_subfolder := self.spare_subfolder_for(status.st_size):
                os.makedirs(spare_subfolder, exist_ok=True)
                os.rename(file.name, f"{spare_subfolder}/{status.st_ino}")  # The inode number is a unique name.
            else:
                os.unlink(file.name)

    @property
    def spare_folder(self) -> str:
        """The folder of the spare files, which all partitions share."""
        return f"{os.path.dirname(self.folder)}/spare"

    def spare_subfolder_for(self, size: int) -> str | None:
        """Return the folder for spare files within about 10% of `size` bytes, or None if that size is not reused."""
        if size not in REUSABLE_SIZES:
            return None
        size_class = round(4 * math.log2(size))  # There are four classes for each doubling of the size.
        return f"{self.spare_folder}/{size_class}"

    def tee(self, blocks: Iterable[AudioBlock], clip_hash: str) -> Iterator[AudioBlock]:
        """Yield a clip's blocks unchanged, and also cache a resampled copy for each stage in `specs`.

        The copies are kept only if the caller reads the blocks to the end.
        """
        with ExitStack() as stack:
            writers_and_resamplers = []
            for spec in self.specs:
                writer = stack.enter_context(CacheEntryWriter(self, spec.subfolder))
                writers_and_resamplers.append((writer, MonoResampler(spec.rate_hz, spec.max_seconds)))

            for block in blocks:
                for writer, resampler in writers_and_resamplers:
                    if writer.has_room:
                        for samples in resampler.process(block):
                            writer.write(np.ascontiguousarray(samples).data)
                yield block

            for writer, resampler in writers_and_resamplers:
                for samples in resampler.flush():
                    writer.write(samples.data)
                writer.commit(clip_hash)


class CacheEntryWriter:
    """A context manager that writes one cache entry, which appears complete on `commit` or not at all.

    If the entry does not fit, or a write fails, `has_room` becomes False and later writes do nothing. No error is
    raised, since the cache is optional.
    """

    def __init__(self, cache: DecodedAudioCache, subfolder: str) -> None:
        self.has_room = cache.free_bytes > 0
        self._cache = cache
        self._folder = f"{cache.folder}/{subfolder}"
        self._temporary_path = f"{self._folder}/draft-{threading.get_native_id()}"
        self._file: FileIO | None = None  # It is opened by the first write.
        self._size = 0

    def write(self, content: bytes | memoryview) -> None:
        """Append to the entry. If that is not possible, discard the whole entry."""
        content_bytes = memoryview(content).nbytes
        self._size += content_bytes
        fits = self.has_room and self._size <= self._cache.free_bytes
        if not fits:
            self._discard()
            return
        try:
            if self._file is None:
                self._file = self._open_temporary_file(content_bytes)
            is_written = self._file.write(content) == content_bytes
        except OSError:
            is_written = False
        if not is_written:
            self._discard()

    def _open_temporary_file(self, expected_size: int) -> FileIO:
        """Open the file to write to. Reuse a spare file of about `expected_size` bytes if there is one."""
        if spare_subfolder := self._cache.spare_subfolder_for(expected_size):
            # There may be no spare, or another process may take it first.
            with suppress(OSError, StopIteration), os.scandir(spare_subfolder) as spares:
                os.rename(next(spares), self._temporary_path)
        # The file is not truncated here, since that would free a spare's memory pages.
        return FileIO(os.open(self._temporary_path, os.O_WRONLY | os.O_CREAT, 0o600), "w")

    def commit(self, name: str) -> None:
        """Put the entry in the cache under `name`, unless it was discarded."""
        if self._file is None:
            return
        with suppress(OSError):
            self._file.truncate()  # A reused spare may be longer than this entry.
            os.rename(self._temporary_path, f"{self._folder}/{name}")
            self._cache.free_bytes -= self._size
            self._file.close()
            self._file = None

    def _discard(self) -> None:
        """Delete whatever was written and not committed, and ignore later writes."""
        self.has_room = False
        if self._file is not None:
            self._file.close()
            self._file = None
            with suppress(OSError):
                os.unlink(self._temporary_path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        """Delete the entry's temporary file, unless the entry was committed."""
        self._discard()
