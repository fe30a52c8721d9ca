"""Split audio into the windows that Whisper takes, which are at most 30 s of mono samples at 16 kHz."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples, rechunk
from audiotok.audio.whisper_features import WHISPER_RATE_HZ
from audiotok.models.speech.cutting import SpeechSegment, segments_from_vad

WINDOW_SAMPLES = 30 * WHISPER_RATE_HZ
# A longer clip is split in the quietest 0.2 s of each window's last 10 s.
PAUSE_SAMPLES = 3200
PAUSE_CANDIDATES = 50
# The windows of a whole recording are chosen from its stored speech segments, within these bounds.
MAX_WINDOW_MS = 29_000
PREFERRED_MIN_WINDOW_MS = 12_000
MAX_SILENCE_IN_WINDOW_MS = 3000


def split_into_windows(blocks: Iterable[Samples]) -> Iterator[Samples]:
    """Split a stream of samples into windows of at most 30 s. Each split is at a quiet point, to keep words whole."""
    pending = np.zeros(0, np.float32)
    for chunk in rechunk(blocks, WINDOW_SAMPLES):
        pending = np.concatenate([pending, chunk])
        while len(pending) > WINDOW_SAMPLES:
            end = _find_quiet_point(pending[:WINDOW_SAMPLES])
            yield pending[:end]
            pending = pending[end:]
    yield pending


def _find_quiet_point(window: Samples) -> int:
    """Return the index of the sample in the middle of the quietest 0.2 s within a full window's last 10 s."""
    search_start = len(window) - PAUSE_CANDIDATES * PAUSE_SAMPLES
    energies = np.square(window[search_start:]).reshape(PAUSE_CANDIDATES, -1).sum(axis=1)
    return search_start + int(energies.argmin()) * PAUSE_SAMPLES + PAUSE_SAMPLES // 2


def windows_of_recording(vad_segments: NDArray[np.int64], strengths: NDArray[np.uint8]) -> Iterator[tuple[int, int]]:
    """Yield the start and end in milliseconds of windows that hold all of a recording's speech.

    The arguments are the result of `Vad.find_speech`. Whisper tends to end a sentence where its window ends, so each
    window is long, and ends at the longest pause that it can.
    """
    segments = list(segments_from_vad(vad_segments, strengths, MAX_WINDOW_MS))
    first = 0
    while first < len(segments):
        last = _last_segment_of_window(segments, first)
        yield segments[first].start, segments[last].end
        first = last + 1


def _last_segment_of_window(segments: list[SpeechSegment], first: int) -> int:
    """Return the index of the best segment at which to end the window that starts with `segments[first]`."""
    window_start = segments[first].start
    # Each option is (long enough, silence after it, minus its cut cost, index), so the greatest is the best.
    options: list[tuple[bool, int, float, int]] = []
    for index in range(first, len(segments)):
        segment = segments[index]
        if options and segment.end - window_start > MAX_WINDOW_MS:
            break
        if index + 1 == len(segments):
            return index
        silence_ms = segments[index + 1].start - segment.end
        if silence_ms > MAX_SILENCE_IN_WINDOW_MS:
            return index
        is_long_enough = segment.end - window_start >= PREFERRED_MIN_WINDOW_MS
        options.append((is_long_enough, silence_ms, -segment.cut_cost, index))
    return max(options)[-1]
