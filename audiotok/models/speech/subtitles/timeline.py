"""Place the text of subtitles in time, so that each piece of text stays with its own sound.

A *cue* is one subtitle, and a *segment* is the speech of one or more cues. A segment with a `reason` is rejected. A
cue *lingers* if it stays on the screen after its words have been said, while the next cue is shown below it. All lists
are sorted by start, and all times are whole milliseconds.
"""

import math
from bisect import bisect_left
from itertools import accumulate, pairwise

from audiotok.io.user_values import short_repr
from audiotok.models.speech.cutting import SpeechSegment, is_same_turn
from audiotok.models.speech.subtitles.cues import TIMING_TOLERANCE_MS, Cue, can_be_said_in
from audiotok.models.speech.text_joining import join_texts

_MIN_TITLE_MS = 7000  # Subtitlers show an ordinary cue for no longer than this.
_FAR_MORE_TEXT = 3  # the ratio of the other cues' characters to a title's


def separate_titles(cues: list[Cue]) -> tuple[list[Cue], list[SpeechSegment]]:
    """Return the cues that are not titles, and a rejected segment for each title.

    A title stays on the screen while two other cues come and go, and has less text than the cues under it. If it has
    far less, the second of those cues need only start.
    """
    shown = [cue for cue in cues if cue.end > cue.start]
    starts = [cue.start for cue in shown]
    # Item i is the earliest end among the cues from i on.
    earliest_ends = [*accumulate((cue.end for cue in reversed(shown)), min, initial=math.inf)][::-1]
    # Item i is the length of the text of the cues before i.
    characters_before = [*accumulate((len(cue.text) for cue in shown), initial=0)]

    def is_title(cue: Cue) -> bool:
        if cue.end - cue.start <= _MIN_TITLE_MS:
            return False
        first_index = bisect_left(starts, cue.start)
        first_end = earliest_ends[first_index]
        second_index = bisect_left(starts, first_end)
        end_index = bisect_left(starts, cue.end - TIMING_TOLERANCE_MS)
        other_characters = characters_before[end_index] - characters_before[first_index] - len(cue.text)
        if earliest_ends[second_index] <= cue.end:
            return other_characters > len(cue.text)
        return second_index < end_index and other_characters > _FAR_MORE_TEXT * len(cue.text)

    spoken_cues = []
    titles = []
    for cue in cues:
        if is_title(cue):
            detail = f"{short_repr(cue.text)} stays on the screen while other cues come and go"
            titles.append(SpeechSegment(cue.start, cue.end, text=cue.text, reason="title_cue", detail=detail))
        else:
            spoken_cues.append(cue)
    return spoken_cues, titles


def separate_late_segments(
    segments: list[SpeechSegment], recording_ms: int | None
) -> tuple[list[SpeechSegment], list[SpeechSegment]]:
    """Return the segments that are said in the recording, and the others, which are rejected.

    The last cue often stays on the screen after the audio has ended. It is kept if its text fits in the audio.
    """
    if recording_ms is None:
        return segments, []
    kept = []
    late = []
    for segment in segments:
        inside_ms = recording_ms - segment.start
        is_cut_off = segment.end > recording_ms + TIMING_TOLERANCE_MS and not can_be_said_in(segment.text, inside_ms)
        if inside_ms <= 0 or is_cut_off:
            late.append(segment._replace(reason="bad_span", detail=None))
        else:
            kept.append(segment)
    return kept, late


def most_cues_linger(segments: list[SpeechSegment]) -> bool:
    """Return True if most cues clearly overlap the next in the way that lingering cues do. Each segment is one cue."""
    lingering_count = sum(
        earlier.end - later.start > TIMING_TOLERANCE_MS and _may_linger(earlier, later)
        for earlier, later in pairwise(segments)
    )
    return lingering_count > len(segments) / 2


def _may_linger(earlier: SpeechSegment, later: SpeechSegment) -> bool:
    """Return True if all of a cue may have been said before the next cue, which overlaps it, starts."""
    outlasts_later = earlier.end > later.end + TIMING_TOLERANCE_MS
    has_time = can_be_said_in(earlier.text, later.start - earlier.start)
    has_other_name = earlier.speaker and later.speaker and earlier.speaker != later.speaker
    return has_time and not outlasts_later and not has_other_name


def resolve_overlaps(segments: list[SpeechSegment], cues_linger: bool) -> list[SpeechSegment]:
    """Return segments that do not overlap. Each of the given segments is one cue.

    Cues that clearly overlap are spoken at the same time, and become one segment. A cue that overlaps the next only a
    little, or that lingers, ends where the next one starts.
    """
    if not segments:
        return []
    resolved = []
    group = [segments[0]]  # the cues that are spoken at the same time
    group_end = segments[0].end
    for previous, segment in pairwise(segments):
        overlap_ms = group_end - segment.start
        starts_together = overlap_ms > 0 and segment.start == previous.start
        only_lingers = cues_linger and group_end <= segment.end + TIMING_TOLERANCE_MS and _may_linger(previous, segment)
        if starts_together or (overlap_ms > TIMING_TOLERANCE_MS and not only_lingers):
            group.append(segment)
            group_end = max(group_end, segment.end)
        else:
            resolved.append(_merge_simultaneous(group, end=min(group_end, segment.start)))
            group = [segment]
            group_end = segment.end
    resolved.append(_merge_simultaneous(group, group_end))
    return resolved


def _merge_simultaneous(group: list[SpeechSegment], end: int) -> SpeechSegment:
    """Return one segment for cues that are spoken at the same time. It is rejected if they have several speakers."""
    merged = group[0]._replace(end=end, text=join_texts(segment.text for segment in group))
    if all(is_same_turn(earlier, later) and not later.reason for earlier, later in pairwise(group)):
        return merged
    return merged._replace(speaker=None, reason="several_speakers", detail="the cues of several speakers overlap")


def insert_rejected(segments: list[SpeechSegment], rejected: list[SpeechSegment]) -> list[SpeechSegment]:
    """Put each rejected segment at the boundary between two segments that is nearest to its start."""
    timed = [((segment.start + segment.end) / 2, segment) for segment in segments]
    timed += [(segment.start, segment) for segment in rejected]
    return [segment for _, segment in sorted(timed, key=lambda time_and_segment: time_and_segment[0])]
