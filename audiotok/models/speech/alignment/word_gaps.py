"""Find where a recording can be cut between each two of its words.

Word times only say roughly where a word is. So a cut goes in a *pause*, which is where voice activity detection (VAD)
found no speech. If there is none between two words, it goes where the speech is weakest. A VAD *frame* is 32 ms, and
its *strength* is its level in dB plus a bonus for its probability of speech. All times are whole milliseconds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from audiotok.models.speech.cutting import MARGIN_MS
from audiotok.models.speech.vad import FRAME_MS, RATE_HZ
from audiotok.models.speech.word_times import TimedWord

TIMING_TOLERANCE_MS = 60  # A word's time may lie this far before the pause that precedes it.
_EDGE_PAUSE_MS = 1 << 20  # the length that the pauses before and after the recording count as


class WordGap(NamedTuple):
    """What a cut between two words would do."""

    previous_end: int  # where the clip with the earlier word would end
    next_start: int  # where the clip with the later word would start
    pause_ms: int  # This is 0 if the words run together.
    skips_speech: bool = False  # Some speech that has no word would be in neither clip.


def find_word_gaps(
    words: Sequence[TimedWord], vad_segments: NDArray[np.int64], strengths: NDArray[np.uint8], clear_pause_ms: int
) -> list[WordGap]:
    """Return the gap before each word, followed by the gap after the last word.

    The arrays come from `Vad.find_speech`. Speech that has no word, and has pauses of `clear_pause_ms` on both sides,
    belongs to neither of its neighbours.
    """
    speech_ms = vad_segments * 1000 // RATE_HZ
    whole_frames_ms = (len(strengths) - 1) * FRAME_MS  # The last frame is partly padding.
    recording_ms = max(whole_frames_ms, int(speech_ms.max(initial=0)))
    pause_starts = np.append(-_EDGE_PAUSE_MS, speech_ms[:, 1])
    pause_ends = np.append(speech_ms[:, 0], recording_ms + _EDGE_PAUSE_MS)
    smoothed_strengths = smooth_strengths(strengths)

    gaps = []
    earliest_times = [-1, *(word.end for word in words)]
    latest_times = [*(word.start + TIMING_TOLERANCE_MS for word in words), recording_ms + 1]
    for earliest, latest in zip(earliest_times, latest_times, strict=True):
        between = slice(pause_ends.searchsorted(earliest, side="right"), pause_starts.searchsorted(latest))
        if between.start < between.stop:
            gap = _gap_at_pauses(pause_starts[between], pause_ends[between], clear_pause_ms)
        else:
            dip = weakest_point_ms(smoothed_strengths, earliest, latest)
            gap = WordGap(dip, dip, pause_ms=0)
        gaps.append(gap._replace(previous_end=min(gap.previous_end, recording_ms), next_start=max(gap.next_start, 0)))
    return gaps


def _gap_at_pauses(starts: NDArray[np.int64], ends: NDArray[np.int64], clear_pause_ms: int) -> WordGap:
    """Return the gap for two words that have these pauses between them. A clip keeps a margin of its pause."""
    lengths = ends - starts
    longest = int(lengths.max())
    first, last = np.flatnonzero(lengths >= min(longest, clear_pause_ms))[[0, -1]]
    previous_end = starts[first] + min(MARGIN_MS, lengths[first] // 2)
    next_start = ends[last] - min(MARGIN_MS, lengths[last] // 2)
    return WordGap(int(previous_end), int(next_start), longest, skips_speech=bool(first < last))


def smooth_strengths(strengths: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Sum over three frames, so that the brief silence in a stop consonant does not count as a dip."""
    return np.convolve(strengths, np.ones(3), mode="same").astype(np.float32)


def weakest_point_ms(strengths: NDArray[np.float32], earliest: int, latest: int) -> int:
    """Return the centre of the weakest frame between two times."""
    first_frame = min(max(earliest, 0) // FRAME_MS, len(strengths) - 1)
    weakest_frame = first_frame + int(strengths[first_frame : max(latest // FRAME_MS, first_frame) + 1].argmin())
    return weakest_frame * FRAME_MS + FRAME_MS // 2
