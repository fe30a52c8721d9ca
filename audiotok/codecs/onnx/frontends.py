"""The features that an ONNX speech tokenizer takes, [frames, bands]."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np
from pydantic import BaseModel, PositiveInt

from audiotok.audio.pieces import Samples, in_pieces
from audiotok.audio.spectra import centred_magnitudes, hann_window, mel_bands

WHISPER_RATE_HZ, WHISPER_N_FFT, WHISPER_HOP = 16_000, 400, 160
POWER_FLOOR = 1e-10


class WhisperFeatures:
    """They are floored at 80 dB under the whole clip's peak, so they wait in a file until the clip has ended."""

    def __init__(self, file: tempfile.SpooledTemporaryFile[bytes], blocks: Iterable[Samples], bands: int) -> None:
        self._file, self._bands = file, bands
        filters = mel_bands(WHISPER_RATE_HZ, WHISPER_N_FFT, bands, 0, WHISPER_RATE_HZ / 2)
        pieces = in_pieces(blocks, 256 * WHISPER_HOP)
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


class Htk(BaseModel):
    """The front end of some wrappers on the hub, with the keys of their config.json.

    It is not what a CosyVoice model was trained on (21 of 128 bands are empty): it is for matching old tokens.
    """

    audio_sample_rate: PositiveInt = 16_000
    n_fft: PositiveInt = 400
    win_length: PositiveInt = 400
    hop_length: PositiveInt = 160

    def resampled(self, samples: Samples, rate_hz: int) -> Samples:
        if rate_hz == self.audio_sample_rate:
            return samples
        places = np.linspace(0, len(samples) - 1, max(round(len(samples) * self.audio_sample_rate / rate_hz), 1))
        return np.interp(places, np.arange(len(samples)), samples).astype(np.float32)

    def features(self, samples: Samples, bands: int) -> Samples:
        rate_hz = self.audio_sample_rate
        edges_hz = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + rate_hz / 2 / 700), bands + 2) / 2595) - 1)
        edges = np.floor((self.n_fft + 1) * edges_hz / rate_hz)
        left, centre, right, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(self.n_fft // 2 + 1)[:, None]
        rising, falling = (bins - left) / (centre - left).clip(min=1), (right - bins) / (right - centre).clip(min=1)
        filters = np.where(bins < centre, rising, falling).clip(min=0)  # [bins, bands]
        samples = np.pad(samples, (0, max(self.win_length - len(samples), 0)))
        frames = np.lib.stride_tricks.sliding_window_view(samples, self.win_length)[:: self.hop_length]
        power = np.abs(np.fft.rfft(frames * np.hanning(self.win_length), self.n_fft)) ** 2
        return np.asarray(np.log((power @ filters).clip(min=POWER_FLOOR)), np.float32)
