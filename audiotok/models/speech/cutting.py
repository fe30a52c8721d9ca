"""Decide where to cut a long recording into clips whose lengths are within given bounds.

The input is a list of *speech segments*, from voice activity detection (VAD), subtitles, sentences or speaker turns. A
clip is one or more consecutive segments. All times are whole milliseconds from the start of the recording.

A VAD *frame* is 32 ms of audio. Its *strength* is its level in dB plus a bonus for its probability of speech. An
*excerpt* is the part between two cuts, which becomes a clip if its length is within the bounds.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from audiotok.models.speech.text_joining import join_texts
from audiotok.models.speech.vad import FRAME_MS, RATE_HZ

MARGIN_MS = 200  # This much of a pause is added to the speech on each side, because a VAD misses soft starts and ends.
GOOD_PAUSE_MS = 450  # A longer pause usually ends a sentence, so a cut there is preferred even if it is not needed.
LONGEST_SILENCE_MS = 2000  # the longest pause that a clip may contain
DROP_COST = 100  # the cost of dropping an excerpt, and again of each second in it; a cut costs from -1 to 10
_MAX_DROPPED_SEGMENTS = 64  # the most segments in one excerpt that is too short, which bounds the search for it
_DIP_DB_PER_COST = 40  # A cut inside speech costs 1, and 1 more for every 40 dB of speech strength at that point.


class SpeechSegment(NamedTuple):
    """A stretch of speech that is never cut in two."""

    start: int
    end: int
    cut_cost: float = -1  # the cost of a cut after this segment; a negative cost makes the cut desirable
    text: str = ""  # from subtitles or from a known text
    speaker: str | None = None  # the speaker's name, if it is known
    starts_turn: bool = False  # The speaker changes here, even if neither speaker has a name.
    reason: str | None = None  # If set, this segment is rejected by itself, and no clip is joined across it.
    detail: str | None = None  # the explanation of `reason`, for the user


class Excerpt(NamedTuple):
    """A part of a recording between two cuts. It becomes a clip unless it has a reject reason."""

    start: int
    end: int
    text: str
    reason: str | None  # "too_short", "too_long" or its segment's own reason, or None for a clip
    speaker: str | None = None
    detail: str | None = None  # the explanation of its segment's own reason


def length_reject_reason(length: int, min_ms: int, max_ms: int) -> str | None:
    """Return "too_short" or "too_long" if a length in milliseconds is out of bounds, and otherwise None."""
    if length < min_ms:
        return "too_short"
    if length > max_ms:
        return "too_long"
    return None


def join_into_clips(segments: Sequence[SpeechSegment], min_ms: int, max_ms: int) -> list[Excerpt]:
    """Join consecutive segments into excerpts, with the cuts that have the lowest total cost.

    Every segment ends up in exactly one excerpt. An excerpt whose length is out of bounds has a reject reason. No
    excerpt has two speakers, and a segment with a reject reason of its own is an excerpt by itself.

    The segments are in order of time and do not overlap, except that a rejected segment may have any times.
    """
    last_excerpt_starts = _find_cheapest_cuts(segments, min_ms, max_ms)
    excerpts = []
    end_index = len(segments)
    while end_index > 0:  # Follow the best solution backward from the end of the recording.
        first_index = last_excerpt_starts[end_index]
        joined = segments[first_index:end_index]
        first = joined[0]
        end_ms = joined[-1].end
        text = join_texts(segment.text for segment in joined)
        reason = first.reason or length_reject_reason(end_ms - first.start, min_ms, max_ms)
        excerpts.append(Excerpt(first.start, end_ms, text, reason, first.speaker, first.detail))
        end_index = first_index
    return excerpts[::-1]


def is_same_turn(earlier: SpeechSegment, later: SpeechSegment) -> bool:
    """Return True if nothing shows that the speaker changes between two consecutive segments."""
    return earlier.speaker == later.speaker and not later.starts_turn


def _can_join(earlier: SpeechSegment, later: SpeechSegment) -> bool:
    """Return True if two consecutive segments may be in the same clip."""
    if earlier.reason or later.reason:
        return False
    return is_same_turn(earlier, later) and later.start - earlier.end <= LONGEST_SILENCE_MS


def _find_cheapest_cuts(segments: Sequence[SpeechSegment], min_ms: int, max_ms: int) -> list[int]:
    """Find the cheapest way to cut the first n segments, for every n, by dynamic programming.

    Item n of the result is the index of the segment that starts the last excerpt in that solution.

    A solution's cost is the `cut_cost` of each excerpt's last segment, plus a penalty for each excerpt whose length is
    out of bounds. Segments are never joined beyond `max_ms`, or where `_can_join` forbids it.

    The time is linear in the number of segments, however many of them fit in one clip. The segments at which a clip of
    an allowed length can start form a window that only moves forward, so its cheapest one is a sliding-window minimum.
    """
    best_costs = [0.0]  # Item n is the cost of the solution for the first n segments.
    last_excerpt_starts = [0]
    window: deque[int] = deque()  # Indices of segments that can start the clip. Their `best_costs` never decrease.
    first_too_short = 0  # An excerpt from this segment on, or from a later one, is still too short.
    for last, last_segment in enumerate(segments):
        if last > 0 and not _can_join(segments[last - 1], last_segment):
            window.clear()
            first_too_short = last
        while first_too_short <= last and last_segment.end - segments[first_too_short].start >= min_ms:
            while window and best_costs[window[-1]] > best_costs[first_too_short]:
                window.pop()
            window.append(first_too_short)
            first_too_short += 1
        while window and last_segment.end - segments[window[0]].start > max_ms:
            window.popleft()

        # Each option is a cost and the index of the excerpt's first segment. So in a tie, the longer excerpt wins.
        options = [(best_costs[window[0]], window[0])] if window else []
        dropped_starts = range(max(first_too_short, last + 1 - _MAX_DROPPED_SEGMENTS), last + 1)
        if not options and not dropped_starts:  # This segment is too long by itself.
            dropped_starts = range(last, last + 1)
        for first in dropped_starts:
            length_ms = last_segment.end - segments[first].start
            options.append((best_costs[first] + DROP_COST * (1 + length_ms / 1000), first))

        best_cost, best_first = min(options)
        best_costs.append(best_cost + last_segment.cut_cost)
        last_excerpt_starts.append(best_first)
    return last_excerpt_starts


def segments_from_vad(
    segments: NDArray[np.int64], strengths: NDArray[np.uint8], max_ms: int
) -> Iterator[SpeechSegment]:
    """Turn the result of `Vad.find_speech` into segments that have margins and cut costs.

    The longer the pause after a segment, the cheaper a cut there is. A segment longer than `max_ms` is split at its
    weakest points, where cuts cost more than in any pause.

    Args:
        segments: [segments, 2], the first and the end sample of each stretch of speech.
        strengths: The strength of speech in each VAD frame, in dB.
        max_ms: The greatest length of a clip.
    """
    times_ms = (segments * 1000 // RATE_HZ).tolist()
    inner_pauses_ms = [next_start - end for (_, end), (next_start, _) in pairwise(times_ms)]
    pauses_ms = [math.inf, *inner_pauses_ms, math.inf]
    recording_end_ms = (len(strengths) - 1) * FRAME_MS  # The last frame is partly padding, so it is not counted.
    for (speech_start, speech_end), (pause_before, pause_after) in zip(times_ms, pairwise(pauses_ms), strict=False):
        # A margin takes at most half of a pause, so that neighbouring segments do not overlap.
        margin_before = int(min(MARGIN_MS, (pause_before + 1) / 2))
        margin_after = int(min(MARGIN_MS, pause_after / 2))
        start = max(speech_start - margin_before, 0)
        end = min(speech_end + margin_after, recording_end_ms)
        # The limit above may shorten the margin, but must not remove any speech.
        end = max(end, speech_end)
        if end - start > max_ms:
            for dip_ms, dip_strength in _find_dips(strengths, start, end, max_ms):
                yield SpeechSegment(start, dip_ms, cut_cost=1 + dip_strength / _DIP_DB_PER_COST)
                start = dip_ms
        yield SpeechSegment(start, end, cut_cost=cost_of_cut_in_pause(pause_after))


def cost_of_cut_in_pause(pause_ms: float) -> float:
    """Return a cost that falls from 1 with no pause, through 0 at `GOOD_PAUSE_MS`, to a minimum of -1."""
    return max(1 - pause_ms / GOOD_PAUSE_MS, -1)


def _find_dips(strengths: NDArray[np.uint8], start_ms: int, end_ms: int, max_ms: int) -> Iterator[tuple[int, float]]:
    """Yield the time and the strength of the weakest point in each interval of some speech that has no pause.

    An interval is one second, or a quarter of `max_ms` if that is shorter.
    """
    # Skip two frames, so that the average below reads only frames that lie wholly after `start_ms`.
    first_frame = start_ms // FRAME_MS + 2
    frame_strengths = strengths[first_frame - 1 : end_ms // FRAME_MS].astype(np.float32)
    # Average over three frames, so that the brief silence in a stop consonant does not count as a dip.
    # Item 0 is centred on `first_frame`.
    smoothed = (frame_strengths[:-2] + frame_strengths[1:-1] + frame_strengths[2:]) / 3
    interval_frames = min(1000, max_ms // 4) // FRAME_MS
    for interval_start in range(0, len(smoothed), interval_frames):
        weakest = interval_start + int(smoothed[interval_start : interval_start + interval_frames].argmin())
        frame_centre_ms = (first_frame + weakest) * FRAME_MS + FRAME_MS // 2
        yield frame_centre_ms, float(smoothed[weakest])
