"""Join a recording's stretches of speech into clips whose lengths are within bounds. Times are whole milliseconds."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from audiotok.models.speech.vad import FRAME_SAMPLES, RATE_HZ

FRAME_MS = 1000 * FRAME_SAMPLES // RATE_HZ
MARGIN_MS = 200  # of a pause goes to the speech on each side, since a VAD is late for soft starts and ends
GOOD_PAUSE_MS = 450  # a longer one is worth a cut for its own sake, as it mostly ends a sentence
LONGEST_SILENCE_MS = 2000  # inside a clip
DROP_COST = 100  # of leaving out a stretch, and again of each second of it. A cut costs from -1 to 5.


class SpeechSegment(NamedTuple):
    start: int
    end: int
    cut_cost: float = -1  # of a cut after it
    text: str = ""


class Excerpt(NamedTuple):
    start: int
    end: int
    text: str
    reason: str | None  # why it is no clip


def length_reject_reason(length: int, min_ms: int, max_ms: int) -> str | None:
    return "too_short" if length < min_ms else "too_long" if length > max_ms else None


def join_into_clips(segments: Sequence[SpeechSegment], min_ms: int, max_ms: int) -> list[Excerpt]:
    """The cheapest way to cut. Every stretch ends up in one clip, or in one piece that is too short or too long."""
    costs, firsts = [0.0], [0]  # for each count of stretches: of the best way, and where its last clip starts
    for count, last in enumerate(segments, 1):
        best = math.inf, 0
        for first in range(count - 1, -1, -1):
            length = last.end - segments[first].start
            is_joined = first < count - 1
            if is_joined and (length > max_ms or segments[first + 1].start - segments[first].end > LONGEST_SILENCE_MS):
                break
            best = min(best, (costs[first] + (not min_ms <= length <= max_ms) * DROP_COST * (1 + length / 1000), first))
        costs.append(best[0] + last.cut_cost)
        firsts.append(best[1])
    cuts, count = [], len(segments)
    while count:
        joined = segments[firsts[count] : count]
        reason = length_reject_reason(joined[-1].end - joined[0].start, min_ms, max_ms)
        cuts.append(Excerpt(joined[0].start, joined[-1].end, " ".join(it.text for it in joined if it.text), reason))
        count = firsts[count]
    return cuts[::-1]


def segments_from_vad(
    segments: NDArray[np.int64], strengths: NDArray[np.uint8], max_ms: int
) -> Iterator[SpeechSegment]:
    """From what `Vad.find` gives."""
    times = (segments * 1000 // RATE_HZ).tolist()
    pauses = [math.inf, *(after[0] - before[1] for before, after in pairwise(times)), math.inf]
    last_ms = (len(strengths) - 1) * FRAME_MS  # the last frame is partly padding
    for (start, end), (before, after) in zip(times, pairwise(pauses), strict=False):
        start = max(start - int(min(MARGIN_MS, (before + 1) / 2)), 0)
        end = max(min(end + int(min(MARGIN_MS, after / 2)), last_ms), end)
        for dip, strength in _dips(strengths, start, end, max_ms) if end - start > max_ms else ():
            yield SpeechSegment(start, dip, 1 + strength / 40)
            start = dip
        yield SpeechSegment(start, end, max(1 - after / GOOD_PAUSE_MS, -1))


def _dips(strengths: NDArray[np.uint8], start: int, end: int, most: int) -> Iterator[tuple[int, float]]:
    """Where speech with no pause is weakest, in each second or less. It must be for longer than a stop consonant."""
    first = start // FRAME_MS + 2
    inside = strengths[first - 1 : end // FRAME_MS].astype(np.float32)
    smooth, step = (inside[:-2] + inside[1:-1] + inside[2:]) / 3, min(1000, most // 4) // FRAME_MS
    for at in range(0, len(smooth), step):
        weakest = at + int(smooth[at : at + step].argmin())
        yield (first + weakest) * FRAME_MS + FRAME_MS // 2, float(smooth[weakest])
