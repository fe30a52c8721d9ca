"""Make a caption and its transcript agree, wherever one of them can be read in several ways.

Two things are left open by a written text, and are settled here by looking at the other text:

- A number in digits has several *readings*: "2" is "dos" or "segundo". It takes the one closest to the other text.
- Some spaces are *optional*: "E-Mail" equals both "e mail" and "email". Such a place is spaced as in the other text.

Neither step changes a word or a number's value, so a wrong word or number still differs afterwards.
A *token* is a run of letters or a number. A text's *letters* are those of all its tokens, with no spaces.
"""

from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import regex

from audiotok.errors import import_optional
from audiotok.models.speech.number_words import WrittenNumber, all_readings, compound_parts
from audiotok.models.speech.text_normalization import ZERO_WIDTH_BREAKS, Token, fold_reading

# Spelling a number in every form can take a millisecond for each digit. So a round stops after it has tried this many
# digits, in numbers that differ from the other text. The rest keep their reading.
MAX_DIGITS_TRIED = 300
_CONTEXT_TOKENS = 8  # A reading is judged together with this many tokens on each side.
_MAX_ROUNDS = 3  # A better reading of one number improves the alignment for its neighbours, so the choice is repeated.


@dataclass
class _SpacedLetters:
    """A text's letters and its spaces. A space is given by the index of the letter after it."""

    letters: str
    spaces: set[int] = field(default_factory=set)
    optional: set[int] = field(default_factory=set)  # the places that may have a space or none

    def copy_space(self, index: int, has_space: bool) -> None:
        if has_space:
            self.spaces.add(index)
        else:
            self.spaces.discard(index)

    def text(self) -> str:
        starts = sorted(self.spaces | {0})
        return " ".join(self.letters[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True))


def reconcile(caption: list[Token], transcript: list[Token], language: str | None) -> tuple[str, str]:
    """Return the two texts as words with single spaces between them. This changes the readings in the tokens."""
    for _ in range(_MAX_ROUNDS):
        transcript_changed = _choose_readings(transcript, _letters(caption), language)
        caption_changed = _choose_readings(caption, _letters(transcript), language)
        if not transcript_changed and not caption_changed:
            break

    reference = _find_spaces(caption, language)
    hypothesis = _find_spaces(transcript, language)
    if reference.optional or hypothesis.optional:
        _settle_optional_spaces(reference, hypothesis)
    return reference.text(), hypothesis.text()


def _letters(tokens: list[Token]) -> str:
    return "".join(token.spoken for token in tokens).replace(" ", "")


def _choose_readings(tokens: list[Token], other_letters: str, language: str | None) -> bool:
    """Give each number the reading that is closest to the other text. Return True if any reading changed."""
    if not any(token.number for token in tokens):
        return False
    other_starts = _aligned_token_starts(tokens, other_letters)
    distance = levenshtein().distance
    changed = False
    tried_digits = 0
    for index, token in enumerate(tokens):
        if token.number is None:
            continue
        first = max(index - _CONTEXT_TOKENS, 0)
        end = min(index + 1 + _CONTEXT_TOKENS, len(tokens))
        before = _letters(tokens[first:index])
        after = _letters(tokens[index + 1 : end])
        target = other_letters[other_starts[first] : other_starts[end]]
        if before + _letters([token]) + after == target:
            continue

        readings = [token.spoken, *_folded_readings(token.number, language)]  # A tie keeps the present reading.
        distances = [distance(before + reading.replace(" ", "") + after, target) for reading in readings]
        best_reading = readings[distances.index(min(distances))]
        changed = changed or best_reading != token.spoken
        token.spoken = best_reading
        tried_digits += len(token.number.digits)
        if tried_digits >= MAX_DIGITS_TRIED:
            break
    return changed


def _aligned_token_starts(tokens: list[Token], other_letters: str) -> list[int]:
    """Return the index in `other_letters` at which each token starts, and then the length of `other_letters`."""
    steps = levenshtein().opcodes(_letters(tokens), other_letters, score_hint=64)
    token_ends = list(accumulate(len(_letters([token])) for token in tokens))
    own_step_ends = [0, *(step.src_end for step in steps)]
    other_step_ends = [0, *(step.dest_end for step in steps)]
    inner_starts = np.interp(token_ends[:-1], own_step_ends, other_step_ends).round().astype(int)
    return [0, *inner_starts.tolist(), len(other_letters)]


@lru_cache(maxsize=1 << 10)
def _folded_readings(number: WrittenNumber, language: str | None) -> list[str]:
    folded = (fold_reading(reading, language) for reading in all_readings(number, language))
    return [reading for reading in folded if reading]


def _find_spaces(tokens: list[Token], language: str | None) -> _SpacedLetters:
    """Return the tokens' letters, with where they have spaces and where a space is optional.

    A space is optional at punctuation inside a word, anywhere in or beside a number in digits, and between two words
    of a number.
    """
    text = _SpacedLetters(_letters(tokens))
    number_word = _number_word_pattern(language)
    start = 0
    follows_number_word = False
    for token in tokens:
        if token.gap.strip(ZERO_WIDTH_BREAKS):
            text.spaces.add(start)
        is_inside_word = bool(token.gap) and not any(char.isspace() for char in token.gap)
        is_number_word = number_word.fullmatch(token.spoken) is not None
        if is_inside_word or (is_number_word and follows_number_word):
            text.optional.add(start)
        follows_number_word = is_number_word

        word_ends = [start + length for length in accumulate(map(len, token.spoken.split(" ")))]
        text.spaces.update(word_ends[:-1])
        if token.number:
            text.optional.update(range(start, word_ends[-1] + 1))
        start = word_ends[-1]
    return text


def _settle_optional_spaces(reference: _SpacedLetters, hypothesis: _SpacedLetters) -> None:
    """Space each optional place as the other text does, if both texts have the same letter on each side of it."""
    for step in levenshtein().opcodes(reference.letters, hypothesis.letters, score_hint=64):
        if step.tag != "equal":
            continue
        for reference_index in range(step.src_start + 1, step.src_end):
            hypothesis_index = reference_index - step.src_start + step.dest_start
            if hypothesis_index in hypothesis.optional:
                hypothesis.copy_space(hypothesis_index, reference_index in reference.spaces)
            elif reference_index in reference.optional:
                reference.copy_space(reference_index, hypothesis_index in hypothesis.spaces)


@cache
def _number_word_pattern(language: str | None) -> regex.Pattern[str]:
    """Return a pattern for a word that is made only of the parts of numbers, such as "dreihundert"."""
    parts = [fold_reading(part, language) for part in compound_parts(language)]
    return regex.compile(r"\L<parts>++", parts=[part for part in parts if part] or ["0"])


@cache
def levenshtein() -> Any:
    """Return rapidfuzz's module for edit distances, which is an optional install."""
    return import_optional("rapidfuzz.distance", "The transcribe stage").Levenshtein
