"""The dMel codec (Bai et al., "dMel: Speech Tokenization made Simple"), which needs no weights.

Each band of a log-mel spectrogram is one codebook, and a token is that band's value rounded to one of 16 levels.
"""

from collections.abc import Iterable

import numpy as np

from audiotok.audio.chunking import Samples
from audiotok.audio.spectra import centred_magnitudes, griffin_lim, hann_window, mel_bands
from audiotok.models.codecs.base import ClipByClip, CodecSettings, Geometry, Tokens

RATE_HZ = 16_000
N_FFT = 1024
WINDOW_SAMPLES = 800
HOP_SAMPLES = 400
BANDS = 80
LOW_HZ = 80
HIGH_HZ = 7600
MAGNITUDE_FLOOR = 1e-5

# The levels are evenly spaced values of log10(band magnitude).
LEVELS = 16
MIN_LOG_MEL = -7
MAX_LOG_MEL = 2
LEVEL_STEP = (MAX_LOG_MEL - MIN_LOG_MEL) / (LEVELS - 1)


class DMel(ClipByClip):
    """The built-in dMel codec. N samples give 1 + N // 400 frames."""

    kind = "dmel"
    revision = 1

    def __init__(self, settings: CodecSettings) -> None:
        self.geometry = Geometry(RATE_HZ, HOP_SAMPLES, (LEVELS,) * BANDS).first(settings.codebooks)
        self._window = hann_window(WINDOW_SAMPLES, N_FFT)
        all_filters = mel_bands(RATE_HZ, N_FFT, BANDS, LOW_HZ, HIGH_HZ)
        self._mel_filters = all_filters[: self.geometry.codebooks]  # a sparse matrix, [bands, FFT bins]

    def _encode(self, blocks: Iterable[Samples]) -> Tokens:
        """Compute the clip's log-mel spectrogram, and round each value to a level. Return tokens [frames, bands]."""
        token_chunks = []
        for magnitudes in centred_magnitudes(blocks, self._window, HOP_SAMPLES):  # each [frames, FFT bins]
            log_mel = np.log10(self._mel_filters @ magnitudes.clip(min=MAGNITUDE_FLOOR).T)  # [bands, frames]
            levels = (log_mel - MIN_LOG_MEL) / LEVEL_STEP
            tokens = levels.T.round().clip(0, LEVELS - 1)
            token_chunks.append(np.ascontiguousarray(tokens, np.int32))
        return np.concatenate(token_chunks)

    def _decode(self, tokens: Tokens) -> Samples:
        """Estimate the magnitude spectrogram by a pseudo-inverse of the mel filters, and its phase by Griffin-Lim."""
        mel = 10 ** (tokens * LEVEL_STEP + MIN_LOG_MEL)  # [frames, bands]
        magnitudes = mel @ np.linalg.pinv(self._mel_filters.toarray()).T
        return griffin_lim(magnitudes.clip(min=0), self._window, HOP_SAMPLES)
