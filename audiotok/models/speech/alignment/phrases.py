"""Define a recording's sentences and phrases, which `sentence_cuts.py` turns into speech segments.

The *heard words* are the words of Whisper's transcript of the recording, in order.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from audiotok.models.speech.alignment.sentence_ends import find_sentence_starts


class Phrase(NamedTuple):
    """A run of heard words with their text. It is usually one word. A cut may fall between phrases, but not in one."""

    text: str  # with a space in front, unless it follows the previous phrase directly
    first_word: int
    end_word: int  # the index after its last heard word
    # The remaining fields are counts of letters, which compare a known text with the heard words.
    text_letters: int = 0
    heard_letters: int = 0
    matching_letters: int = 0


class SpokenSentence(NamedTuple):
    """A sentence as it was spoken, or a stretch of speech that belongs to no sentence of the text."""

    phrases: list[Phrase]
    line_number: int = 0  # where it starts in the known text
    leftover: str | None = None  # why it cannot be used, such as "is speech that is not in the text"


def sentences_of_transcript(
    words: Sequence[str], language: str | None, forced_starts: Sequence[int] = ()
) -> list[SpokenSentence]:
    """Divide the heard words into sentences by Whisper's own punctuation, and before each word in `forced_starts`.

    Each word has any space that precedes it.
    """
    word_ends = np.cumsum([len(word) for word in words])
    sentence_starts = find_sentence_starts("".join(words), language)
    first_words = word_ends.searchsorted(sentence_starts, side="right").tolist()
    boundaries = sorted({0, *first_words, *forced_starts, len(words)})
    return [
        SpokenSentence([Phrase(words[index], index, index + 1) for index in range(first, end)])
        for first, end in pairwise(boundaries)
    ]
