"""Join a recording's stretches of speech into clips whose lengths are within bounds. Times are whole milliseconds."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from audiotok.speech.vad import FRAME_SAMPLES, RATE_HZ

FRAME_MS = 1000 * FRAME_SAMPLES // RATE_HZ
MARGIN_MS = 200  # of a pause goes to the speech on each side, since a VAD is late for soft starts and ends
GOOD_PAUSE_MS = 450  # a longer one is worth a cut for its own sake, as it mostly ends a sentence
LONGEST_SILENCE_MS = 2000  # inside a clip
LOSS_COST = 100  # of leaving out a stretch, and again of each second of it. A cut costs from -1 to 5.


class Stretch(NamedTuple):
    start: int
    end: int
    cost: float = -1  # of a cut after it
    text: str = ""


class Excerpt(NamedTuple):
    start: int
    end: int
    text: str
    reason: str | None  # why it is no clip


def misfit(length: int, least: int, most: int) -> str | None:
    return "too_short" if length < least else "too_long" if length > most else None


def into_clips(stretches: Sequence[Stretch], least: int, most: int) -> list[Excerpt]:
    """The cheapest way to cut. Every stretch ends up in one clip, or in one piece that is too short or too long."""
    costs, firsts = [0.0], [0]  # for each count of stretches: of the best way, and where its last clip starts
    for count, last in enumerate(stretches, 1):
        best = math.inf, 0
        for first in range(count - 1, -1, -1):
            length = last.end - stretches[first].start
            is_joined = first < count - 1
            if is_joined and (length > most or stretches[first + 1].start - stretches[first].end > LONGEST_SILENCE_MS):
                break
            best = min(best, (costs[first] + (not least <= length <= most) * LOSS_COST * (1 + length / 1000), first))
        costs.append(best[0] + last.cost)
        firsts.append(best[1])
    cuts, count = [], len(stretches)
    while count:
        joined = stretches[firsts[count] : count]
        reason = misfit(joined[-1].end - joined[0].start, least, most)
        cuts.append(Excerpt(joined[0].start, joined[-1].end, " ".join(it.text for it in joined if it.text), reason))
        count = firsts[count]
    return cuts[::-1]


def between_pauses(segments: NDArray[np.int64], strengths: NDArray[np.uint8], most: int) -> Iterator[Stretch]:
    """From what `Vad.find` gives."""
    times = (segments * 1000 // RATE_HZ).tolist()
    pauses = [math.inf, *(after[0] - before[1] for before, after in pairwise(times)), math.inf]
    last_ms = (len(strengths) - 1) * FRAME_MS  # the last frame is partly padding
    for (start, end), (before, after) in zip(times, pairwise(pauses), strict=False):
        start = max(start - int(min(MARGIN_MS, (before + 1) / 2)), 0)
        end = max(min(end + int(min(MARGIN_MS, after / 2)), last_ms), end)
        for dip, strength in _dips(strengths, start, end, most) if end - start > most else ():
            yield Stretch(start, dip, 1 + strength / 40)
            start = dip
        yield Stretch(start, end, max(1 - after / GOOD_PAUSE_MS, -1))


def _dips(strengths: NDArray[np.uint8], start: int, end: int, most: int) -> Iterator[tuple[int, float]]:
    """Where speech with no pause is weakest, in each second or less. It must be for longer than a stop consonant."""
    first = start // FRAME_MS + 2
    inside = strengths[first - 1 : end // FRAME_MS].astype(np.float32)
    smooth, step = (inside[:-2] + inside[1:-1] + inside[2:]) / 3, min(1000, most // 4) // FRAME_MS
    for at in range(0, len(smooth), step):
        weakest = at + int(smooth[at : at + step].argmin())
        yield (first + weakest) * FRAME_MS + FRAME_MS // 2, float(smooth[weakest])
