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
    caption_pieces = _WORD.split(caption)
    transcript_pieces = _WORD.split(transcript)
    caption_words = _normalized_words(caption_pieces)
    transcript_words = _normalized_words(transcript_pieces)

    # These are indices of words. Every word starts in its set, and those that match are taken out.
    only_in_caption = set(range(len(caption_words)))
    only_in_transcript = set(range(len(transcript_words)))
    matcher = SequenceMatcher(None, caption_words, transcript_words, autojunk=False)
    for caption_start, transcript_start, length in matcher.get_matching_blocks():
        only_in_caption -= set(range(caption_start, caption_start + length))
        only_in_transcript -= set(range(transcript_start, transcript_start + length))
    return _marked(caption_pieces, only_in_caption), _marked(transcript_pieces, only_in_transcript)


def _normalized_words(pieces: list[str]) -> list[str]:
    """Return the words to compare, without case or punctuation. They are the pieces at the odd indices."""
    return [regex.sub(r"\W", "", word.casefold()) for word in pieces[1::2][:MAX_COMPARED_WORDS]]


def _marked(pieces: list[str], differing_words: set[int]) -> MarkedText:
    return [(piece, index % 2 == 1 and index // 2 in differing_words) for index, piece in enumerate(pieces) if piece]
