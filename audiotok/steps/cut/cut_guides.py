"""What the cuts of one recording must respect, besides its speech and the limits on a clip's length."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from audiotok.ingest.edits.read_edits import split_span
from audiotok.models.speech.fixed_spans import Span
from audiotok.models.speech.speakers.turns import SpeakerTurns


class CutGuides(NamedTuple):
    """A recording's speaker turns and its edited spans. A stage that chooses cuts gets them as JSON.

    An *edited span* is the start and end of a clip that the user's edits name. That clip must keep those times.
    """

    speaker_turns: SpeakerTurns | None = None
    edited_spans: tuple[Span, ...] = ()
    recording_ms: int = 0

    @classmethod
    def from_json(cls, text: str | None) -> "CutGuides":
        if text is None:
            return cls()
        turns, spans, recording_ms = json.loads(text)
        speaker_turns = SpeakerTurns.from_json(turns) if turns else None
        return cls(speaker_turns, tuple((start, end) for start, end in spans), recording_ms)


def guides_as_json(turns_json: str | None, edited_spans: Iterable[Span], recording_seconds: float) -> str | None:
    """Return what `CutGuides.from_json` reads, or None if there is nothing. A span past the end is left out."""
    recording_ms = math.ceil(recording_seconds * 1000)
    spans = sorted(span for span in edited_spans if span[1] <= recording_ms)
    return json.dumps([turns_json, spans, recording_ms]) if turns_json or spans else None


def spans_by_recording(edited_ids: Iterable[str]) -> dict[str, list[Span]]:
    """Return the spans in these clip ids, in milliseconds, under the id of each one's recording."""
    spans = defaultdict(list)
    for clip_id in edited_ids:
        recording, seconds = split_span(clip_id)
        if seconds is None:
            continue
        start, end = (round(1000 * time) for time in seconds)
        if start < end and (start / 1000, end / 1000) == seconds:  # Cuts are at whole milliseconds.
            spans[recording].append((start, end))
    return dict(spans)
