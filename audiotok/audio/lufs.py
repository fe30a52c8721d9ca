"""Measure the integrated loudness of a stream of audio in LUFS, as ITU-R BS.1770 defines it.

The audio is first *K-weighted*, which is a filter that models hearing. Its energy is summed in *steps* of 100 ms, and
four neighbouring steps make one *gating block* of 400 ms. A *gate* is a threshold under which a gating block is
ignored. The loudness is the mean power of the other gating blocks, in decibels. The powers of several channels are
added, each with a weight that depends on where its loudspeaker stands.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import soxr
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples, rechunk

RATE_HZ = 48_000  # The standard gives its filters for this rate, so the input must have it.
STEP_SAMPLES = RATE_HZ // 10  # A new gating block starts every 100 ms.
SILENT_LUFS = -70  # The absolute gate: a quieter block does not count.

_STEPS_PER_BLOCK = 4
_OFFSET_DB = -0.691  # The standard adds this to cancel the K-weighting's gain at 1 kHz.
# The K-weighting filter as second-order sections: a high shelf, and then a high-pass.
_K_WEIGHTING = (
    (1.53512485958697, -2.69169618940638, 1.19839281085285, 1, -1.69065929318241, 0.73248077421585),
    (1, -2, 1, 1, -1.99004745483398, 0.99007225036621),
)
# Downsampling removes high frequencies, and that can raise the peak. So the peak is also measured at this rate.
_LOW_RATE_HZ = 16_000

_SIDE = 1.41  # The weight of a loudspeaker at the listener's side.
# The weights for each number of channels, in the order of WAV, FLAC and FFmpeg. Any other number has weights of 1.
# The LFE (bass) channel has the weight 0, because the standard leaves it out.
_WEIGHTS = {
    4: (1, 1, _SIDE, _SIDE),  # left, right, two surround
    5: (1, 1, 1, _SIDE, _SIDE),  # left, right, centre, two surround
    6: (1, 1, 1, 0, _SIDE, _SIDE),  # 5.1: left, right, centre, LFE, two surround
    7: (1, 1, 1, 0, 1, _SIDE, _SIDE),  # 6.1: left, right, centre, LFE, back, two side
    8: (1, 1, 1, 0, 1, 1, _SIDE, _SIDE),  # 7.1: left, right, centre, LFE, two back, two side
}
# Vorbis has the side channels right after the front ones, and the LFE last.
VORBIS_WEIGHTS = {
    6: (1, 1, 1, _SIDE, _SIDE, 0),
    7: (1, 1, 1, _SIDE, _SIDE, 1, 0),
    8: (1, 1, 1, _SIDE, _SIDE, 1, 1, 0),
}


class LoudnessMeter:
    """A meter for a stream at `RATE_HZ` with any number of channels. Call `add` for each block, and then `loudness`."""

    def __init__(self, channels: int) -> None:
        self.channels = channels
        self._filter_state = np.zeros((2, channels, 2))  # [the filter's sections, channels, 2], carried between blocks
        self._unfinished_step = np.zeros((channels, 0))  # the squared samples after the last whole step
        self._step_energies: list[NDArray[np.float64]] = []  # each is [channels, steps]
        self._sample_count = 0

    def add(self, samples: Samples) -> None:
        """Measure the stream's next samples, [time, channels]."""
        from scipy.signal import sosfilt  # This is slow to import.

        if not len(samples):
            return
        weighted, self._filter_state = sosfilt(_K_WEIGHTING, samples.T, zi=self._filter_state)
        squares = np.concatenate([self._unfinished_step, np.square(weighted)], axis=1)
        whole_steps_end = squares.shape[1] // STEP_SAMPLES * STEP_SAMPLES
        steps = squares[:, :whole_steps_end].reshape(self.channels, -1, STEP_SAMPLES)
        self._step_energies.append(steps.sum(axis=2))
        self._unfinished_step = squares[:, whole_steps_end:]
        self._sample_count += len(samples)

    def loudness(self, weights: Sequence[float] | None = None) -> float | None:
        """Return the loudness in LUFS, or None if the whole stream is quieter than `SILENT_LUFS`.

        `weights` has one number for each channel. The default is the usual layout for that many channels.
        """
        weights = weights or _WEIGHTS.get(self.channels, [1] * self.channels)
        last_step = self._unfinished_step.sum(axis=1, keepdims=True)
        step_energies = np.asarray(weights) @ np.concatenate([*self._step_energies, last_step], axis=1)
        return _gated_loudness(_block_powers(step_energies, self._sample_count))


def loudness_and_peak(blocks: Iterable[Samples]) -> tuple[float | None, float]:
    """Return `(loudness in LUFS, peak)` for a mono stream at `RATE_HZ`.

    The loudness is None if the whole stream is quieter than `SILENT_LUFS`. The peak is the largest absolute sample,
    either in the stream itself or after downsampling it to 16 kHz.
    """
    meter = LoudnessMeter(channels=1)
    downsampler = soxr.ResampleStream(RATE_HZ, _LOW_RATE_HZ, 1)
    peak = 0.0
    for chunk in rechunk(blocks, 100 * STEP_SAMPLES):
        meter.add(chunk[:, None])
        downsampled = downsampler.resample_chunk(chunk)
        peak = max(peak, np.abs(chunk).max(), np.abs(downsampled).max(initial=0))
    downsampled_tail = downsampler.resample_chunk(np.zeros(0, np.float32), last=True)
    peak = max(peak, np.abs(downsampled_tail).max(initial=0))
    return meter.loudness(), float(peak)


def _block_powers(step_energies: NDArray[np.float64], sample_count: int) -> NDArray[np.float64]:
    """Return the mean power of each overlapping 400 ms block, given the energy of each 100 ms step.

    A clip that is shorter than 400 ms counts as one block.
    """
    block_samples = _STEPS_PER_BLOCK * STEP_SAMPLES
    if sample_count < block_samples:
        return np.asarray(step_energies.sum(keepdims=True) / sample_count)
    step_count = round(sample_count / STEP_SAMPLES)
    # Convolving with ones sums each run of four neighbouring steps.
    block_energies = np.convolve(step_energies[:step_count], np.ones(_STEPS_PER_BLOCK), "valid")
    return np.asarray(block_energies / block_samples)


def _gated_loudness(block_powers: NDArray[np.float64]) -> float | None:
    """Return the loudness of the blocks that pass the standard's two gates, or None if all blocks are silent."""
    absolute_gate = 10 ** ((SILENT_LUFS - _OFFSET_DB) / 10)
    audible = block_powers[block_powers > absolute_gate]
    if not len(audible):
        return None
    relative_gate = audible.mean() / 10  # 10 dB below the mean.
    mean_power = audible[audible > relative_gate].mean()
    return _OFFSET_DB + 10 * float(np.log10(mean_power))


def apply_gain(samples: Samples, gain_db: float | None) -> Samples:
    """Scale the samples by a gain in decibels. With None, return them unchanged."""
    if gain_db is None:
        return samples
    return samples * np.float32(10 ** (gain_db / 20))
