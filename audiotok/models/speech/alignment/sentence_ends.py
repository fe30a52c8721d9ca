"""Find where the sentences and clauses of a text end, in any language."""

import re
import unicodedata

from audiotok.errors import import_optional

_QUOTATION_MARKS = '"\u201c\u201d\u201e\u00ab\u00bb\u2039\u203a\u300c\u300d\u300e\u300f'
_CLOSING_MARKS = _QUOTATION_MARKS + "'\u2018\u2019)]\uff09_* "
# The segmenter ends no sentence inside a quotation, however long it is. So it gets the text with these marks blanked.
# A single quotation mark is one that has no letter on one side, unlike an apostrophe inside a word.
_QUOTATION_MARK = re.compile(rf"[{_QUOTATION_MARKS}]|(?<!\w)['\u2018\u2019]|['\u2018\u2019](?!\w)")
_SPACE = re.compile(r"\s")
# These are the full stops, question marks and exclamation marks of the scripts that Whisper knows.
_TERMINAL_MARKS = tuple(".!?\u2026\u3002\uff01\uff1f\uff0e\u0964\u0965\u061f\u06d4\u0589\u1362\u104b\u17d4\u0f0d")
_DASHES = ("-", "\u2013", "\u2014")


def ends_with_terminal_mark(text: str) -> bool:
    """Return True if a text ends with a mark such as a full stop, not counting closing quotes and brackets."""
    return text.rstrip().rstrip(_CLOSING_MARKS).endswith(_TERMINAL_MARKS)


def ends_with_punctuation(text: str) -> bool:
    """Return True if a text ends with a mark at which a reader may pause, such as a comma, a colon or a dash."""
    text = text.rstrip().rstrip(_CLOSING_MARKS)
    return bool(text) and (unicodedata.category(text[-1]) == "Po" or text.endswith(_DASHES))


def find_sentence_starts(paragraph: str, language: str | None) -> list[int]:
    """Return the index of the first letter or digit of each of a paragraph's sentences, apart from the first."""
    segment = import_optional("sentencex", "Cutting at sentences").segment
    plain_text = _SPACE.sub(" ", _QUOTATION_MARK.sub(" ", paragraph))  # This has the same length as the paragraph.
    has_capitals = not paragraph.islower()

    starts: list[int] = []
    sentence_start = 0
    for sentence in segment(language or "en", plain_text):
        sentence_start = plain_text.index(sentence, sentence_start)
        first_letter = next((index for index, char in enumerate(sentence) if char.isalnum()), None)
        if first_letter is not None:
            continues_sentence = has_capitals and sentence[first_letter].islower()  # as in: "Why?" she asked.
            if not (starts and continues_sentence):
                starts.append(sentence_start + first_letter)
        sentence_start += len(sentence)
    return starts[1:]
