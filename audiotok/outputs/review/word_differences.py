"""Mark the words in which a caption and a transcript differ. Case and punctuation do not count."""

from difflib import SequenceMatcher

import regex

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
# This is a word, or one character of a script that has no spaces. Splitting on it keeps the text between the words.
_WORD = regex.compile(rf"({_UNSPACED}\p{{M}}*|[[\w'\u2019]--{_UNSPACED}]+)", regex.V1)
MAX_COMPARED_WORDS = 2000  # Comparing takes quadratic time, so the words after these are not marked.

MarkedText = list[tuple[str, bool]]  # the pieces of a text, each with True if the other text lacks it


def mark_differences(caption: str, transcript: str) -> tuple[MarkedText, MarkedText]:
    """Return both texts in pieces. Joining a text's pieces gives that text again."""
    pieces = [_WORD.split(text) for text in (caption, transcript)]  # The words are at the odd indices.
    words = [[_plain(word) for word in own[1::2][:MAX_COMPARED_WORDS]] for own in pieces]
    differing = [set(range(len(own))) for own in words]
    matcher = SequenceMatcher(None, words[0], words[1], autojunk=False)
    for caption_start, transcript_start, length in matcher.get_matching_blocks():
        differing[0] -= set(range(caption_start, caption_start + length))
        differing[1] -= set(range(transcript_start, transcript_start + length))
    return _marked(pieces[0], differing[0]), _marked(pieces[1], differing[1])


def _plain(word: str) -> str:
    return regex.sub(r"\W", "", word.casefold())


def _marked(pieces: list[str], differing_words: set[int]) -> MarkedText:
    return [(piece, index % 2 == 1 and index // 2 in differing_words) for index, piece in enumerate(pieces) if piece]
