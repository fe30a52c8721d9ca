"""Remove the tags, escapes and invisible characters from the text of a cue, which is one subtitle.

Subtitles seldom escape `<` and `&`. So only what is certainly markup is removed, and `a<b and c>d`, `cut&copy` and
Orpheus's tags such as `<laugh>` stay as they are. An HTML parser would change all three.
"""

import html
import re
from html.entities import html5

from audiotok.models.speech.subtitles.cues import Cue, CueLine

_ATTRIBUTES = r"(?:\s+[\w-]+=[^<>]{0,200})?"  # such as ` color="red"`
_CLASSES = r"(?:\.[^\s<>]{0,200})?"  # such as `.loud.red`
_VOICE_TAG = re.compile(rf"(?<![A-Za-z0-9])<v{_CLASSES}[ \t]([^<>\n]{{0,200}})>", re.IGNORECASE)  # group: the name
_MARKUP = re.compile(
    r"<(rt|rp)>[^<]*(?:</\1>|(?=</ruby>))"  # a pronunciation guide, with its text
    rf"|</?(?:[ibuscvp]|em|strong|span|div|ruby|rb){_CLASSES}{_ATTRIBUTES} ?>"  # a style
    r"|</?(?:font|lang)(?:[ .][^<>]{0,200})?>"
    r"|<\d+:[\d:.,]+>"  # the time of a single word
    r"|\{(?:\\[^{}]*|[yc]:[^{}\s]*|/?[ibu])\}",  # a style code such as {\an8}, {y:i} or {i}
    re.IGNORECASE,
)
_CLOSING_TAG = re.compile(r"</([A-Za-z][\w-]*)>")  # group: the tag's name
_ANY_TAG = re.compile(rf"</?([A-Za-z][\w-]*){_ATTRIBUTES}>")  # group: the tag's name
# A Windows path is matched first, so that its backslashes are not taken for escapes.
_ESCAPE = re.compile(r"\b[A-Z]:\\[^\\\s]{2,}\\\S*|\\[hN]|<(?i:br) ?/?>")
_ENTITY = re.compile(r"&(#\d{1,7};|#[xX][0-9a-fA-F]{1,6};|\w{1,32};)")
_INVISIBLE = re.compile(
    "[\x00-\x08\x0e-\x1b\x7f"  # control characters that are not white space
    "\u00ad\u200b\u2060\ufeff"  # the soft hyphen, and spaces of no width
    "\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]"  # marks for the direction of writing
)
_JOINERS = "\u200c\u200d"  # These are invisible too, but Persian and Indic scripts need them to spell words.


def make_cue(start: int, end: int, marked_text: str, voice: str | None = None) -> Cue:
    """Return the cue for some text with markup. It has no lines if nothing but markup is there.

    `voice` is the speaker of the text before the first <v Name> tag.
    """
    # Splitting gives the text before the first tag, and then each tag's name and the text after that tag.
    first_text, *names_and_texts = _VOICE_TAG.split(marked_text)
    names = [voice or "", *names_and_texts[::2]]
    texts = [first_text, *names_and_texts[1::2]]

    lines = []
    for name, text in zip(names, texts, strict=True):
        speaker = _clean_characters(name) or None
        for line in _remove_markup(text).split("\n"):
            if clean_line := _clean_characters(line):
                lines.append(CueLine(clean_line, speaker))
    return Cue(start, end, tuple(lines), highlight=marked_text if _has_inner_markup(marked_text) else None)


def _has_inner_markup(text: str) -> bool:
    """Return True if some markup stands between two pieces of text, and not only around the whole text."""
    pieces = _MARKUP.sub("\0", text).split("\0")
    return sum(1 for piece in pieces if piece.strip()) > 1


def _remove_markup(text: str) -> str:
    """Remove tags and style codes, and replace each escape with the space or the line break that it stands for."""
    text = _MARKUP.sub("", text)
    # An unknown tag is markup only if it is closed.
    if closed_names := set(_CLOSING_TAG.findall(text)):
        text = _ANY_TAG.sub(lambda tag: "" if tag[1] in closed_names else tag[0], text)
    return _ESCAPE.sub(_replace_escape, text)


def _replace_escape(match: re.Match[str]) -> str:
    escape = match[0]
    if escape == r"\h":
        return " "
    if escape == r"\N" or escape.startswith("<"):
        return "\n"
    return escape  # It is a Windows path.


def _clean_characters(line: str) -> str:
    """Decode entities such as `&amp;`, remove invisible characters, and leave one space between words."""
    line = _ENTITY.sub(_decode_entity, line)
    words = _INVISIBLE.sub("", line).split()
    return " ".join(word for word in words if word.strip(_JOINERS))


def _decode_entity(match: re.Match[str]) -> str:
    """Decode a whole entity. `html.unescape` alone would also decode the start of an unknown one, as in `&copycat;`."""
    is_known = match[1].startswith("#") or match[1] in html5
    return html.unescape(match[0]) if is_known else match[0]
