"""Read the cues from the text of a subtitle file. The format is detected from the text, not from the file's name.

A *cue* is one subtitle. A *bad cue* is one whose times cannot be used. It is returned as a rejected segment of no
length, at the end of the cue before it. All times are whole milliseconds.

pysubs2 reads SubStation. Its reader of SubRip and WebVTT is not used, because it puts cue names, NOTE blocks and the
cues whose timing has a typo into the text of the cue before them.
"""

import re
import warnings
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import pysubs2

from audiotok.errors import BadInput
from audiotok.io.user_values import short_repr
from audiotok.models.speech.cutting import SpeechSegment
from audiotok.models.speech.subtitles.cues import Cue
from audiotok.models.speech.subtitles.markup import make_cue

_TIME = r"(?:(\d{1,4}):)?(\d{1,2}):(\d{1,2})(?:[.,](\d{1,3}))?"  # groups: hours, minutes, seconds, fraction
_TIMING_LINE = re.compile(rf"\s*{_TIME}\s*(?:-+ ?>|[\u2013—]>|→)\s*{_TIME}(?:\s.*)?")
# This also matches a timing line that has a typo, so that the typo is reported and not read as text.
_LOOKS_LIKE_TIMING = re.compile(
    r"\s*(?:(?:[\s\d:.,-]*:[\s\d:.,]*|\S*\d:\d\S*\s*)-->|(?:\d+:)+\d\d[.,]\d{3}\s*[-\d\u2013—→>])"
)
_MAX_TIMING_CHARS = 100  # Only this much of a line is tested, which bounds the time that the pattern above takes.
_METADATA_BLOCK = re.compile(r"(?:NOTE|STYLE|REGION)\b")  # WebVTT's blocks that are not cues
_WEBVTT_HEADER = re.compile(r"WEBVTT\b")
# If a file does not end with a line break, a file that is appended to it starts in the middle of a line.
_APPENDED_FILE_START = re.compile(r"(?<=\S)(?=WEBVTT\r?$|\ufeff1\r?$)", re.MULTILINE)
# In the header of a piece of a stream, this says that the cue time LOCAL is the stream's time MPEGTS.
_STREAM_TIME = re.compile(r"MPEGTS:(\d{1,12})")
_LOCAL_TIME = re.compile(rf"LOCAL:{_TIME}")
_STREAM_TICKS_PER_MS = 90

_SUBSTATION_FIELDS = 10  # in a line of dialogue; the last is the text
_SUBSTATION_COMMENT = re.compile(r"\{(?!\\)[^{}]*\}")  # A style code has a backslash after its brace.
_SUBSTATION_DRAWING = re.compile(r"\\p[1-9]")


class _ParsedCue(NamedTuple):
    """A cue, or the explanation of why it is bad, and where it is in the file."""

    cue: Cue | str
    line_number: int
    part: int = 0  # If several files were joined end to end, this number grows with each.


def read_cues(text: str) -> tuple[list[Cue], list[SpeechSegment]]:
    """Return the cues that have any text, in the file's order, and the bad cues. Raise BadInput if none is good."""
    text = _APPENDED_FILE_START.sub("\n", text)
    lines = [line.lstrip("\ufeff") for line in _split_lines(text)]
    is_substation = any(line.strip().lower() == "[events]" for line in lines)
    parsed_cues = _read_substation(lines) if is_substation else _reject_restarted_parts(_read_timed_blocks(lines))

    cues: list[Cue] = []
    bad_cues = []
    for cue, line_number, _ in parsed_cues:
        if isinstance(cue, Cue) and cue.end < cue.start:
            cue = "ends before it starts"
        if isinstance(cue, str):
            time = cues[-1].end if cues else 0
            bad_cues.append(SpeechSegment(time, time, reason="bad_cue", detail=f"the cue at line {line_number} {cue}"))
        elif cue.lines:
            cues.append(cue)
    if not cues:
        raise BadInput("bad_subtitles", bad_cues[0].detail if bad_cues else "it has no timed text")
    return cues, bad_cues


def _split_lines(text: str) -> list[str]:
    """Split at any system's line breaks. Text that was converted for Windows twice has two CRs before each LF."""
    return [line for ended_by_lf in text.split("\n") for line in ended_by_lf.rstrip("\r").split("\r")]


def _read_substation(lines: list[str]) -> Iterator[_ParsedCue]:
    """Yield the dialogue of a SubStation file. Each line is parsed by itself, so that only a bad line is lost."""
    for line_number, line in enumerate(lines, 1):
        if not line.lstrip().startswith("Dialogue:"):
            continue
        try:
            event = _parse_dialogue(line)
        except ValueError:
            yield _ParsedCue("is not like Dialogue: 0,0:01:02.50,0:01:04.00,Style,Name,0,0,0,,Text", line_number)
            continue
        if not _SUBSTATION_DRAWING.search(event.text):
            text = _SUBSTATION_COMMENT.sub("", event.text).replace(r"\n", "\n")
            yield _ParsedCue(make_cue(max(event.start, 0), event.end, text, voice=event.name), line_number)


def _parse_dialogue(line: str) -> pysubs2.SSAEvent:
    """Parse one line of SubStation dialogue. Raise ValueError if it lacks a field or has an invalid time."""
    if line.count(",") < _SUBSTATION_FIELDS - 1:  # pysubs2 would give the missing fields default values.
        raise ValueError(line)
    with warnings.catch_warnings(action="ignore"):  # It warns of an invalid layer or margin, and neither is used.
        [event] = pysubs2.SSAFile.from_string(line, format_="ass").events
    return event


