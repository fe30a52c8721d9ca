"""Write mono audio as a 16-bit file, such as a WAV or a FLAC."""

import os
from collections.abc import Callable, Iterable
from typing import BinaryIO

import numpy as np
import soundfile

from audiotok.audio.chunking import Samples
from audiotok.io import files

_INT16_SCALE = 32_768


class _ErrorRecordingFile:
    """A wrapper for a file that libsndfile writes to. It records the first error, for `raise_if_failed` to raise.

    Without it, errors such as a full disk would be lost. libsndfile calls these methods from C, where an exception is
    only printed. It also ignores a failed write of a FLAC's last frame.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: BaseException | None = None

    def _call(self, method: Callable[..., int], *arguments: object) -> int:
        """Call one of the file's methods, and record any error. After an error, do nothing and return 0."""
        if self._error is None:
            try:
                return method(*arguments)
            except BaseException as error:  # noqa: BLE001  `raise_if_failed` raises it.
                self._error = error
        return 0

    def write(self, content: bytes) -> int:
        """Write to the file. Always report success, because `raise_if_failed` raises any error later."""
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
    """Write a stream of mono float samples to an open file, as 16-bit audio in a format such as "wav" or "flac".

    Samples that were decoded from 16-bit audio are written back as exactly the same integers.
    """
    output = _ErrorRecordingFile(file)
    try:
        with soundfile.SoundFile(output, "w", rate_hz, 1, "PCM_16", format=format.upper()) as sound_file:
            for samples in blocks:
                pcm = np.rint(samples * _INT16_SCALE).clip(-_INT16_SCALE, _INT16_SCALE - 1).astype(np.int16)
                sound_file.write(pcm)
                output.raise_if_failed()
    finally:
        output.raise_if_failed()


def write_wav(path: str | os.PathLike[str], samples: Samples, rate_hz: int) -> None:
    """Write mono samples as a 16-bit WAV file to a local path or a URL."""
    with files.atomic_write(files.absolute(path)) as file:
        write_pcm16(file, [samples], rate_hz, "wav")
