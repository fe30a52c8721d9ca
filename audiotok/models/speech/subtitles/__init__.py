"""Turn SubRip (.srt), WebVTT (.vtt) and SubStation (.ass, .ssa) subtitles into the speech that they stand for.

A *cue* is one subtitle: a start, an end and some lines of text. A *segment* is a stretch of speech with its text and
its speaker. All times are whole milliseconds. The modules of this package run in this order:

    formats.py    reads the cues from the file's text
    markup.py     removes the tags, escapes and invisible characters from a cue's text
    repeats.py    removes the repeats of text that several cues show
    notes.py      removes notes such as [Music], which nobody says
    speakers.py   finds who speaks, and uses labels.py to remove labels such as NAME:
    timeline.py   deals with titles, with cues that overlap, and with cues past the recording's end
"""

from typing import NamedTuple

from audiotok.models.speech.alignment.sentence_ends import ends_with_punctuation, ends_with_terminal_mark
from audiotok.models.speech.cutting import SpeechSegment
from audiotok.models.speech.subtitles.cues import TIMING_TOLERANCE_MS
from audiotok.models.speech.subtitles.formats import read_cues
from audiotok.models.speech.subtitles.notes import remove_notes
from audiotok.models.speech.subtitles.repeats import remove_repeats
from audiotok.models.speech.subtitles.speakers import assign_speakers
from audiotok.models.speech.subtitles.timeline import (
    insert_rejected,
    most_cues_linger,
    resolve_overlaps,
    separate_late_segments,
    separate_titles,
)

__all__ = ["TIMING_TOLERANCE_MS", "Subtitles", "parse_subtitles", "prefer_sentence_ends", "read_subtitles"]

_UNSURE_LABELS_WARNING = "Subtitles whose captions keep a `Name:` that may be a speaker's label (write it as `NAME:`)"
_LINGERING_WARNING = "Subtitles in which most cues overlap, so that each cue was ended where the next one starts"
_UNPUNCTUATED_WARNING = "Subtitles that have no full stops, so that their clips may end inside a sentence"
_COST_AFTER_CLAUSE = 3
_COST_INSIDE_CLAUSE = 6


class Subtitles(NamedTuple):
    """The speech in a subtitle file."""

    segments: list[SpeechSegment]  # In order of time. Those with no reject reason do not overlap.
    warnings: list[str]  # The guesses that the user should know of. Each is a plural phrase with no full stop.


def read_subtitles(text: str, recording_ms: int | None = None) -> Subtitles:
    """Return the speech in a subtitle file. `recording_ms` is the length of its recording, if that is known.

    A cue that cannot be used becomes a segment with a reject reason. Raise BadInput if no cue can be read.
    """
    cues, bad_cues = read_cues(text)
    cues = remove_repeats(sorted(cues, key=lambda cue: cue.start))
    cues = remove_notes(cues)
    cues, titles = separate_titles(cues)
    segments, has_unsure_labels = assign_speakers(cues)
    segments, late_segments = separate_late_segments(segments, recording_ms)
    cues_linger = most_cues_linger(segments)
    segments = resolve_overlaps(segments, cues_linger)

    warnings = []
    if has_unsure_labels:
        warnings.append(_UNSURE_LABELS_WARNING)
    if cues_linger:
        warnings.append(_LINGERING_WARNING)
    return Subtitles(insert_rejected(segments, bad_cues + titles) + late_segments, warnings)


def prefer_sentence_ends(subtitles: Subtitles) -> Subtitles:
    """Make it costly to cut after a segment that does not end a sentence, so that a sentence's cues are joined."""
    if not any(ends_with_terminal_mark(segment.text) for segment in subtitles.segments):
        return subtitles._replace(warnings=[*subtitles.warnings, _UNPUNCTUATED_WARNING])
    segments = []
    for segment in subtitles.segments:
        if ends_with_terminal_mark(segment.text):
            segments.append(segment)
        elif ends_with_punctuation(segment.text):
            segments.append(segment._replace(cut_cost=_COST_AFTER_CLAUSE))
        else:
            segments.append(segment._replace(cut_cost=_COST_INSIDE_CLAUSE))
    return subtitles._replace(segments=segments)


def parse_subtitles(text: str) -> list[SpeechSegment]:
    """Return only the segments of `read_subtitles`."""
    return read_subtitles(text).segments
