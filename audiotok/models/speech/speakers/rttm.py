"""Read speaker turns from an RTTM file, which is what pyannote, NeMo and Kaldi write.

    SPEAKER talk 1 6.690 0.430 <NA> <NA> ann <NA> <NA>

The fields that matter are the recording's name, its channel, the start and length in seconds, and the speaker. A *turn*
is a stretch in which one person speaks, or one that is to be left out. *VAD* is voice activity detection. All times in
the code are whole milliseconds.
"""

import math
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from audiotok.errors import BadInput
from audiotok.io.user_values import short_repr
from audiotok.models.speech.cutting import SpeechSegment, cost_of_cut_in_pause, segments_from_vad
from audiotok.models.speech.speakers.one_voice import rejected_segment
from audiotok.models.speech.speakers.turns import NOT_IN_RTTM, OVERLAP, SpeakerTurns, Turn
from audiotok.models.speech.vad import FRAME_MS, RATE_HZ

BAD_RTTM = "bad_rttm"
TIMING_TOLERANCE_MS = 250  # Speech that is this near to a turn is not reported as unlabelled.
MAX_OVERRUN_MS = 1000  # A turn that runs further past the recording's end gets a warning.
MAX_SECONDS = 1e7

# The recording's and the speaker's names may have spaces, although the format does not allow it.
_SPEAKER_LINE = re.compile(
    r"SPEAKER\s+(?P<recording>\S.*?)\s+(?P<channel>\S+)\s+(?P<start>\S+)\s+(?P<length>\S+)\s+<NA>\s+\S+\s+(?P<rest>.+)",
    re.IGNORECASE,
)
_MAX_LINE_CHARACTERS = 1000
_UNUSED_LAST_FIELDS = re.compile(r"(\s+(<NA>|\d*\.\d+)){1,2}$", re.IGNORECASE)  # a confidence and a look-ahead time
# The format has these other types of line, which say nothing about turns.
_OTHER_TYPES = (
    *("SPKR-INFO", "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH"),
    *("FILLER", "EDIT", "IP", "SU", "CB", "A/P"),
)
_NUMBERED_SPEAKER = re.compile(r"(speaker|spk|spkr|s)?[ _-]?\d{1,2}", re.IGNORECASE)

_OVERRUN_WARNING = "Recordings whose RTTM file has turns past their end (is it the right file?)"
_NUMBERED_WARNING = (
    "Recordings whose RTTM file only numbers its speakers, so that the same name in another recording may be another "
    "person"
)


class _Line(NamedTuple):
    recording: str
    channel: str
    turn: Turn


def read_rttm(text: str, file_name: str, channel: int | None = None) -> list[Turn]:
    """Return the turns that an RTTM file lists, which may overlap. Raise BadInput if the file cannot be used.

    If the file is about several recordings, only those lines count that have the name in `file_name`. If it is about
    several channels, and `channel` (counted from 0) is given, only that channel's lines count.
    """
    lines = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        is_comment = line.startswith((";", "#"))
        if line and not is_comment and line.split()[0].upper() not in _OTHER_TYPES:
            lines.append(_parse_line(line, number))
    if not lines:
        raise BadInput(BAD_RTTM, "it has no SPEAKER lines")

    if len({line.recording for line in lines}) > 1:
        lines = _lines_of_recording(lines, file_name)
    channels = sorted({line.channel for line in lines})
    if channel is not None and len(channels) > 1:
        lines = [line for line in lines if channels.index(line.channel) == channel]
    return [line.turn for line in lines]


def _parse_line(line: str, number: int) -> _Line:
    match = _SPEAKER_LINE.fullmatch(line) if len(line) <= _MAX_LINE_CHARACTERS else None
    speaker = unicodedata.normalize("NFC", _UNUSED_LAST_FIELDS.sub("", match["rest"])) if match else ""
    if speaker.upper() == "<NA>":
        raise BadInput(BAD_RTTM, f"line {number} names no speaker")
    if not match or "<NA>" in speaker.upper():  # It may be two lines with no line break between them.
        example = "SPEAKER talk 1 6.69 0.43 <NA> <NA> ann <NA> <NA>"
        raise BadInput(BAD_RTTM, f"line {number} is {short_repr(line)}, and should be like `{example}`")
    start_s = _parse_seconds(match["start"], number)
    end_s = start_s + _parse_seconds(match["length"], number)
    return _Line(match["recording"], match["channel"], Turn(round(1000 * start_s), round(1000 * end_s), speaker))


