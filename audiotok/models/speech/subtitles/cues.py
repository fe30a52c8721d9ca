"""Define `Cue`, which is one subtitle, and the limits by which its times are judged. Times are in milliseconds."""

from typing import NamedTuple

from audiotok.models.speech.text_joining import join_texts

TIMING_TOLERANCE_MS = 250  # Two cues with a smaller overlap or gap than this are meant to follow each other directly.
_MAX_CHARACTERS_PER_SECOND = 40  # Ordinary English speech has about 15.


class CueLine(NamedTuple):
    """One line of a cue, without markup. Its text is never empty."""

    text: str
    voice: str | None = None  # the speaker that the format names: WebVTT's <v Name>, or SubStation's Name field


class Cue(NamedTuple):
    """One subtitle."""

    start: int
    end: int
    lines: tuple[CueLine, ...]
    highlight: str | None = None  # the text with its markup, if the markup sets one part of the text apart

    @property
    def text(self) -> str:
        """The cue's lines as one line."""
        return join_texts(line.text for line in self.lines)


def can_be_said_in(text: str, duration_ms: int) -> bool:
    """Return False if nobody speaks fast enough to say this text in this time."""
    return len(text) <= _MAX_CHARACTERS_PER_SECOND * duration_ms / 1000
