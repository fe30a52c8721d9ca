"""A sound's fingerprint: 512 bits that barely change when it is re-encoded, resampled or made louder or quieter.

Lossy codecs keep the energy in each band, so the print is of how that shifts between bands over time. Time is counted
only while there is sound, so an encoder's delay and a clip's silences do not move the grid.
"""

import hashlib
from functools import cache

import numpy as np
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples
from audiotok.audio.spectra import hann_window, magnitudes, mel_bands

FINGERPRINT_BITS = 512
RATE_HZ = 8000
MAX_SECONDS = 60  # only a clip's start counts
N_FFT, HOP_SAMPLES = 512, 128
BANDS, LOW_HZ, HIGH_HZ = 21, 100, 3600
TIME_CELLS = 21  # along time
QUIET_DB, SILENT_DB = -10, -50  # against the clip's usual level: between them a frame counts for less and less
FLOOR_DB = -45
MAX_CHANGE_DB = 3  # a larger change counts as this, so that a few onsets do not outweigh all else
MIN_CHANGE_DB = 0.05  # a sound whose usual change is smaller, such as a pure tone, says too little to have a print


@cache
def _directions() -> NDArray[np.float32]:
    """Random signs, from a hash so that no release of NumPy can change them."""
    size = (TIME_CELLS - 1) * (BANDS - 1)
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"audiotok").digest(FINGERPRINT_BITS * size // 8), np.uint8))
    return bits.reshape(FINGERPRINT_BITS, size).astype(np.float32) * 2 - 1


def acoustic_fingerprint(samples: Samples) -> bytes | None:
    """Of mono samples at `RATE_HZ`. The share of bits in which two prints differ is the angle between them over π."""
    if not (peak := np.abs(samples).max()):
        return None
    spectra = magnitudes(np.pad(samples / peak, N_FFT), hann_window(N_FFT, N_FFT), HOP_SAMPLES)
    power = mel_bands(RATE_HZ, N_FFT, BANDS, LOW_HZ, HIGH_HZ) @ np.square(spectra.T) + 1e-12  # [bands, frames]
    level = power.sum(axis=0)
    usual = np.average(level, weights=np.sqrt(level))
    weight = np.interp(10 * np.log10(level / usual), [SILENT_DB, QUIET_DB], [0, 1])
    time = (weight.cumsum() - weight / 2) / weight.sum() * (TIME_CELLS + 1)
    shares = (1 - np.abs(time[:, None] - np.arange(1, TIME_CELLS + 1))).clip(min=0) * weight[:, None] + 1e-9
    grid = 10 * np.log10(power @ shares / shares.sum(axis=0) / usual + 10 ** (FLOOR_DB / 10))
    changes = np.diff(np.diff(grid, axis=0), axis=1).clip(-MAX_CHANGE_DB, MAX_CHANGE_DB).ravel()
    if np.count_nonzero(np.abs(changes) < MIN_CHANGE_DB) > 0.7 * len(changes):
        return None
    return np.packbits(_directions() @ changes.astype(np.float32) > 0).tobytes()
