"""Work out which sentences of a known text were read, and which heard words belong to each.

The *heard words* are those of Whisper's transcript. A *piece* is a part of the text that lies within one line and one
sentence. An *anchor* is a heard letter that is surely the text's letter that it was aligned with, because it is part of
a run of matching letters. A *reading* is one pass of the reader through one sentence.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from audiotok.models.speech.alignment.follow_text import find_piece_starts, follow_text
from audiotok.models.speech.alignment.known_text import KnownText
from audiotok.models.speech.alignment.letters import to_letters
from audiotok.models.speech.alignment.phrases import Phrase, SpokenSentence

ANCHOR_LETTERS = 3
# A sentence ends at the gap between heard words that is nearest, in letters, to where its text should end.
# A gap with a pause counts as nearer: by one letter for each `PAUSE_MS_PER_LETTER`, up to the maximum.
PAUSE_MS_PER_LETTER = 50
MAX_PAUSE_BONUS_LETTERS = 8
RETAKE_SENTENCES = 10  # A sentence that is read again within this many sentences was a failed take.

UNKNOWN_SPEECH = "is speech that is not in the text"
READ_AGAIN = "is a sentence that is read again afterwards"


class TextAlignment(NamedTuple):
    """The result of aligning a text with a recording."""

    sentences: list[SpokenSentence]  # Every heard word is in exactly one, in order.
    is_word_read: NDArray[np.bool_]  # for each of the text's words


@dataclass
class _Reading:
    """One pass of the reader through one sentence."""

    pieces: list[int]  # without the optional pieces that the reader skipped
    anchors: NDArray[np.int64]  # indices of heard letters
    first_word: int = 0  # These two give its heard words, once they are known.
    end_word: int = 0


def align_text(
    text: KnownText, heard_words: Sequence[str], pauses_ms: NDArray[np.int64], language: str | None
) -> TextAlignment:
    """Find the text's sentences among the heard words. `pauses_ms[i]` is the pause before heard word i.

    `pauses_ms` has one more item at its end, for the pause after the last word.
    """
    return _SentenceFinder(text, heard_words, pauses_ms, language).find()


class _SentenceFinder:
    """The letters of a text and of a transcript, aligned with each other."""

    def __init__(
        self, text: KnownText, heard_words: Sequence[str], pauses_ms: NDArray[np.int64], language: str | None
    ) -> None:
        self._text = text
        self._pieces = text.pieces
        self._heard_words = heard_words
        self._pause_bonus = np.minimum(pauses_ms / PAUSE_MS_PER_LETTER, MAX_PAUSE_BONUS_LETTERS)
        self._written = to_letters((word.replace("[", "").replace("{", "") for word in text.words()), language)
        self._heard = to_letters(heard_words, language)
        self._heard_word_of_letter = self._heard.word_of_each_letter()
        self._piece_starts = find_piece_starts(self._written, text.pieces)

        self._text_letter, self._is_aligned = follow_text(self._heard.codes, self._written, text.pieces)
        self._is_match = self._is_aligned & (self._written.codes[self._text_letter] == self._heard.codes)
        self._matches_before = np.concatenate([[0], np.cumsum(self._is_match)])  # for each heard letter

    def find(self) -> TextAlignment:
        readings = list(self._find_readings())
        self._assign_heard_words(readings)
        readings = [reading for reading in readings if reading.first_word < reading.end_word]

        is_word_read = np.zeros(self._text.word_count, bool)
        sentences: list[SpokenSentence] = []
        next_word = 0  # the first heard word that is in no sentence yet
        for index, reading in enumerate(readings):
            if next_word < reading.first_word:
                sentences.append(self._unknown_speech(next_word, reading.first_word))
            next_word = reading.end_word
            words = self._text_words(reading)
            is_word_read[words] = True
            later_readings = readings[index + 1 : index + 1 + RETAKE_SENTENCES]
            is_read_again = any(set(reading.pieces) <= set(later.pieces) for later in later_readings)
            line_number = self._text.line_number(words[0])
            leftover = READ_AGAIN if is_read_again else None
            sentences.append(SpokenSentence(self._phrases(reading, words), line_number, leftover))
        if next_word < len(self._heard_words):
            sentences.append(self._unknown_speech(next_word, len(self._heard_words)))
        return TextAlignment(sentences, is_word_read)

    def _unknown_speech(self, first_word: int, end_word: int) -> SpokenSentence:
        phrase = Phrase("".join(self._heard_words[first_word:end_word]), first_word, end_word)
        return SpokenSentence([phrase], leftover=UNKNOWN_SPEECH)

    def _text_words(self, reading: _Reading) -> list[int]:
        pieces = [self._pieces[index] for index in reading.pieces]
        return [word for piece in pieces for word in range(piece.first_word, piece.end_word)]

    def _is_anchor(self) -> NDArray[np.bool_]:
        """Return a mask of the heard letters that are in a run of at least `ANCHOR_LETTERS` matching letters."""
        continues_run = np.zeros(len(self._is_match), bool)
        continues_run[1:] = self._is_match[1:] & self._is_match[:-1] & (np.diff(self._text_letter) == 1)
        run_ids = np.cumsum(~continues_run)
        is_anchor: NDArray[np.bool_] = self._is_match & (np.bincount(run_ids)[run_ids] >= ANCHOR_LETTERS)
        return is_anchor

    def _find_readings(self) -> Iterator[_Reading]:
        """Yield the readings in the order in which they were spoken. One that has no anchor is not counted."""
        aligned_letters = np.flatnonzero(self._is_aligned)
        if not len(aligned_letters):
            return
        text_letters = self._text_letter[aligned_letters]
        piece_by_letter = self._piece_starts.searchsorted(text_letters, side="right") - 1
        # A visit to a piece ends where the path goes to another piece, or goes back to the start of the same piece.
        visit_starts = np.flatnonzero((np.diff(piece_by_letter) != 0) | (np.diff(text_letters) <= 0)) + 1

        visits_by_reading: list[list[tuple[int, NDArray[np.int64]]]] = []  # A visit is (piece, its heard letters).
        previous_piece = None
        for start, end in pairwise([0, *visit_starts.tolist(), len(aligned_letters)]):
            piece = int(piece_by_letter[start])
            if previous_piece is None or not self._continues_sentence(previous_piece, piece):
                visits_by_reading.append([])
            visits_by_reading[-1].append((piece, aligned_letters[start:end]))
            previous_piece = piece

        is_anchor = self._is_anchor()
        for visits in visits_by_reading:
            letters = np.concatenate([heard_letters for _, heard_letters in visits])
            if is_anchor[letters].any():
                yield _Reading(self._whole_sentence([piece for piece, _ in visits]), letters[is_anchor[letters]])

    def _continues_sentence(self, previous_piece: int, piece: int) -> bool:
        """Return True if a reader who goes from one piece to another is still in the same sentence."""
        if piece <= previous_piece or self._pieces[previous_piece].ends_sentence:
            return False
        return all(self._pieces[skipped].is_optional for skipped in range(previous_piece + 1, piece))

    def _whole_sentence(self, read_pieces: list[int]) -> list[int]:
        """Add the piece before and the piece after these, if the sentence is incomplete without them.

        Those pieces were not heard. With them, the text will not fit the speech, and so the sentence is not used.
        """
        before = read_pieces[0] - 1
        after = read_pieces[-1] + 1
        pieces = list(read_pieces)
        if before >= 0 and not self._pieces[before].ends_sentence and not self._pieces[before].is_optional:
            pieces.insert(0, before)
        is_unfinished = after < len(self._pieces) and not self._pieces[after - 1].ends_sentence
        if is_unfinished and not self._pieces[after].is_optional and not self._pieces[after - 1].is_optional:
            pieces.append(after)
        return pieces

    def _assign_heard_words(self, readings: list[_Reading]) -> None:
        """Set each reading's heard words: those of its anchors, and enough on each side for the rest of its text."""
        word_starts = self._heard.word_starts
        free_from = 0  # the first heard word that no earlier reading has
        for index, reading in enumerate(readings):
            first_anchor, last_anchor = reading.anchors[0], reading.anchors[-1]
            letters = np.concatenate([np.arange(*self._piece_starts[piece : piece + 2]) for piece in reading.pieces])
            letters_before = letters.searchsorted(self._text_letter[first_anchor])
            letters_after = len(letters) - 1 - letters.searchsorted(self._text_letter[last_anchor])

            first_anchored_word = max(int(self._heard_word_of_letter[first_anchor]), free_from)
            reading.first_word = self._best_gap(free_from, first_anchored_word, first_anchor - letters_before)

            latest_end = len(word_starts) - 1
            if index + 1 < len(readings):
                latest_end = int(self._heard_word_of_letter[readings[index + 1].anchors[0]])
            earliest_end = max(int(self._heard_word_of_letter[last_anchor]) + 1, reading.first_word)
            reading.end_word = self._best_gap(
                earliest_end, max(earliest_end, latest_end), last_anchor + 1 + letters_after
            )
            free_from = reading.end_word

    def _best_gap(self, earliest: int, latest: int, expected_letter: int) -> int:
        """Return the heard word, from `earliest` to `latest`, before which a sentence most likely starts or ends."""
        distance = np.abs(self._heard.word_starts[earliest : latest + 1] - expected_letter)
        return earliest + int(np.argmin(distance - self._pause_bonus[earliest : latest + 1]))

    def _phrases(self, reading: _Reading, words: list[int]) -> list[Phrase]:
        """Divide a reading, whose text has these words, wherever a word of the text and a heard word start together."""
        heard_starts = self._heard.word_starts
        text_starts = self._written.word_starts
        index_by_first_letter = {int(text_starts[word]): index for index, word in enumerate(words)}
        boundaries = [(0, reading.first_word)]  # (index into `words`, heard word)
        for heard_word in range(reading.first_word + 1, reading.end_word):
            letter = heard_starts[heard_word]
            has_letters_on_both_sides = heard_starts[heard_word - 1] < letter < heard_starts[heard_word + 1]
            if not has_letters_on_both_sides or not self._is_aligned[letter - 1 : letter + 1].all():
                continue
            index = index_by_first_letter.get(int(self._text_letter[letter]), 0)
            if index <= boundaries[-1][0] or not self._is_match[letter - 1 : letter + 1].any():
                continue
            if self._text_letter[letter - 1] == text_starts[words[index - 1] + 1] - 1:  # The previous words end too.
                boundaries.append((index, heard_word))
        boundaries.append((len(words), reading.end_word))

        phrases = []
        for (first_index, first_word), (end_index, end_word) in pairwise(boundaries):
            phrase_words = words[first_index:end_index]
            first_letter, end_letter = heard_starts[first_word], heard_starts[end_word]
            phrases.append(
                Phrase(
                    text="".join(self._text.spelling(word) for word in phrase_words),
                    first_word=first_word,
                    end_word=end_word,
                    text_letters=int(sum(text_starts[word + 1] - text_starts[word] for word in phrase_words)),
                    heard_letters=int(end_letter - first_letter),
                    matching_letters=int(self._matches_before[end_letter] - self._matches_before[first_letter]),
                )
            )
        return phrases
