"""How far a transcript is from a caption, once neither has case, punctuation or a way of its own to spell numbers."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from audiotok.errors import import_optional

_BRACKETS = re.compile(r"[()<>]")  # Whisper's rules drop what they hold, but a reader says it
_NOTES = re.compile(r"\[[^][]*\]")  # as in [laughs]
_MANY_DIGITS = re.compile(r"\d{30}")  # past what the English rules can turn into a number


class ErrorRates:
    def __init__(self, spellings: Mapping[str, str]) -> None:
        from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

        self._english = EnglishTextNormalizer(spellings)
        self._distance = import_optional("rapidfuzz.distance", "The transcribe stage").Levenshtein.distance

    def words(self, text: str, language: str | None) -> list[str]:
        """Whisper's rules for other languages split words at every vowel sign, as in Tamil, so they are not used."""
        text = unicodedata.normalize("NFKC", _BRACKETS.sub(" ", _NOTES.sub(" ", text))).replace("\u2019", "'")
        if language == "en" and not _MANY_DIGITS.search(text):
            return [word for word in self._english(text).split() if any(map(str.isalnum, word))]
        return "".join(" " if unicodedata.category(it)[0] in "PS" else it for it in text.casefold()).split()

    def cer_and_wer(self, caption: str, transcript: str, language: str | None) -> tuple[float, float]:
        """The character and the word error rate."""
        meant, heard = self.words(caption, language), self.words(transcript, language)
        return self._rate(" ".join(meant), " ".join(heard)), self._rate(meant, heard)

    def _rate(self, meant: Sequence[str], heard: Sequence[str]) -> float:
        return round(self._distance(meant, heard) / len(meant), 6) if meant else float(bool(heard))
