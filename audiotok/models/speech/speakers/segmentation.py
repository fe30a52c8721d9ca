"""Find where the speaker changes, and where people speak at once, with pyannote's segmentation model.

The model takes a *window* of 10 s at 16 kHz. For each *frame* of 17 ms it gives the probabilities of seven classes:
nobody, speaker 1, 2 or 3, and the three pairs of them. The speakers' numbers hold only within one window. So each
window gives every frame a *change score*, which needs no such numbers, and the windows' scores are averaged.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples, rechunk
from audiotok.errors import AudiotokError
from audiotok.models.packaged import onnx_session
from audiotok.models.speech.vad import RATE_HZ

FRAME_SAMPLES = 270
RECEPTIVE_FIELD_SAMPLES = 991  # of one frame, before the model's LSTM
WINDOW_SAMPLES = 10 * RATE_HZ
STEP_FRAMES = 240  # This is 4 s. A step of 1 s finds no more changes, and one of 5 s misses 50% more.
WINDOWS_PER_CALL = 8
CLASS_COUNT = 7
_SOLO_CLASSES = slice(1, 4)
_OVERLAP_CLASSES = slice(4, 7)

COMPARED_FRAMES = 30  # A change score compares this much speech before a frame with as much after it.
TRUSTED_CONTEXT_FRAMES = 90  # A window's score counts in full if it has this much speech on both sides of the frame.
MIN_TOTAL_WEIGHT = 0.5  # With less context than this in all windows together, a frame's score is lowered.
MIN_CHANGE_SCORE = 0.01  # A lower peak is no sign of a change.
MIN_FRAMES_BETWEEN_CHANGES = 12
PEAK_HEIGHT_IN_RANGE = 0.1  # A change may be anywhere that the score is within this fraction of its peak.
OVERLAP_PROB = 0.2  # A frame above this probability of overlap is left out. The model underrates short overlaps.

_Scores = NDArray[np.float32]  # one for each frame


class VoiceChange(NamedTuple):
    """A range of time in which the speaker may change. A range is long if it has a pause."""

    start: int
    end: int
    score: float  # from 0 to 1


class Segmentation(NamedTuple):
    """What the model found in one recording. All times are whole milliseconds."""

    changes: list[VoiceChange]
    overlaps: list[tuple[int, int]]


class Segmenter:
    """A loaded segmentation model."""

    def __init__(self, path: Path, device: str = "cpu") -> None:
        """Load the ONNX file. Raise AudiotokError if it does not take and give what pyannote's model does."""
        self.session = onnx_session(path, device)
        inputs = self.session.get_inputs()
        output_shape = self.session.get_outputs()[0].shape
        has_other_classes = isinstance(output_shape[-1], int) and output_shape[-1] != CLASS_COUNT
        if len(inputs) != 1 or len(inputs[0].shape) != 3 or len(output_shape) != 3 or has_other_classes:
            raise AudiotokError(
                f"{path} is not pyannote's segmentation model, which takes [batch, 1, samples] and gives "
                f"[batch, frames, {CLASS_COUNT}]."
            )
        self._input_name = inputs[0].name

    def segment(self, blocks: Iterable[Samples]) -> Segmentation:
        """Find the changes and overlaps in a recording, which is given as a stream of blocks of samples."""
        change_scores, overlap_probs = _average_over_windows(self._class_probs(blocks))
        return Segmentation(_find_changes(change_scores), _find_overlaps(overlap_probs))

    def _class_probs(self, blocks: Iterable[Samples]) -> Iterator[NDArray[np.float32]]:
        """Yield the probabilities, [frames, classes], for each window."""
        windows = _sliding_windows(blocks)
        while batch := list(islice(windows, WINDOWS_PER_CALL)):
            log_probs = self.session.run(None, {self._input_name: np.stack(batch)[:, None]})[0]
            yield from np.exp(log_probs)


def _sliding_windows(blocks: Iterable[Samples]) -> Iterator[Samples]:
    """Yield windows that start `STEP_FRAMES` apart. The last one reaches the end, and is padded with silence."""
    step_samples = STEP_FRAMES * FRAME_SAMPLES
    pending = np.zeros(0, np.float32)
    for chunk in rechunk(blocks, step_samples):
        pending = np.concatenate([pending, chunk])
        if len(pending) > WINDOW_SAMPLES:
            yield pending[:WINDOW_SAMPLES]
            pending = pending[step_samples:]
    yield np.pad(pending, (0, WINDOW_SAMPLES - len(pending)))


