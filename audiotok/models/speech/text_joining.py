"""Join pieces of a caption in the way that their script is written: with spaces, or without."""

import re
from collections.abc import Iterable

# A character of a script that has no spaces between words. Korean is written with spaces, so Hangul is not here.
_UNSPACED_CHARACTER = re.compile(
    "["
    "\u0e00-\u0e7f"  # Thai
    "\u3001-\u30ff\u31f0-\u31ff"  # Chinese and Japanese punctuation, and kana
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese characters
    "\uff01-\uff9f"  # full-width punctuation, and half-width kana
    "]"
)
_SHARED_PUNCTUATION = "\u2018\u2019“”…—"  # Both kinds of script use these, so the character beside them decides.


def join_texts(texts: Iterable[str]) -> str:
    """Join texts with a space, except between two Chinese, Japanese or Thai characters. Empty texts are skipped."""
    parts: list[str] = []
    for text in filter(None, texts):
        if parts and needs_space(parts[-1], text):
            parts.append(" ")
        parts.append(text)
    return "".join(parts)


def needs_space(left: str, right: str) -> bool:
    """Return True if a space belongs between two texts."""
    last_character = left.rstrip(_SHARED_PUNCTUATION)[-1:]
    first_character = right.lstrip(_SHARED_PUNCTUATION)[:1]
    return not (_UNSPACED_CHARACTER.match(last_character) and _UNSPACED_CHARACTER.match(first_character))
