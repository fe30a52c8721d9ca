"""Remove the notes from cues. A cue is one subtitle, and a note is text in it that nobody says, such as [Music].

Square brackets hold a note. Round brackets may also hold words that are spoken, as in "the king (who was old) died", so
they are removed only where they look like a note. Orpheus's tags, such as <laugh>, are not notes.
"""

import re

from audiotok.models.speech.subtitles.cues import Cue, CueLine
from audiotok.models.speech.text_joining import join_texts

_SQUARE = r"\[[^][]*\]|【[^【】]*】|\uff3b[^\uff3b\uff3d]*\uff3d"  # The last is the full-width form.
_ROUND = r"[(\uff08][^()\uff08\uff09]*[)\uff09]"  # in the usual or the full-width form
_MUSIC_SIGNS = "♪♫♬♩"
_ONLY_NOTES = re.compile(rf"(?:{_SQUARE}|{_ROUND}|<[A-Z][^<>a-z]{{8,}}>|[\s{_MUSIC_SIGNS}>-])*")
_POSSIBLE_NOTE = re.compile(rf"(?:(?P<square>{_SQUARE})|{_ROUND})(?P<colon>:?)|[{_MUSIC_SIGNS}]")
_SOUND_WORD = re.compile(
    r"\b(?:laugh|chuckl|giggl|sigh(?!t)|cough|sniff|groan|yawn|gasp|grunt|sob(?:s|bing)|whisper|scream|applau|cheer(?:s|ing)"
    r"|clears throat|inaudible|indistinct|crosstalk|music\b)|笑|拍手|掌声",
    re.IGNORECASE,
)
_BEFORE_UTTERANCE = (*".?!:…>-])。\uff01\uff1f\uff1a\uff09】", *_MUSIC_SIGNS)  # A new utterance may follow these.
_CLOSING_PUNCTUATION = tuple(",.;:?!")
_MAX_NOTE_WORDS = 3  # in round brackets beside speech
_MAX_NOTE_CHARACTERS = 30


def remove_notes(cues: list[Cue]) -> list[Cue]:
    """Return the cues without their notes. A cue that holds nothing else is left out."""
    spoken_cues = []
    for cue in cues:
        text = "\n".join(line.text for line in cue.lines)  # A note may go on over several lines.
        if _ONLY_NOTES.fullmatch(text):
            continue
        spoken_texts = _POSSIBLE_NOTE.sub(_replace_note, text).split("\n")
        lines: list[CueLine] = []
        for line, spoken_text in zip(cue.lines, spoken_texts, strict=True):
            if spoken_text == line.text:
                lines.append(line)
            elif lines and spoken_text.startswith(_CLOSING_PUNCTUATION):  # A note ends at the start of this line.
                lines[-1] = lines[-1]._replace(text=lines[-1].text + _close_gaps(spoken_text))
            elif closed_text := _close_gaps(spoken_text):
                lines.append(CueLine(closed_text, line.voice))
        if lines:
            spoken_cues.append(cue._replace(lines=tuple(lines)))
    return spoken_cues


def _replace_note(match: re.Match[str]) -> str:
    """Return what stays of a match of `_POSSIBLE_NOTE`. A note leaves a NUL for `_close_gaps`, and its line breaks."""
    if not _is_note(match):
        return match[0]
    starts_line = match.string[match.start() - 1 : match.start()] in ("", "\n")
    colon = "" if starts_line else match["colon"] or ""  # The colon in "ANN [softly]: Hello" belongs to the name.
    return "\0" + "\n" * match[0].count("\n") + colon


def _is_note(match: re.Match[str]) -> bool:
    """Return True if a match of `_POSSIBLE_NOTE` is not spoken."""
    if match[0] in _MUSIC_SIGNS:
        return True
    content = match[0].removesuffix(":")[1:-1].strip()
    is_short = len(content.split()) <= _MAX_NOTE_WORDS and len(content) <= _MAX_NOTE_CHARACTERS
    if is_short and _SOUND_WORD.search(content):
        return True

    before = match.string[max(match.start() - 2, 0) : match.start()]  # Words have one space between them.
    after = match.string[match.end() : match.end() + 1]
    if match["square"]:
        is_label = match["colon"] and content[:1].isupper() and before[-1:] in ("", "\n")  # as in "[SPEAKER_00]: Hello"
        is_index = before[-1:].isascii() and before[-1:].isalnum()  # as in "a[0]"
        return not (is_label or is_index)

    is_list_marker = content.isascii() and (len(content) == 1 or content.isdecimal())  # as in "(a) the first point"
    starts_utterance = not before.strip() or before.rstrip().endswith(_BEFORE_UTTERANCE)
    fills_line = before.endswith("\n") and after in ("", "\n")
    is_sentence = content.endswith((".", "?", "!", "。"))
    return is_short and (starts_utterance or fills_line) and not (is_list_marker or is_sentence)


def _close_gaps(text: str) -> str:
    """Join the text around each removed note, so that "well [laughs], yes" gives "well, yes"."""
    pieces = [piece for piece in (piece.strip() for piece in text.split("\0")) if piece]
    joined: list[str] = []
    for piece in pieces:
        if joined and piece.startswith(_CLOSING_PUNCTUATION):
            joined[-1] += piece
        else:
            joined.append(piece)
    return join_texts(joined)
