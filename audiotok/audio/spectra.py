"""Compute magnitude spectrograms (STFT) and Slaney's mel filterbank, in float32."""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
import scipy.fft
import scipy.sparse
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples, rechunk

# Slaney's mel scale is linear up to a knee at 1 kHz, and logarithmic above that.
_KNEE_HZ = 1000.0
_KNEE_MEL = 15.0
_LOG_HZ_PER_MEL = np.log(6.4) / 27

_FRAMES_PER_CHUNK = 256


def _hz_to_mel(hz: float) -> float:
    if hz < _KNEE_HZ:
        return hz / _KNEE_HZ * _KNEE_MEL
    return float(_KNEE_MEL + np.log(hz / _KNEE_HZ) / _LOG_HZ_PER_MEL)


def _mel_to_hz(mels: NDArray[np.float64]) -> NDArray[np.float64]:
    linear = mels / _KNEE_MEL
    logarithmic = np.exp(_LOG_HZ_PER_MEL * (mels - _KNEE_MEL))
    return _KNEE_HZ * np.where(mels < _KNEE_MEL, linear, logarithmic)


@cache
def mel_bands(rate_hz: int, n_fft: int, bands: int, low_hz: float, high_hz: float) -> scipy.sparse.csr_array:
    """Return a mel filterbank of triangles with equal area, [bands, FFT bins].

    The matrix is sparse, since each bin contributes to at most two bands.
    """
    # Each band is a triangle over three neighbouring edges, which are evenly spaced on the mel scale.
    edges_hz = _mel_to_hz(np.linspace(_hz_to_mel(low_hz), _hz_to_mel(high_hz), bands + 2))
    left = edges_hz[:-2, None]
    centre = edges_hz[1:-1, None]
    right = edges_hz[2:, None]
    bins_hz = np.fft.rfftfreq(n_fft, 1 / rate_hz)
    rising = (bins_hz - left) / (centre - left)
    falling = (right - bins_hz) / (right - centre)
    triangles = np.minimum(rising, falling).clip(min=0)
    normalized = triangles * 2 / (right - left)
    return scipy.sparse.csr_array(normalized.astype(np.float32))


@cache
def hann_window(window_samples: int, n_fft: int) -> Samples:
    """Return a periodic Hann window of `window_samples`, padded with zeros on both sides to the length `n_fft`."""
    window = np.hanning(window_samples + 1)[:-1]
    left_padding = (n_fft - window_samples) // 2
    right_padding = n_fft - window_samples - left_padding
    return np.pad(window, (left_padding, right_padding)).astype(np.float32)


def magnitudes(samples: Samples, window: Samples, hop_samples: int) -> NDArray[np.float32]:
    """Return the STFT magnitudes, [frames, FFT bins]. Nothing is padded, so only complete windows give a frame."""
    frames = sliding_window_view(samples, len(window))[::hop_samples] * window
    return np.asarray(np.abs(scipy.fft.rfft(frames, overwrite_x=True)))


def centred_magnitudes(blocks: Iterable[Samples], window: Samples, hop_samples: int) -> Iterator[NDArray[np.float32]]:
    """Yield the STFT magnitudes of a stream, in chunks of [frames, FFT bins].

    Both ends of the stream are padded by reflection, as with librosa's `center=True`. A stream of N samples gives
    `1 + N // hop_samples` frames in all.
    """
    half_window = len(window) // 2
    chunks = rechunk(blocks, max(_FRAMES_PER_CHUNK * hop_samples, len(window)))
    buffer = next(chunks)
    left_padding = half_window  # Only the start of the stream is padded, so this is 0 after its first use.
    for chunk in chunks:
        buffer = np.pad(buffer, (left_padding, 0), "reflect")
        left_padding = 0
        spectra = magnitudes(buffer, window, hop_samples)
        yield spectra
        consumed_samples = len(spectra) * hop_samples
        # Keep the samples from the start of the next frame onwards, because frames overlap.
        buffer = np.concatenate([buffer[consumed_samples:], chunk])
    buffer = np.pad(buffer, (left_padding, half_window), "reflect")
    yield magnitudes(buffer, window, hop_samples)


def griffin_lim(target: NDArray[np.float32], window: Samples, hop_samples: int, rounds: int = 32) -> Samples:
    """Reconstruct audio from centred STFT magnitudes, [frames, FFT bins], with the Griffin-Lim algorithm.

    Each round keeps the current phases, sets the magnitudes to `target`, and goes to samples and back.
    """
    frame_count = len(target)
    # The index in the output of every sample of every frame. With these, `np.bincount` does the overlap-add.
    frame_starts = np.arange(frame_count)[:, None] * hop_samples
    sample_indices = (frame_starts + np.arange(len(window))).ravel()
    window_energy = np.bincount(sample_indices, np.tile(window**2, frame_count)).clip(min=1e-3)

    spectra = np.exp(2j * np.pi * np.random.default_rng(0).random(target.shape))  # Start from random phases.
    for _ in range(rounds):
        phases = np.exp(1j * np.angle(spectra))
        frames = scipy.fft.irfft(target * phases) * window
        samples = np.bincount(sample_indices, frames.ravel()) / window_energy
        spectra = scipy.fft.rfft(sliding_window_view(samples, len(window))[::hop_samples] * window)

    start = len(window) // 2  # Remove the padding that centred the frames.
    return np.asarray(samples[start : start + frame_count * hop_samples], np.float32)
