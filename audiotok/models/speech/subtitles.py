"""Parse SubRip (.srt) and WebVTT (.vtt) subtitles into speech segments that do not overlap.

A *cue* is one subtitle: a timing line, followed by some lines of text. All times are whole milliseconds.
"""

import html
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from audiotok.errors import BadInput
from audiotok.io.user_values import short_repr
from audiotok.models.speech.cutting import SpeechSegment

TIMING_TOLERANCE_MS = 250  # Two cues with a smaller overlap or gap than this are meant to follow each other directly.

_TIME = r"(?:(\d{1,4}):)?(\d{1,2}):(\d{1,2})(?:[.,](\d{1,3}))?"  # groups: hours, minutes, seconds, fraction
_TIMING_LINE = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}(?:\s.*)?")
# This also matches a timing line that has a typo, so that the typo is reported and not read as text.
_LOOKS_LIKE_TIMING = re.compile(r"[\s\d:.,-]*:[\s\d:.,]*-+\s*>")
_MAX_TIMING_CHARS = 100  # Only this much of a line is tested, which bounds the time that the pattern above takes.
_MARKUP = re.compile(
    r"</?(?:[ibucv]|font|lang|ruby)(?:[ .][^<>]{0,200})?>"  # tags for style, speaker and language
    r"|<[\d:.]+>"  # the time of a single word
    r"|<rt>[^<]*</rt>"  # a pronunciation guide, with its text
    r"|\{\\[^{}]*\}",  # a style code such as {\an8}
    re.IGNORECASE,
)
_NOT_SPEECH = re.compile(r"(?:\[[^][]*\]|\([^()]*\)|[\s♪♫>-])*")  # such as [Music] or (applause)
_METADATA_BLOCK = re.compile(r"(?:NOTE|STYLE|REGION)\b")  # WebVTT's blocks that are not cues


class _Cue(NamedTuple):
    start: int
    end: int
    lines: list[str]  # never empty


def parse_subtitles(text: str) -> list[SpeechSegment]:
    """Return the speech in a subtitle file, as segments in order of time. Raise BadInput if the file is malformed."""
    cues = sorted(_parse_cues(text), key=lambda cue: cue.start)
    if not cues:
        raise _bad_subtitles("it has no timed text")
    return _cues_to_segments(_remove_rolling_repeats(cues))


def _bad_subtitles(detail: str) -> BadInput:
    return BadInput("bad_subtitles", detail)


def _parse_cues(text: str) -> Iterator[_Cue]:
    """Yield the cues that have any text, in the file's order."""
    lines = [line.lstrip("\ufeff") for line in re.split(r"\r*\n|\r", text)]  # without any byte order marks
    timing_indices = [index for index, line in enumerate(lines) if _LOOKS_LIKE_TIMING.match(line[:_MAX_TIMING_CHARS])]
    # A cue's text lies between its own timing line and the next timing line, or the end of the file.
    for index, next_index in pairwise([*timing_indices, len(lines)]):
        start, end = _parse_timing(lines[index], line_number=index + 1)
        text_lines = _cue_text(lines[index + 1 : next_index], is_last_cue=next_index == len(lines))
        if text_lines:
            yield _Cue(start, end, text_lines)


def _parse_timing(line: str, line_number: int) -> tuple[int, int]:
    """Return the start and the end that a timing line gives. Raise BadInput if they are invalid."""
    match = _TIMING_LINE.fullmatch(line)
    if not match:
        raise _bad_subtitles(f"line {line_number} is no timing like 00:01:02,500 --> 00:01:04,000: {short_repr(line)}")
    start = _to_milliseconds(*match.groups()[:4])
    end = _to_milliseconds(*match.groups()[4:])
    if end < start:
        raise _bad_subtitles(f"the cue at line {line_number} ends before it starts")
    return start, end


def _to_milliseconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> int:
    """Convert the parts of a time to milliseconds. `fraction` holds the digits after the decimal point."""
    total_seconds = (int(hours or 0) * 60 + int(minutes)) * 60 + int(seconds)
    milliseconds = int((fraction or "").ljust(3, "0"))  # The fraction "5" means 500 ms.
    return total_seconds * 1000 + milliseconds


def _cue_text(lines: list[str], is_last_cue: bool) -> list[str]:
    """Return a cue's lines of text, without markup or blank lines.

    `lines` is everything between this cue's timing line and the next. So it may end with a metadata block, and with the
    next cue's number or name. Both are removed.
    """
    if lines and not is_last_cue:
        ends_with_number = lines[-1].strip().isdecimal()
        ends_with_name = len(lines) > 2 and lines[-2] == ""  # a single line after a blank line
        if ends_with_number or ends_with_name:
            lines = lines[:-1]
    for index, (line, next_line) in enumerate(pairwise(lines)):
        if not line and _METADATA_BLOCK.match(next_line):
            lines = lines[:index]
            break
    text_lines = []
    for line in lines:
        words = html.unescape(_MARKUP.sub("", line)).split()
        if words:
            text_lines.append(" ".join(words))
    return text_lines


def _remove_rolling_repeats(cues: list[_Cue]) -> list[_Cue]:
    """Keep each line only once in rolling captions, such as YouTube's. Return any other subtitles unchanged.

    In rolling captions a cue starts by repeating the previous cue's last line, either above a new line or alone.
    """
    is_repeat = [False] + [cue.lines[0] == previous.lines[-1] for previous, cue in pairwise(cues)]
    repeating_cues = [cue for cue, repeated in zip(cues, is_repeat, strict=True) if repeated]
    # Captions are rolling if about half of the cues or more start with a repeat, and one of those adds a new line.
    is_rolling = len(repeating_cues) >= len(cues) // 2 and any(len(cue.lines) > 1 for cue in repeating_cues)
    if not is_rolling:
        return cues
    cleaned_cues: list[_Cue] = []
    for cue, repeated in zip(cues, is_repeat, strict=True):
        new_lines = cue.lines[1:] if repeated else cue.lines
        if new_lines:
            cleaned_cues.append(cue._replace(lines=new_lines))
        elif cue.start <= cleaned_cues[-1].end + TIMING_TOLERANCE_MS:
            # The line's last word may be spoken only while the line is repeated, so extend the earlier cue.
            cleaned_cues[-1] = cleaned_cues[-1]._replace(end=cue.end)
    return cleaned_cues


def _cues_to_segments(cues: list[_Cue]) -> list[SpeechSegment]:
    """Turn sorted cues into segments that do not overlap, and drop the cues that hold no speech.

    Two cues that clearly overlap are spoken at the same time, and become one segment. But if most of a file's cues
    overlap, they just stay on the screen for longer than they are spoken. Then each cue ends where the next one starts.
    """
    num_overlaps = sum(cue.start < previous.end for previous, cue in pairwise(cues))
    most_cues_overlap = num_overlaps > len(cues) / 2
    segments: list[SpeechSegment] = []
    for start, end, lines in cues:
        text = " ".join(lines)
        if _NOT_SPEECH.fullmatch(text):
            continue
        if segments and start < segments[-1].end:
            previous = segments[-1]
            overlap_ms = previous.end - start
            if overlap_ms > TIMING_TOLERANCE_MS and not most_cues_overlap:
                segments[-1] = previous._replace(end=max(previous.end, end), text=f"{previous.text} {text}")
                continue
            segments[-1] = previous._replace(end=start)
        segments.append(SpeechSegment(start, end, text=text))
    return segments
