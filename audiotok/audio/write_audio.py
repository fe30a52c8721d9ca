"""Write mono sound in 16 bits."""

import os
from collections.abc import Callable, Iterable
from typing import BinaryIO

import numpy as np
import soundfile

from audiotok.audio.chunking import Samples
from audiotok.io import files


class _GuardedFile:
    """A file for libsndfile to write to, which keeps the first error.

    libsndfile calls these methods from C, where an exception is printed and then lost. And it ignores a failed write
    of a FLAC's last frame.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: BaseException | None = None

    def _call(self, method: Callable[..., int], *arguments: object) -> int:
        if self._error is None:
            try:
                return method(*arguments)
            except BaseException as error:  # noqa: BLE001  `raise_if_failed` raises it
                self._error = error
        return 0

    def write(self, content: bytes) -> int:
        self._call(self._file.write, content)
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._call(self._file.seek, offset, whence)

    def tell(self) -> int:
        return self._call(self._file.tell)

    def raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error


def write_pcm16(file: BinaryIO, blocks: Iterable[Samples], rate_hz: int, format: str) -> None:
    """Samples that came from 16 bits go back to the very same."""
    guarded = _GuardedFile(file)
    try:
        with soundfile.SoundFile(guarded, "w", rate_hz, 1, "PCM_16", format=format.upper()) as sound:
            for samples in blocks:
                sound.write(np.rint(samples * 32_768).clip(-32_768, 32_767).astype(np.int16))
                guarded.raise_if_failed()
    finally:
        guarded.raise_if_failed()


def write_wav(path: str | os.PathLike[str], samples: Samples, rate_hz: int) -> None:
    with files.atomic_write(files.absolute(path)) as file:
        write_pcm16(file, [samples], rate_hz, "wav")