def _read_timed_blocks(lines: list[str]) -> Iterator[_ParsedCue]:
    """Yield the cues of a SubRip or WebVTT file. In both formats, a cue is a timing line with its text below it."""
    timing_indices = [index for index, line in enumerate(lines) if _LOOKS_LIKE_TIMING.match(line[:_MAX_TIMING_CHARS])]
    is_webvtt = any(_WEBVTT_HEADER.match(line) for line in lines)
    lines_above = lines[: timing_indices[0]] if timing_indices else []
    first_offset = _stream_offset(lines_above) or 0
    offset = first_offset
    part = 0
    # A cue's text lies between its own timing line and the next timing line, or the end of the file.
    for index, next_index in pairwise([*timing_indices, len(lines)]):
        if any(_WEBVTT_HEADER.match(line) for line in lines_above) or lines_above[-1:] == ["1"]:
            part += 1
            new_offset = _stream_offset(lines_above)
            offset = offset if new_offset is None else new_offset
        lines_below = lines[index + 1 : next_index]
        body = lines_below if next_index == len(lines) else _without_next_identifier(lines_below)
        text_lines, untimed_row = _split_body(body, is_webvtt)

        if timing := _TIMING_LINE.fullmatch(lines[index]):
            start = max(_to_milliseconds(*timing.groups()[:4]) + offset - first_offset, 0)
            end = _to_milliseconds(*timing.groups()[4:]) + offset - first_offset
            yield _ParsedCue(make_cue(start, end, "\n".join(text_lines)), index + 1, part)
        else:
            problem = f"has no timing like 00:01:02,500 --> 00:01:04,000: {short_repr(lines[index])}"
            yield _ParsedCue(problem, index + 1, part)
        if untimed_row is not None:
            yield _ParsedCue("has no timing line", index + 2 + untimed_row, part)
        lines_above = lines_below


def _to_milliseconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> int:
    """Convert the parts of a time to milliseconds. `fraction` holds the digits after the decimal point."""
    total_seconds = (int(hours or 0) * 60 + int(minutes)) * 60 + int(seconds)
    milliseconds = int((fraction or "").ljust(3, "0"))  # The fraction "5" means 500 ms.
    return total_seconds * 1000 + milliseconds


def _stream_offset(header_lines: list[str]) -> int | None:
    """Return what a header's X-TIMESTAMP-MAP adds to the times of its cues, or None if it has no such line."""
    for line in header_lines:
        if line.startswith("X-TIMESTAMP-MAP"):
            stream_time = _STREAM_TIME.search(line)
            local_time = _LOCAL_TIME.search(line)
            if stream_time and local_time:
                return int(stream_time[1]) // _STREAM_TICKS_PER_MS - _to_milliseconds(*local_time.groups())
    return None


def _without_next_identifier(lines: list[str]) -> list[str]:
    """Return the lines between two timing lines, without the number or the name of the second cue."""
    if not lines:
        return lines
    ends_with_number = lines[-1].strip().isdecimal()
    # A name is a single line after a blank line. But YouTube starts a cue's own text with a line of one space.
    ends_with_name = lines[-2:-1] == [""] or (len(lines) > 2 and lines[-2].isspace())
    return lines[:-1] if ends_with_number or ends_with_name else lines


def _split_body(lines: list[str], is_webvtt: bool) -> tuple[list[str], int | None]:
    """Return a cue's own text among the lines below its timing, and the index of any cue there that has no timing."""
    text_lines: list[str] = []
    for row, line in enumerate(lines):
        follows_blank_line = row > 0 and not lines[row - 1]
        if _WEBVTT_HEADER.match(line) or (follows_blank_line and _METADATA_BLOCK.match(line)):
            break
        if not line.strip():
            continue
        # A blank line ends a cue in WebVTT. SubRip has blank lines inside cues too, so there a number must follow.
        is_number = line.strip().isdecimal()
        if follows_blank_line and text_lines and (is_webvtt or is_number):
            has_text = not is_number or any(later_line.strip() for later_line in lines[row + 1 :])
            return text_lines, row if has_text else None
        text_lines.append(line)
    return text_lines, None


def _reject_restarted_parts(parsed_cues: Iterator[_ParsedCue]) -> Iterator[_ParsedCue]:
    """Reject the cues of each appended file whose times start again, because its place in the recording is unknown.

    A cue that is also in an earlier part does not count, since the pieces of a stream repeat the cues at their edges.
    """
    seen: set[Cue] = set()
    earlier_starts: list[int] = []  # the first and the last start in the parts so far
    for _, group in groupby(parsed_cues, key=lambda parsed: parsed.part):
        part = list(group)
        new_cues = {cue for cue, _, _ in part if isinstance(cue, Cue) and cue.lines and cue not in seen}
        starts = [cue.start for cue in new_cues]
        if starts and earlier_starts and min(starts) < earlier_starts[-1] and max(starts) > earlier_starts[0]:
            problem = "is in an appended file whose times start again"
            yield from (parsed._replace(cue=problem) if parsed.cue in new_cues else parsed for parsed in part)
            continue
        yield from part
        if starts:
            seen |= new_cues
            earlier_starts = [min(starts + earlier_starts), max(starts + earlier_starts)]
