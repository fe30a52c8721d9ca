"""The other features that an ONNX speech tokenizer may take, [frames, bands]."""

import numpy as np
from pydantic import BaseModel, PositiveInt

from audiotok.audio.chunking import Samples
from audiotok.audio.whisper_features import POWER_FLOOR


class HtkFrontend(BaseModel):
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
