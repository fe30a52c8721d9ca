"""Turn words into arrays of the letters that are compared when a text is aligned with speech.

Comparing letters, and not words, forgives a misheard ending, and works for scripts that have no spaces.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from audiotok.models.speech.text_normalization import spoken_letters

_IDEOGRAPH = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_SYLLABLE_SIGN = re.compile("[\u1200-\u137f\u3040-\u30ff]")  # Ethiopic and Japanese kana


class Letters(NamedTuple):
    """The letters of a list of words, laid end to end."""

    codes: NDArray[np.uint32]  # each letter's code point
    word_starts: NDArray[np.int64]  # Word i has the letters from word_starts[i] up to word_starts[i + 1].

    def word_of_each_letter(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.word_starts) - 1), np.diff(self.word_starts))


@lru_cache(1 << 16)
def weighted_letters(word: str, language: str | None) -> str:
    """Return a word's letters, such that each stands for about as much speech as a Latin letter does.

    A Chinese character is therefore written three times, a sign for a syllable twice, and Korean letter by letter. The
    same thresholds then hold for every script.
    """
    letters = unicodedata.normalize("NFD", spoken_letters(word.strip(), language))
    letters = _IDEOGRAPH.sub(r"\g<0>\g<0>\g<0>", letters)
    return _SYLLABLE_SIGN.sub(r"\g<0>\g<0>", letters)


def to_letters(words: Iterable[str], language: str | None) -> Letters:
    letters_by_word = [weighted_letters(word, language) for word in words]
    codes = np.frombuffer("".join(letters_by_word).encode("utf-32-le"), np.uint32)
    word_starts = np.cumsum([0, *map(len, letters_by_word)], dtype=np.int64)
    return Letters(codes, word_starts)
