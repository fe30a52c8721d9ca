"""Short-time spectra and Slaney's mel bands, in float32."""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
import scipy.fft
import scipy.sparse
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples, rechunk

# Slaney's scale is linear up to 1 kHz and logarithmic above.
_KNEE_HZ = 1000.0
_KNEE_MEL = 15.0
_LOG_HZ_PER_MEL = np.log(6.4) / 27


def _mel(hz: float) -> float:
    return hz / _KNEE_HZ * _KNEE_MEL if hz < _KNEE_HZ else _KNEE_MEL + np.log(hz / _KNEE_HZ) / _LOG_HZ_PER_MEL


@cache
def mel_bands(rate_hz: int, n_fft: int, bands: int, low_hz: float, high_hz: float) -> scipy.sparse.csr_array:
    """Triangles of equal area, [bands, bins]. Sparse, since a bin feeds two bands at most."""
    mels = np.linspace(_mel(low_hz), _mel(high_hz), bands + 2)
    edges_hz = _KNEE_HZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp(_LOG_HZ_PER_MEL * (mels - _KNEE_MEL)))
    left, centre, right = edges_hz[:-2, None], edges_hz[1:-1, None], edges_hz[2:, None]
    bins_hz = np.fft.rfftfreq(n_fft, 1 / rate_hz)
    heights = np.minimum((bins_hz - left) / (centre - left), (right - bins_hz) / (right - centre)).clip(min=0)
    return scipy.sparse.csr_array((heights * 2 / (right - left)).astype(np.float32))


@cache
def hann_window(window_samples: int, n_fft: int) -> Samples:
    """A periodic Hann window in the middle of `n_fft` zeros."""
    before = (n_fft - window_samples) // 2
    return np.pad(np.hanning(window_samples + 1)[:-1], (before, n_fft - window_samples - before)).astype(np.float32)


def magnitudes(samples: Samples, window: Samples, hop_samples: int) -> NDArray[np.float32]:
    """The spectrum of every whole window, [frames, bins]. The caller does the padding."""
    frames = sliding_window_view(samples, len(window))[::hop_samples] * window
    return np.asarray(np.abs(scipy.fft.rfft(frames, overwrite_x=True)))


def centred_magnitudes(blocks: Iterable[Samples], window: Samples, hop_samples: int) -> Iterator[NDArray[np.float32]]:
    """The spectra of a stream whose ends are mirrored, a piece at a time: 1 + N // hop frames in all."""
    pieces = rechunk(blocks, max(256 * hop_samples, len(window)))
    waiting = next(pieces)
    before = len(window) // 2
    for piece in pieces:
        waiting, before = np.pad(waiting, (before, 0), "reflect"), 0
        yield (spectra := magnitudes(waiting, window, hop_samples))
        waiting = np.concatenate([waiting[len(spectra) * hop_samples :], piece])
    yield magnitudes(np.pad(waiting, (before, len(window) // 2), "reflect"), window, hop_samples)


def griffin_lim(target: NDArray[np.float32], window: Samples, hop_samples: int, rounds: int = 32) -> Samples:
    """Find samples whose centred spectra are near `target`, [frames, bins]."""
    places = (np.arange(len(target))[:, None] * hop_samples + np.arange(len(window))).ravel()
    overlap = np.bincount(places, np.tile(window**2, len(target))).clip(min=1e-3)
    spectra = np.exp(2j * np.pi * np.random.default_rng(0).random(target.shape))
    for _ in range(rounds):
        frames = scipy.fft.irfft(target * np.exp(1j * np.angle(spectra))) * window
        samples = np.bincount(places, frames.ravel()) / overlap
        spectra = scipy.fft.rfft(sliding_window_view(samples, len(window))[::hop_samples] * window)
    return np.asarray(samples[len(window) // 2 :][: len(target) * hop_samples], np.float32)