def _parse_seconds(field: str, line_number: int) -> float:
    try:
        seconds = float(field.replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < MAX_SECONDS:
        raise BadInput(BAD_RTTM, f"line {line_number} has {short_repr(field)} where it should have seconds")
    return seconds


def _lines_of_recording(lines: list[_Line], file_name: str) -> list[_Line]:
    """Return the lines about the recording that the RTTM file is named after. Its name there may have a suffix."""

    def spellings(name: str) -> set[str]:
        folded = unicodedata.normalize("NFC", name).casefold()
        return {folded, posixpath.splitext(folded)[0]}

    recording = posixpath.splitext(file_name)[0]
    own_lines = [line for line in lines if line.recording == recording]
    own_lines = own_lines or [line for line in lines if spellings(line.recording) & spellings(recording)]
    if len({line.recording for line in own_lines}) != 1:
        raise BadInput(BAD_RTTM, f"it is about several recordings, and none is plainly {short_repr(recording)}")
    return own_lines


def turns_from_rttm(
    listed_turns: Sequence[Turn], vad_segments: NDArray[np.int64], recording_ms: int
) -> tuple[SpeakerTurns, list[str]]:
    """Return turns that do not overlap, and warnings. `vad_segments` shows which speech the file leaves out."""
    warnings = []
    if any(turn.end > recording_ms + MAX_OVERRUN_MS for turn in listed_turns):
        warnings.append(_OVERRUN_WARNING)
    if any(_NUMBERED_SPEAKER.fullmatch(turn.speaker or "") for turn in listed_turns):
        warnings.append(_NUMBERED_WARNING)
    inside = [turn._replace(end=min(turn.end, recording_ms)) for turn in listed_turns if turn.start < recording_ms]
    turns = _resolve_overlaps(inside)
    turns += _unlabelled_speech(turns, vad_segments * 1000 // RATE_HZ, recording_ms)
    return SpeakerTurns(sorted(turns, key=lambda turn: turn.start), [], is_from_rttm=True), warnings


def _resolve_overlaps(listed_turns: Sequence[Turn]) -> list[Turn]:
    """Return a turn for each stretch in which one person speaks, and an overlap for each in which several do."""
    events = [(turn.start, 1, turn.speaker) for turn in listed_turns]
    events += [(turn.end, -1, turn.speaker) for turn in listed_turns]
    open_turns: Counter[str | None] = Counter()  # by speaker
    turns: list[Turn] = []
    for (time, step, speaker), (next_time, _, _) in pairwise(sorted(events)):
        open_turns[speaker] += step
        if not open_turns[speaker]:
            del open_turns[speaker]
        if next_time == time or not open_turns:
            continue
        if len(open_turns) == 1:
            turns.append(Turn(time, next_time, next(iter(open_turns))))
        elif turns and turns[-1].reason and turns[-1].end == time:
            turns[-1] = turns[-1]._replace(end=next_time)
        else:
            turns.append(Turn(time, next_time, reason=OVERLAP))
    return turns


def _unlabelled_speech(turns: list[Turn], speech_ms: NDArray[np.int64], recording_ms: int) -> list[Turn]:
    """Return a turn to leave out for each stretch of speech that lies between the file's turns."""
    gap_starts = [0, *(turn.end + TIMING_TOLERANCE_MS for turn in turns)]
    gap_ends = [*(turn.start - TIMING_TOLERANCE_MS for turn in turns), recording_ms]
    return [
        Turn(start, end, reason=NOT_IN_RTTM)
        for gap_start, gap_end in zip(gap_starts, gap_ends, strict=True)
        for start, end in _spans_within(speech_ms, gap_start, gap_end).tolist()
        if end - start > TIMING_TOLERANCE_MS
    ]


def _spans_within(spans: NDArray[np.int64], start: int, end: int) -> NDArray[np.int64]:
    """Return the parts of some ordered spans, [spans, 2], that lie between two times."""
    return spans[spans[:, 1].searchsorted(start, side="right") : spans[:, 0].searchsorted(end)].clip(start, end)


def segments_from_rttm(
    turns: list[Turn], vad_segments: NDArray[np.int64], strengths: NDArray[np.uint8], max_ms: int
) -> Iterator[SpeechSegment]:
    """Yield a segment for each turn, or several that end at its pauses if it is longer than `max_ms`."""
    next_starts = [*(turn.start for turn in turns[1:]), len(strengths) * FRAME_MS]
    for turn, next_start in zip(turns, next_starts, strict=False):
        whole = SpeechSegment(turn.start, turn.end, cost_of_cut_in_pause(next_start - turn.end), speaker=turn.speaker)
        if turn.reason:
            yield rejected_segment(whole, turn.reason)
        elif turn.end - turn.start <= max_ms:
            yield whole
        else:
            yield from _split_at_pauses(whole, vad_segments, strengths, max_ms)


def _split_at_pauses(
    whole: SpeechSegment, vad_segments: NDArray[np.int64], strengths: NDArray[np.uint8], max_ms: int
) -> Iterator[SpeechSegment]:
    """Yield the parts of a long turn. If the VAD found no speech in it, they end where its sound is weakest."""
    start_sample, end_sample = whole.start * RATE_HZ // 1000, whole.end * RATE_HZ // 1000
    speech = _spans_within(vad_segments, start_sample, end_sample)
    if not len(speech):
        speech = np.array([[start_sample, end_sample]])
    for part in segments_from_vad(speech, strengths, max_ms):
        start, end = max(part.start, whole.start), min(part.end, whole.end)
        if start < end:
            yield part._replace(start=start, end=end, speaker=whole.speaker)
