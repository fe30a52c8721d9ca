"""Whisper's log-mel features, [frames, bands]."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np

from audiotok.audio.chunking import Samples, rechunk
from audiotok.audio.spectra import centred_magnitudes, hann_window, mel_bands

WHISPER_RATE_HZ, WHISPER_N_FFT, WHISPER_HOP = 16_000, 400, 160
POWER_FLOOR = 1e-10


class WhisperFeatures:
    """They are floored at 80 dB under the whole clip's peak, so they wait in a file until the clip has ended."""

    def __init__(self, file: tempfile.SpooledTemporaryFile[bytes], blocks: Iterable[Samples], bands: int) -> None:
        self._file, self._bands = file, bands
        filters = mel_bands(WHISPER_RATE_HZ, WHISPER_N_FFT, bands, 0, WHISPER_RATE_HZ / 2)
        pieces = rechunk(blocks, 256 * WHISPER_HOP)
        first = next(pieces)
        a_frame_at_least = chain([np.pad(first, (0, max(WHISPER_HOP - len(first), 0)))], pieces)
        peaks = []
        for spectra in centred_magnitudes(a_frame_at_least, hann_window(WHISPER_N_FFT, WHISPER_N_FFT), WHISPER_HOP):
            logs = np.log10((filters @ np.square(spectra).T).clip(min=POWER_FLOOR)).T
            file.write(logs.tobytes())
            peaks += [logs[:-1].max(initial=-np.inf), logs[-1].max()]
        self._floor = max(peaks[:-1]) - 8  # Whisper drops the last frame
        self.frames = file.tell() // (4 * bands) - 1

    def between(self, start: int, end: int) -> Samples:
        self._file.seek(start * self._bands * 4)
        logs = np.frombuffer(self._file.read((end - start) * self._bands * 4), np.float32).reshape(-1, self._bands)
        return np.asarray((logs.clip(min=self._floor) + 4) / 4, np.float32)


@contextmanager
def whisper_features(blocks: Iterable[Samples], bands: int) -> Iterator[WhisperFeatures]:
    with tempfile.SpooledTemporaryFile(8 << 20) as file:
        yield WhisperFeatures(file, blocks, bands)
