"""Measure the integrated loudness of a mono stream in LUFS, as ITU-R BS.1770 defines it.

The audio is first *K-weighted*, which is a filter that models hearing. Its energy is summed in *steps* of 100 ms, and
four neighbouring steps make one *gating block* of 400 ms. A *gate* is a threshold under which a gating block is
ignored. The loudness is the mean power of the other gating blocks, in decibels.
"""

from collections.abc import Iterable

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


def loudness_and_peak(blocks: Iterable[Samples]) -> tuple[float | None, float]:
    """Return `(loudness in LUFS, peak)` for a mono stream at `RATE_HZ`.

    The loudness is None if the whole stream is quieter than `SILENT_LUFS`. The peak is the largest absolute sample,
    either in the stream itself or after downsampling it to 16 kHz.
    """
    from scipy.signal import sosfilt  # This is slow to import.

    filter_state = np.zeros((2, 2))  # Two values for each of the filter's two sections, carried between chunks.
    downsampler = soxr.ResampleStream(RATE_HZ, _LOW_RATE_HZ, 1)
    step_energies = []
    sample_count = 0
    peak = 0.0
    for chunk in rechunk(blocks, 100 * STEP_SAMPLES):
        weighted, filter_state = sosfilt(_K_WEIGHTING, chunk, zi=filter_state)
        step_starts = np.arange(0, len(chunk), STEP_SAMPLES)
        step_energies.append(np.add.reduceat(np.square(weighted), step_starts))  # The sum of squares in each step.
        sample_count += len(chunk)
        downsampled = downsampler.resample_chunk(chunk)
        peak = max(peak, np.abs(chunk).max(), np.abs(downsampled).max(initial=0))
    downsampled_tail = downsampler.resample_chunk(np.zeros(0, np.float32), last=True)
    peak = max(peak, np.abs(downsampled_tail).max(initial=0))

    block_powers = _block_powers(np.concatenate(step_energies), sample_count)
    return _gated_loudness(block_powers), float(peak)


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
