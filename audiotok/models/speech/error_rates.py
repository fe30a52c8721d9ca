"""The character and word error rates (CER and WER) of a transcript against a clip's caption.

Both texts are normalized first, so that a perfect transcript scores 0 whichever conventions the caption follows.
English goes through Whisper's normalizer, as published error rates do. Whisper's normalizer for other languages is not
used, because it splits words at every vowel sign in scripts such as Tamil.

An *unspaced script*, such as Chinese or Thai, puts no spaces between words. There, spaces are ignored and the WER
counts each character, with its marks, as a word. This is also known as the mixed error rate.
"""

import unicodedata
from collections.abc import Mapping, Sequence

import regex

from audiotok.models.speech.number_words import can_spell_numbers
from audiotok.models.speech.text_normalization import (
    UNSPACED_SCRIPTS,
    ZERO_WIDTH_BREAKS,
    base_language,
    tokenize,
    without_notes,
)
from audiotok.models.speech.text_reconciliation import levenshtein, reconcile

# Whisper's normalizer would drop the text inside these brackets. A speaker reads it out, so only the brackets go.
_BRACKET = regex.compile(r"[()<>\[\]]")
_ZERO_WIDTH_BREAK = regex.compile(f"[{ZERO_WIDTH_BREAKS}]")
_HUGE_NUMBER = regex.compile(r"(?:\d,?){30}")  # too long for Whisper's English normalizer
_SPACE_IN_UNSPACED_SCRIPT = regex.compile(rf"(?<=[{UNSPACED_SCRIPTS}]) | (?=[{UNSPACED_SCRIPTS}])")
_WORD = regex.compile(rf"[{UNSPACED_SCRIPTS}]\p{{M}}*|[^ {UNSPACED_SCRIPTS}]+")


class ErrorRates:
    """A scorer of transcripts. `spellings` is Whisper's table from British to American spellings."""

    def __init__(self, spellings: Mapping[str, str]) -> None:
        from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

        self._whisper_normalizer = EnglishTextNormalizer(spellings)
        self._edit_distance = levenshtein().distance

    def cer_and_wer(self, caption: str, transcript: str, language: str | None) -> tuple[float, float]:
        """Return the character error rate and the word error rate, with the caption as the reference."""
        texts = self._normalize(without_notes(caption), without_notes(transcript), base_language(language))
        reference, hypothesis = (_SPACE_IN_UNSPACED_SCRIPT.sub("", text) for text in texts)
        cer = self._error_rate(reference, hypothesis)
        wer = self._error_rate(_WORD.findall(reference), _WORD.findall(hypothesis))
        return cer, wer

    def has_unspelled_numbers(self, caption: str, transcript: str, language: str | None) -> bool:
        """Return True if the error rates may be too high because this language's numbers cannot be spelled.

        That is so when one text has more numbers in digits than the other, which may have them in words.
        """
        language = base_language(language)
        if can_spell_numbers(language):
            return False
        caption_count, transcript_count = (
            sum(token.number is not None for token in tokenize(without_notes(text), language))
            for text in (caption, transcript)
        )
        return caption_count != transcript_count

    def _normalize(self, caption: str, transcript: str, language: str | None) -> tuple[str, str]:
        """Return both texts as lower-case words with single spaces between them, and no punctuation."""
        if language == "en" and not _HUGE_NUMBER.search(f"{caption} {transcript}"):
            return self._normalize_english(caption), self._normalize_english(transcript)
        if language == "el" and (caption.isupper() or transcript.isupper()):  # Greek in capitals has no accents.
            caption, transcript = _without_acute_accents(caption), _without_acute_accents(transcript)
        return reconcile(tokenize(caption, language), tokenize(transcript, language), language)

    def _normalize_english(self, text: str) -> str:
        text = _BRACKET.sub(" ", _ZERO_WIDTH_BREAK.sub("", text))
        text = " ".join(text.split())  # Whisper's normalizer takes quadratic time on a long run of spaces.
        words = self._whisper_normalizer(text).split()
        return " ".join(word for word in words if any(char.isalnum() for char in word))

    def _error_rate(self, reference: Sequence[str], hypothesis: Sequence[str]) -> float:
        """Return the edit distance divided by the reference's length. An empty reference gives either 0 or 1."""
        if not reference:
            return 1.0 if hypothesis else 0.0
        # With a hint, rapidfuzz tries a small distance first, which is much faster for long texts that are alike.
        edits: int = self._edit_distance(reference, hypothesis, score_hint=64)
        return round(edits / len(reference), 6)


def _without_acute_accents(text: str) -> str:
    return unicodedata.normalize("NFD", text).replace("\u0301", "")
