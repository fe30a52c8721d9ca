"""Integrated loudness of a mono stream, by ITU-R BS.1770."""

from collections.abc import Iterable

import numpy as np
import soxr

from audiotok.audio.chunking import Samples, rechunk

RATE_HZ = 48_000
STEP_SAMPLES = RATE_HZ // 10  # a gating block is four steps
SILENT_LUFS = -70
_OFFSET_DB = -0.691
_K_WEIGHTING = (  # the standard's shelf and high-pass, at its own rate
    (1.53512485958697, -2.69169618940638, 1.19839281085285, 1, -1.69065929318241, 0.73248077421585),
    (1, -2, 1, 1, -1.99004745483398, 0.99007225036621),
)
_PEAK_RATE_HZ = 16_000  # taking the highs away can raise a peak, so it is sought at a low rate too


def loudness_and_peak(blocks: Iterable[Samples]) -> tuple[float | None, float]:
    """LUFS, or None where all is under the gate; and the peak. A clip under 0.4 s counts as one block."""
    from scipy.signal import sosfilt  # slow to import

    state, energies, count, peak = np.zeros((2, 2)), [], 0, 0.0
    lower = soxr.ResampleStream(RATE_HZ, _PEAK_RATE_HZ, 1)
    for piece in rechunk(blocks, 100 * STEP_SAMPLES):
        weighted, state = sosfilt(_K_WEIGHTING, piece, zi=state)
        energies.append(np.add.reduceat(np.square(weighted), np.arange(0, len(piece), STEP_SAMPLES)))
        peak = max(peak, np.abs(piece).max(), np.abs(lower.resample_chunk(piece)).max(initial=0))
        count += len(piece)
    peak = max(peak, np.abs(lower.resample_chunk(np.zeros(0, np.float32), last=True)).max(initial=0))
    steps = np.concatenate(energies)
    if count < 4 * STEP_SAMPLES:
        powers = steps.sum(keepdims=True) / count
    else:
        powers = np.convolve(steps[: round(count / STEP_SAMPLES)], np.ones(4), "valid") / (4 * STEP_SAMPLES)
    if not len(powers := powers[powers > 10 ** ((SILENT_LUFS - _OFFSET_DB) / 10)]):
        return None, float(peak)
    return _OFFSET_DB + 10 * float(np.log10(powers[powers > powers.mean() / 10].mean())), float(peak)


def apply_gain(samples: Samples, gain_db: float | None) -> Samples:
    return samples if gain_db is None else samples * np.float32(10 ** (gain_db / 20))
