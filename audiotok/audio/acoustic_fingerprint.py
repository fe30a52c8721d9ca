"""Compute an acoustic fingerprint, by which near-duplicate clips are found.

A fingerprint is 512 bits that barely change when the audio is re-encoded, resampled, or made louder or quieter. Lossy
codecs preserve the energy in each frequency band, so the fingerprint describes how energy moves between the bands over
time. Time is counted only while the clip is audible, so an encoder's delay and the clip's silences shift nothing.

A *frame* is one column of the mel spectrogram. The frames are averaged into a fixed number of *time cells*.
"""

import hashlib
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples
from audiotok.audio.spectra import hann_window, magnitudes, mel_bands

FINGERPRINT_BITS = 512
RATE_HZ = 8000
MAX_SECONDS = 60  # Only the start of a longer clip is fingerprinted.

N_FFT = 512
HOP_SAMPLES = 128
BANDS = 21
LOW_HZ = 100
HIGH_HZ = 3600
TIME_CELLS = 21  # Every clip is pooled to this many points in time, whatever its length.

# These three are relative to the clip's typical level. A frame's weight falls from 1 when quiet to 0 when silent.
QUIET_DB = -10
SILENT_DB = -50
FLOOR_DB = -45

MAX_CHANGE_DB = 3  # Larger changes are clipped to this, so that a few onsets do not outweigh everything else.
# Audio in which most changes are smaller than this, such as a pure tone, has too little detail for a fingerprint.
MIN_CHANGE_DB = 0.05
_MAX_FLAT_FRACTION = 0.7


def acoustic_fingerprint(samples: Samples) -> bytes | None:
    """Return the fingerprint of mono samples at `RATE_HZ`, or None if they are silent or nearly constant in spectrum.

    This is a SimHash: each bit is the sign of a random projection of the clip's features. So the fraction of bits in
    which two fingerprints differ estimates the angle between the two feature vectors, divided by π.
    """
    peak = np.abs(samples).max()
    if not peak:
        return None
    spectra = magnitudes(np.pad(samples / peak, N_FFT), hann_window(N_FFT, N_FFT), HOP_SAMPLES)
    mel_filters = mel_bands(RATE_HZ, N_FFT, BANDS, LOW_HZ, HIGH_HZ)
    mel_power = mel_filters @ np.square(spectra.T) + 1e-12  # [bands, frames]
    levels_db = _pool_over_audible_time(mel_power)  # [bands, time cells]

    # The features say how the difference between neighbouring bands changes from one time cell to the next.
    band_differences = np.diff(levels_db, axis=0)
    changes_db = np.diff(band_differences, axis=1).clip(-MAX_CHANGE_DB, MAX_CHANGE_DB).ravel()
    flat_count = np.count_nonzero(np.abs(changes_db) < MIN_CHANGE_DB)
    if flat_count > _MAX_FLAT_FRACTION * len(changes_db):
        return None
    projections = _projection_matrix() @ changes_db.astype(np.float32)
    return np.packbits(projections > 0).tobytes()


def _pool_over_audible_time(mel_power: NDArray[Any]) -> NDArray[Any]:
    """Pool a mel spectrogram [bands, frames] to [bands, TIME_CELLS], in dB relative to the clip's typical level."""
    frame_power = mel_power.sum(axis=0)
    typical_power = np.average(frame_power, weights=np.sqrt(frame_power))  # Silent frames barely count.
    frame_db = 10 * np.log10(frame_power / typical_power)
    audibility = np.interp(frame_db, [SILENT_DB, QUIET_DB], [0, 1])  # 0 for a silent frame, and 1 for a loud one.

    # Place each frame on a time axis from 0 to TIME_CELLS + 1, which advances only while the clip is audible.
    audible_time_at_centre = audibility.cumsum() - audibility / 2
    frame_time = audible_time_at_centre / audibility.sum() * (TIME_CELLS + 1)
    # Each cell is a weighted mean of the frames around it, under a triangular window.
    cell_centres = np.arange(1, TIME_CELLS + 1)
    triangles = (1 - np.abs(frame_time[:, None] - cell_centres)).clip(min=0)  # [frames, time cells]
    weights = triangles * audibility[:, None] + 1e-9
    cell_power = mel_power @ weights / weights.sum(axis=0)
    return np.asarray(10 * np.log10(cell_power / typical_power + 10 ** (FLOOR_DB / 10)))


@cache
def _projection_matrix() -> NDArray[np.float32]:
    """Return a fixed random matrix of +1 and -1, [bits, features].

    The signs come from a hash and not from NumPy's generator, so that no new release of NumPy can change them.
    """
    feature_count = (TIME_CELLS - 1) * (BANDS - 1)
    random_bytes = hashlib.shake_128(b"audiotok").digest(FINGERPRINT_BITS * feature_count // 8)
    bits = np.unpackbits(np.frombuffer(random_bytes, np.uint8))
    return bits.reshape(FINGERPRINT_BITS, feature_count).astype(np.float32) * 2 - 1
