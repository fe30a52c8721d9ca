"""dMel (Bai et al., "dMel: Speech Tokenization made Simple"): each log-mel band rounded to one of 16 levels."""

from collections.abc import Iterable

import numpy as np

from audiotok.audio.chunking import Samples
from audiotok.audio.spectra import centred_magnitudes, griffin_lim, hann_window, mel_bands
from audiotok.models.codecs.base import ClipByClip, CodecSettings, Geometry, Tokens

RATE_HZ = 16_000
N_FFT = 1024
WINDOW_SAMPLES = 800
HOP_SAMPLES = 400
BANDS, LOW_HZ, HIGH_HZ = 80, 80, 7600
LEVELS, MIN_LOG_MEL, MAX_LOG_MEL = 16, -7, 2  # of log10(band)
LEVEL_STEP = (MAX_LOG_MEL - MIN_LOG_MEL) / (LEVELS - 1)
MAGNITUDE_FLOOR = 1e-5


class DMel(ClipByClip):
    """Needs no weights. N samples give 1 + N // 400 frames."""

    kind = "dmel"
    revision = 1

    def __init__(self, settings: CodecSettings) -> None:
        self.geometry = Geometry(RATE_HZ, HOP_SAMPLES, (LEVELS,) * BANDS).first(settings.codebooks)
        self._window = hann_window(WINDOW_SAMPLES, N_FFT)
        self._bands = mel_bands(RATE_HZ, N_FFT, BANDS, LOW_HZ, HIGH_HZ)[: self.geometry.codebooks]

    def _encode(self, blocks: Iterable[Samples]) -> Tokens:
        tokens = []
        for spectra in centred_magnitudes(blocks, self._window, HOP_SAMPLES):
            levels = (np.log10(self._bands @ spectra.clip(min=MAGNITUDE_FLOOR).T) - MIN_LOG_MEL) / LEVEL_STEP
            tokens.append(np.ascontiguousarray(levels.T.round().clip(0, LEVELS - 1), np.int32))
        return np.concatenate(tokens)

    def _decode(self, tokens: Tokens) -> Samples:
        spectra = 10 ** (tokens * LEVEL_STEP + MIN_LOG_MEL) @ np.linalg.pinv(self._bands.toarray()).T
        return griffin_lim(spectra.clip(min=0), self._window, HOP_SAMPLES)
