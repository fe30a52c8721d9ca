"""Compute Whisper's log-mel features for a clip of any length, with bounded memory."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np

from audiotok.audio.chunking import Samples, rechunk
from audiotok.audio.spectra import centred_magnitudes, hann_window, mel_bands

WHISPER_RATE_HZ = 16_000
WHISPER_N_FFT = 400
WHISPER_HOP = 160
POWER_FLOOR = 1e-10

_DYNAMIC_RANGE = 8  # In log10 of power, so this is 80 dB.
_BYTES_PER_VALUE = 4  # float32
_MAX_IN_MEMORY_BYTES = 8 << 20


class WhisperFeatures:
    """One clip's log-mel features. `frames` is their length, and `between` reads a range of them.

    Whisper floors the features at 80 dB below the peak of the whole clip. That peak is known only at the clip's end,
    so the features are first written to `file`, and the floor is applied when they are read.
    """

    def __init__(self, file: tempfile.SpooledTemporaryFile[bytes], blocks: Iterable[Samples], bands: int) -> None:
        """Compute the log-mel frames of a mono stream, write them to `file`, and work out the floor."""
        self._file = file
        self._bands = bands
        self._frame_bytes = bands * _BYTES_PER_VALUE

        # Whisper drops the clip's last frame, so that frame must not count for the peak. Each chunk therefore adds two
        # peaks to this list: that of all its frames but the last, and that of its last frame.
        peaks = []
        for log_mel in _log_mel_chunks(blocks, bands):
            file.write(log_mel.tobytes())
            peaks.append(log_mel[:-1].max(initial=-np.inf))
            peaks.append(log_mel[-1].max())
        self._floor = max(peaks[:-1]) - _DYNAMIC_RANGE
        self.frames = file.tell() // self._frame_bytes - 1  # Without the last frame.

    def between(self, start: int, end: int) -> Samples:
        """Return the frames from `start` up to `end`, floored and scaled as Whisper expects: [frames, bands]."""
        self._file.seek(start * self._frame_bytes)
        content = self._file.read((end - start) * self._frame_bytes)
        log_mel = np.frombuffer(content, np.float32).reshape(-1, self._bands)
        # `(x + 4) / 4` is Whisper's own scaling, which brings the values to about -1 to 1.
        return np.asarray((log_mel.clip(min=self._floor) + 4) / 4, np.float32)


def _log_mel_chunks(blocks: Iterable[Samples], bands: int) -> Iterator[Samples]:
    """Yield the log10 of a stream's mel power spectrogram, in chunks of [frames, bands]."""
    chunks = rechunk(blocks, 256 * WHISPER_HOP)
    first_chunk = next(chunks)
    # Pad a clip that is shorter than one hop, so that a frame remains after the last one is dropped.
    first_chunk = np.pad(first_chunk, (0, max(WHISPER_HOP - len(first_chunk), 0)))

    mel_filters = mel_bands(WHISPER_RATE_HZ, WHISPER_N_FFT, bands, 0, WHISPER_RATE_HZ / 2)
    window = hann_window(WHISPER_N_FFT, WHISPER_N_FFT)
    for spectra in centred_magnitudes(chain([first_chunk], chunks), window, WHISPER_HOP):
        mel_power = mel_filters @ np.square(spectra).T
        yield np.log10(mel_power.clip(min=POWER_FLOOR)).T


@contextmanager
def whisper_features(blocks: Iterable[Samples], bands: int) -> Iterator[WhisperFeatures]:
    """Compute the features of a mono stream at `WHISPER_RATE_HZ`. They can be read until the `with` block ends."""
    with tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES) as file:
        yield WhisperFeatures(file, blocks, bands)
