"""dMel (Bai et al., "dMel: Speech Tokenization made Simple"): each log-mel band rounded to one of 16 levels."""

from collections.abc import Iterable

import numpy as np

from audiotok.audio.decode import Samples, in_pieces
from audiotok.audio.spectra import hann_window, magnitudes, mel_bands
from audiotok.codecs.base import Codec, Geometry, Tokens

RATE_HZ = 16_000
N_FFT = 1024
WINDOW_SAMPLES = 800
HOP_SAMPLES = 400
BANDS, LOW_HZ, HIGH_HZ = 80, 80, 7600
LEVELS, LOWEST, HIGHEST = 16, -7, 2  # of log10(band)
MAGNITUDE_FLOOR = 1e-5
PIECE_SAMPLES = 256 * HOP_SAMPLES


class DMel(Codec):
    """Needs no weights. Frames are centred, with the ends mirrored, so N samples give 1 + N // 400 of them."""

    kind = "dmel"
    revision = 1

    def __init__(self, codebooks: int | None = None) -> None:
        self.geometry = Geometry(RATE_HZ, HOP_SAMPLES, (LEVELS,) * BANDS).first(codebooks)

    def encode_stream(self, blocks: Iterable[Samples]) -> Tokens:
        pieces = in_pieces(blocks, PIECE_SAMPLES)
        waiting = next(pieces)
        before = N_FFT // 2
        tokens = []
        for piece in pieces:
            waiting, before = np.pad(waiting, (before, 0), "reflect"), 0
            tokens.append(self._tokens(waiting))
            waiting = np.concatenate([waiting[len(tokens[-1]) * HOP_SAMPLES :], piece])
        tokens.append(self._tokens(np.pad(waiting, (before, N_FFT // 2), "reflect")))
        return np.concatenate(tokens)

    def _tokens(self, padded: Samples) -> Tokens:
        spectrum = magnitudes(padded, hann_window(WINDOW_SAMPLES, N_FFT), HOP_SAMPLES).clip(min=MAGNITUDE_FLOOR)
        bands = (mel_bands(RATE_HZ, N_FFT, BANDS, LOW_HZ, HIGH_HZ) @ spectrum.T).T[:, : self.geometry.codebooks]
        levels = (np.log10(bands) - LOWEST) * (LEVELS - 1) / (HIGHEST - LOWEST)
        return np.ascontiguousarray(levels.round().clip(0, LEVELS - 1), np.int32)
