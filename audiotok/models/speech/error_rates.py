"""The character and word error rates (CER and WER) of a transcript against a clip's caption.

Both texts are normalized first, so that case, punctuation and the way of writing numbers make no difference.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from audiotok.errors import import_optional

_ANNOTATION = re.compile(r"\[[^][]*\]")  # such as [laughs]
# Whisper's normalizer would drop the text inside these brackets. A speaker reads it out, so only the brackets go.
_BRACKET = re.compile(r"[()<>]")
_HUGE_NUMBER = re.compile(r"\d{30}")  # too long for Whisper's English normalizer
_CURLY_APOSTROPHE = "\u2019"


def _is_punctuation_or_symbol(char: str) -> bool:
    return unicodedata.category(char)[0] in "PS"


class ErrorRates:
    """A scorer of transcripts. `spellings` is Whisper's table from British to American spellings."""

    def __init__(self, spellings: Mapping[str, str]) -> None:
        from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

        self._normalize_english = EnglishTextNormalizer(spellings)
        self._edit_distance = import_optional("rapidfuzz.distance", "The transcribe stage").Levenshtein.distance

    def cer_and_wer(self, caption: str, transcript: str, language: str | None) -> tuple[float, float]:
        """Return the character error rate and the word error rate, with the caption as the reference."""
        reference = self._normalized_words(caption, language)
        hypothesis = self._normalized_words(transcript, language)
        cer = self._error_rate(" ".join(reference), " ".join(hypothesis))
        wer = self._error_rate(reference, hypothesis)
        return cer, wer

    def _normalized_words(self, text: str, language: str | None) -> list[str]:
        """Split a text into lower-case words, without punctuation or annotations.

        English goes through Whisper's normalizer. Whisper's normalizer for other languages is not used, because it
        splits words at every vowel sign in scripts such as Tamil.
        """
        text = _ANNOTATION.sub(" ", text)
        text = _BRACKET.sub(" ", text)
        text = unicodedata.normalize("NFKC", text).replace(_CURLY_APOSTROPHE, "'")
        if language == "en" and not _HUGE_NUMBER.search(text):
            words = self._normalize_english(text).split()
            return [word for word in words if any(char.isalnum() for char in word)]
        chars = [" " if _is_punctuation_or_symbol(char) else char for char in text.casefold()]
        return "".join(chars).split()

    def _error_rate(self, reference: Sequence[str], hypothesis: Sequence[str]) -> float:
        """Return the edit distance divided by the reference's length. An empty reference gives either 0 or 1."""
        if not reference:
            return 1.0 if hypothesis else 0.0
        edits: int = self._edit_distance(reference, hypothesis)
        return round(edits / len(reference), 6)
