"""The timed lines of a SubRip or WebVTT file, each once."""

import html
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from audiotok.errors import BadInput
from audiotok.io.user_values import short_repr
from audiotok.models.speech.cutting import SpeechSegment

TIMING_TOLERANCE_MS = 250  # cues that overlap by less are meant to follow each other

_TIME = r"(?:(\d{1,4}):)?(\d{1,2}):(\d{1,2})(?:[.,](\d{1,3}))?"
_TIMING = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}(?:\s.*)?")
_MEANT_AS_TIMING = re.compile(r"[\s\d:.,-]*:[\s\d:.,]*-+\s*>")
_MARKUP = re.compile(r"</?(?:[ibucv]|font|lang|ruby)(?:[ .][^<>]{0,200})?>|<[\d:.]+>|<rt>[^<]*</rt>|\{\\[^{}]*\}", re.I)
_NOT_SPEECH = re.compile(r"(?:\[[^][]*\]|\([^()]*\)|[\s♪♫>-])*")  # as in [Music]
_NOT_A_CUE = re.compile(r"(?:NOTE|STYLE|REGION)\b")


class _Cue(NamedTuple):
    start: int
    end: int
    lines: list[str]


def _bad(detail: str) -> BadInput:
    return BadInput("bad_subtitles", detail)


def _milliseconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> int:
    return ((int(hours or 0) * 60 + int(minutes)) * 60 + int(seconds)) * 1000 + int((fraction or "").ljust(3, "0"))


def _text_of(lines: list[str], is_last: bool) -> list[str]:
    """`lines` are all up to the next timing, and so may end in a comment, and in the next cue's number or name."""
    if lines and not is_last and (lines[-1].strip().isdecimal() or (lines[-2:-1] == [""] and len(lines) > 2)):
        lines = lines[:-1]
    ends = (at for at, (before, line) in enumerate(pairwise(lines)) if not before and _NOT_A_CUE.match(line))
    cleaned = (" ".join(html.unescape(_MARKUP.sub("", line)).split()) for line in lines[: next(ends, None)])
    return list(filter(None, cleaned))


def _cues(text: str) -> Iterator[_Cue]:
    lines = [line.lstrip("\ufeff") for line in re.split(r"\r*\n|\r", text)]
    timings = [at for at, line in enumerate(lines) if _MEANT_AS_TIMING.match(line[:100])]
    for at, following in pairwise([*timings, len(lines)]):
        if not (found := _TIMING.fullmatch(lines[at])):
            raise _bad(f"line {at + 1} is no timing like 00:01:02,500 --> 00:01:04,000: {short_repr(lines[at])}")
        start, end = _milliseconds(*found.groups()[:4]), _milliseconds(*found.groups()[4:])
        if end < start:
            raise _bad(f"the cue at line {at + 1} ends before it starts")
        if its_lines := _text_of(lines[at + 1 : following], is_last=following == len(lines)):
            yield _Cue(start, end, its_lines)


def _unrolled(cues: list[_Cue]) -> list[_Cue]:
    """YouTube shows each line again, above the next or alone. Its last word may be said only then."""
    repeats = [False, *(cue.lines[0] == before.lines[-1] for before, cue in pairwise(cues))]
    rolls = any(is_repeat and len(cue.lines) > 1 for cue, is_repeat in zip(cues, repeats, strict=True))
    if not rolls or sum(repeats) < len(cues) // 2:
        return cues
    once: list[_Cue] = []
    for cue, is_repeat in zip(cues, repeats, strict=True):
        if lines := cue.lines[is_repeat:]:
            once.append(cue._replace(lines=lines))
        elif cue.start <= once[-1].end + TIMING_TOLERANCE_MS:
            once[-1] = once[-1]._replace(end=cue.end)
    return once


def parse_subtitles(text: str) -> list[SpeechSegment]:
    """Cues that are said at once become one. Where most overlap, they only linger on the screen."""
    if not (cues := sorted(_cues(text), key=lambda cue: cue.start)):
        raise _bad("it has no timed text")
    cues = _unrolled(cues)
    linger = sum(cue.start < before.end for before, cue in pairwise(cues)) > len(cues) / 2
    stretches: list[SpeechSegment] = []
    for start, end, lines in cues:
        if _NOT_SPEECH.fullmatch(said := " ".join(lines)):
            continue
        if stretches and start < (before := stretches[-1]).end:
            if not linger and before.end - start > TIMING_TOLERANCE_MS:
                stretches[-1] = before._replace(end=max(before.end, end), text=f"{before.text} {said}")
                continue
            stretches[-1] = before._replace(end=start)
        stretches.append(SpeechSegment(start, end, text=said))
    return stretches