def _average_over_windows(windows: Iterable[NDArray[np.float32]]) -> tuple[_Scores, _Scores]:
    """Return each frame's change score and its probability of overlap, given each window's class probabilities."""
    finished = []
    # These are sums for the frames that a later window may still cover. `_averages` names their four rows.
    sums = np.zeros((4, 0), np.float32)
    for probs in windows:
        scores, weights = _change_scores(probs[:, _SOLO_CLASSES])
        overlap_probs = probs[:, _OVERLAP_CLASSES].sum(axis=1)
        new_sums = np.array([scores * weights, weights, overlap_probs, np.ones(len(probs))], np.float32)
        new_sums[:, : sums.shape[1]] += sums
        finished.append(_averages(new_sums[:, :STEP_FRAMES]))
        sums = new_sums[:, STEP_FRAMES:]
    change_scores, overlap_probs = np.concatenate([*finished, _averages(sums)], axis=1)
    return change_scores, overlap_probs


def _averages(sums: NDArray[np.float32]) -> NDArray[np.float32]:
    weighted_scores, weights, overlap_probs, window_counts = sums
    return np.array([weighted_scores / np.maximum(weights, MIN_TOTAL_WEIGHT), overlap_probs / window_counts])


def _change_scores(speaker_probs: NDArray[np.float32]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return each frame's change score in one window, and the weight with which it counts.

    `speaker_probs` is [frames, 3]. The score is the total variation distance between the speakers' shares of the speech
    before the frame and their shares of the speech after it. Silence is skipped, so a change across a pause is seen.
    """
    # Row i has the number of frames in which each speaker spoke before frame i.
    spoken = np.cumsum(np.pad(speaker_probs, ((1, 0), (0, 0))), axis=0, dtype=np.float64)
    all_spoken = spoken.sum(axis=1)
    spoken_before = all_spoken[:-1]
    earlier = all_spoken.searchsorted(spoken_before - COMPARED_FRAMES)
    later = all_spoken.searchsorted(spoken_before + COMPARED_FRAMES).clip(max=len(speaker_probs))

    shares_before = _shares(spoken[:-1] - spoken[earlier])
    shares_after = _shares(spoken[later] - spoken[:-1])
    scores = np.abs(shares_before - shares_after).sum(axis=1) / 2
    context_frames = np.minimum(spoken_before, all_spoken[-1] - spoken_before)
    return scores, np.square(np.minimum(context_frames / TRUSTED_CONTEXT_FRAMES, 1))


def _shares(amounts: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(amounts / amounts.sum(axis=1, keepdims=True).clip(min=1e-9))


def _frame_ms(frame: float) -> int:
    """Return the time at which a frame starts."""
    start_sample = frame * FRAME_SAMPLES + (RECEPTIVE_FIELD_SAMPLES - FRAME_SAMPLES) / 2
    return round(1000 * start_sample / RATE_HZ)


def _find_changes(scores: _Scores) -> list[VoiceChange]:
    from scipy.signal import find_peaks  # imported late, because that takes most of a second

    _, peaks = find_peaks(
        scores,
        height=MIN_CHANGE_SCORE,
        distance=MIN_FRAMES_BETWEEN_CHANGES,
        prominence=MIN_CHANGE_SCORE,
        width=0,
        rel_height=PEAK_HEIGHT_IN_RANGE,
        wlen=WINDOW_SAMPLES // FRAME_SAMPLES,
    )
    columns = peaks["left_ips"], peaks["right_ips"], peaks["peak_heights"], peaks["prominences"]
    return [
        VoiceChange(_frame_ms(first), _frame_ms(last), round(float(height), 3))
        for first, last, height, prominence in zip(*columns, strict=True)
        if prominence >= height / 4  # A lower one is a ripple on the side of another peak.
    ]


def _find_overlaps(probs: _Scores) -> list[tuple[int, int]]:
    is_overlap = np.pad(probs > OVERLAP_PROB, 1)
    runs = np.flatnonzero(np.diff(is_overlap)).reshape(-1, 2).tolist()  # the first and the end frame of each
    return [(_frame_ms(first), _frame_ms(end)) for first, end in runs]
