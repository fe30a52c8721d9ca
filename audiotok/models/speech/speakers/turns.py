"""Divide a recording into speaker turns, from what the segmentation model found and from the pauses in the speech.

A *turn* is a stretch in which one person speaks, or one that must be left out, as when two people speak at once. A
*pause* is where voice activity detection (VAD) found no speech. All times are whole milliseconds.
"""

import json
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from audiotok.models.speech.alignment.word_gaps import smooth_strengths, weakest_point_ms
from audiotok.models.speech.speakers.segmentation import Segmentation, VoiceChange
from audiotok.models.speech.vad import FRAME_MS, RATE_HZ

# These are the reject reasons of speech that is left out.
OVERLAP = "overlap"
SEVERAL_SPEAKERS = "several_speakers"
NOT_IN_RTTM = "not_in_rttm"

# A change with this score ends a turn, even in the middle of a sentence. One with a lower score counts only at a pause,
# and there it only keeps two segments out of one clip.
SURE_CHANGE_SCORE = 0.2
PAUSE_SEARCH_MS = 200  # A change moves to a pause that is this near.
DIP_SEARCH_MS = 60  # With no such pause, it moves to the weakest speech that is this near.
OVERLAP_MARGIN_MS = 50


class Turn(NamedTuple):
    start: int
    end: int
    speaker: str | None = None  # Only an RTTM file gives names.
    reason: str | None = None  # one of the reject reasons above, if the speech is to be left out


class SpeakerTurns(NamedTuple):
    """The turns of one recording, which are in order and do not overlap."""

    turns: list[Turn]
    possible_changes: list[int]  # the middle of each pause at which the speaker may change within a turn, in order
    is_from_rttm: bool = False

    @classmethod
    def from_json(cls, text: str) -> "SpeakerTurns":
        turns, possible_changes, is_from_rttm = json.loads(text)
        return cls([Turn(*fields) for fields in turns], possible_changes, is_from_rttm)


def turns_from_segmentation(
    segmentation: Segmentation, vad_segments: NDArray[np.int64], strengths: NDArray[np.uint8]
) -> SpeakerTurns:
    """Return a recording's turns. The two arrays are the result of `Vad.find_speech`."""
    speech_ms = vad_segments * 1000 // RATE_HZ
    pauses = np.stack([speech_ms[:-1, 1], speech_ms[1:, 0]], axis=1)
    smoothed_strengths = smooth_strengths(strengths)

    # A break is what separates two turns. It is a pause, an instant or an overlap. Only an overlap has a reason.
    breaks = [
        Turn(start - OVERLAP_MARGIN_MS, end + OVERLAP_MARGIN_MS, reason=OVERLAP) for start, end in segmentation.overlaps
    ]
    possible_changes = set()
    for change in segmentation.changes:
        pause = _pause_at(change, pauses)
        if change.score < SURE_CHANGE_SCORE:
            if pause:
                possible_changes.add((pause.start + pause.end) // 2)
        elif pause:
            breaks.append(pause)
        else:
            dip = weakest_point_ms(smoothed_strengths, change.start - DIP_SEARCH_MS, change.end + DIP_SEARCH_MS)
            breaks.append(Turn(dip, dip))
    return SpeakerTurns(_turns_between(breaks, len(strengths) * FRAME_MS), sorted(possible_changes))


def _pause_at(change: VoiceChange, pauses: NDArray[np.int64]) -> Turn | None:
    """Return the pause that shares most time with a change, or else the nearest, or None if none is near."""
    first = pauses[:, 1].searchsorted(change.start - PAUSE_SEARCH_MS)
    near = pauses[first : pauses[:, 0].searchsorted(change.end + PAUSE_SEARCH_MS)]
    if not len(near):
        return None
    shared_ms = np.minimum(near[:, 1], change.end) - np.maximum(near[:, 0], change.start)
    return Turn(*near[shared_ms.argmax()].tolist())


def _turns_between(breaks: list[Turn], recording_ms: int) -> list[Turn]:
    """Return a turn for each overlap, and one for each stretch that lies between two breaks."""
    turns: list[Turn] = []
    position = 0
    for start, end, _, reason in sorted(breaks, key=lambda turn: turn.start):
        if start > position:
            turns.append(Turn(position, start))
        if reason and turns and turns[-1].reason and start <= turns[-1].end:
            turns[-1] = turns[-1]._replace(end=max(end, turns[-1].end))
        elif reason:
            turns.append(Turn(max(start, 0), end, reason=reason))
        position = max(position, end)
    if position < recording_ms:
        turns.append(Turn(position, recording_ms))
    return turns
