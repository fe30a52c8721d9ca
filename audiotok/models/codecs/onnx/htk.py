"""Log-mel features on the HTK mel scale, which an ONNX speech tokenizer can take in place of Whisper's features."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pydantic import BaseModel, PositiveInt

from audiotok.audio.chunking import Samples
from audiotok.audio.whisper_features import POWER_FLOOR


class HtkFrontend(BaseModel):
    """The feature extraction that some wrappers of CosyVoice on the hub use. The fields are their config.json keys.

    CosyVoice was not trained on these features, in which 21 of the 128 bands are empty. Use them only to match tokens
    that such a wrapper has already made.
    """

    audio_sample_rate: PositiveInt = 16_000
    n_fft: PositiveInt = 400
    win_length: PositiveInt = 400
    hop_length: PositiveInt = 160

    def resampled(self, samples: Samples, rate_hz: int) -> Samples:
        """Resample a whole clip from `rate_hz` to `audio_sample_rate` by linear interpolation, as the wrappers do."""
        if rate_hz == self.audio_sample_rate:
            return samples
        new_length = max(round(len(samples) * self.audio_sample_rate / rate_hz), 1)
        positions = np.linspace(0, len(samples) - 1, new_length)
        return np.interp(positions, np.arange(len(samples)), samples).astype(np.float32)

    def features(self, samples: Samples, bands: int) -> Samples:
        """Return the log-mel features [frames, bands] of a clip. A clip shorter than one window is padded."""
        padding = max(self.win_length - len(samples), 0)
        samples = np.pad(samples, (0, padding))
        frames = sliding_window_view(samples, self.win_length)[:: self.hop_length]
        power = np.abs(np.fft.rfft(frames * np.hanning(self.win_length), self.n_fft)) ** 2
        mel_power = power @ self._mel_filters(bands)
        return np.asarray(np.log(mel_power.clip(min=POWER_FLOOR)), np.float32)

    def _mel_filters(self, bands: int) -> NDArray[np.float64]:
        """Return triangular filters [FFT bins, bands], whose corners are rounded down to whole bins."""
        rate_hz = self.audio_sample_rate
        # On the HTK scale, mel = 2595 * log10(1 + hz / 700).
        max_mel = 2595 * np.log10(1 + rate_hz / 2 / 700)
        corners_mel = np.linspace(0, max_mel, bands + 2)
        corners_hz = 700 * (10 ** (corners_mel / 2595) - 1)
        corner_bins = np.floor((self.n_fft + 1) * corners_hz / rate_hz)
        left, centre, right = corner_bins[:-2], corner_bins[1:-1], corner_bins[2:]
        bins = np.arange(self.n_fft // 2 + 1)[:, None]
        rising = (bins - left) / (centre - left).clip(min=1)
        falling = (right - bins) / (right - centre).clip(min=1)
        filters: NDArray[np.float64] = np.where(bins < centre, rising, falling).clip(min=0)
        return filters
