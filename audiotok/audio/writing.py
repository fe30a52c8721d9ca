"""Write mono sound in 16 bits."""

import os
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
import soundfile

from audiotok.audio.pieces import Samples
from audiotok.io import files


def write_sound(file: BinaryIO, blocks: Iterable[Samples], rate_hz: int, format: str) -> None:
    """Samples that came from 16 bits go back to the very same."""
    with soundfile.SoundFile(file, "w", rate_hz, 1, "PCM_16", format=format.upper()) as sound:
        for samples in blocks:
            sound.write(np.rint(samples * 32_768).clip(-32_768, 32_767).astype(np.int16))


def write_wav(path: str | os.PathLike[str], samples: Samples, rate_hz: int) -> None:
    with files.writing(files.absolute(path)) as file:
        write_sound(file, [samples], rate_hz, "wav")
