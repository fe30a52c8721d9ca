"""Reduce a text to what is spoken, so that two ways of writing the same speech become equal.

To *fold* a text is to remove the differences of spelling that cannot be heard, such as case and optional vowel marks.
An *unspaced script*, such as Chinese or Thai, puts no spaces between words. A *note* is text that describes the sound
and is not spoken, such as `[music]` or `<laugh>`. A *reading* is one way to say a number that is written in digits.
"""

import unicodedata
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import regex

from audiotok.errors import import_optional
from audiotok.models.speech.number_words import WrittenNumber, commonest_reading

# The inside of a character class. U+30FC is the mark of a long vowel in Japanese, which Unicode gives to no script.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
# The zero-width space and non-joiner. Other writers put either a space or nothing in their place.
ZERO_WIDTH_BREAKS = "\u200b\u200c"

_NEEDED_BY = "Comparing text with speech"
_SPACED_LETTER = rf"[[\p{{L}}\p{{M}}]--[{UNSPACED_SCRIPTS}]]"
_NOTE = regex.compile(
    rf"""
      \[ [^\]\[]*+ \]                                   # [door slams]
    | \{{\\ [^{{}}]*+ \}}                               # a style code of subtitles
    | < [/|\p{{L}}] [^<>\s]*+ >                         # <laugh>, </i>
    | < \d++ : [\d:.]++ >                               # a word's time in subtitles
    | < \p{{L}}++ \s [^<>="]*+ =" [^<>]*+ >             # <font color="red">
    # Several words are a note, as in <clears throat>, unless letters touch both brackets, as in a<b and c>d.
    | (?<! {_SPACED_LETTER} | \d ) < \p{{L}} [^<>]*+ (?<!\s) >
    | < \p{{L}} [^<>]*+ (?<!\s) > (?! {_SPACED_LETTER} | \d )
    """,
    regex.VERBOSE | regex.VERSION1,
)
_INVISIBLE = regex.compile(rf"[\p{{Default_Ignorable_Code_Point}}--[{ZERO_WIDTH_BREAKS}]]", regex.VERSION1)
# The second kind are apostrophes only inside a word. Elsewhere they are quotation marks.
_APOSTROPHE = regex.compile(r"[\u2019\u02bb\u02bc]|(?<=\p{L})[\u2018\u00b4`](?=\p{L})")
_NATIVE_DIGIT = regex.compile(r"[^\D0-9]")
_OPTIONAL_MARK = regex.compile(
    r"""
      [\u0610-\u061a\u064b-\u065f\u0670\u06d6-\u06ed]   # Arabic vowels, and marks for recitation
    | \u0640                                            # the tatweel, which only stretches an Arabic word
    | [\p{Hebrew}&&\p{Mn}]                              # Hebrew vowels, and marks for chanting
    | (?<=\p{Cyrillic}) [\u0300\u0301]                  # stress
    | (?<=i) \u0307                                     # the second dot that case folding gives to a Turkish capital I
    """,
    regex.VERBOSE | regex.VERSION1,
)
_HAN = regex.compile(r"\p{Han}")

# Each table maps a letter to the one that writers use in its place.
_VARIANTS = str.maketrans(
    {
        "\u0623": "\u0627",  # Arabic alef, with a hamza above
        "\u0625": "\u0627",  # with a hamza below
        "\u0671": "\u0627",  # with a wasla
        "\u06cc": "\u064a",  # Persian yeh, and Arabic yeh
        "\u06a9": "\u0643",  # Persian kaf, and Arabic kaf
        "\u066b": ".",  # the Arabic decimal point
        "\u066c": ",",  # the Arabic separator of thousands
        "\u3007": "零",  # the two Chinese zeros
    }
)
_VARIANTS_BY_LANGUAGE = {
    "ar": str.maketrans("\u0622", "\u0627"),  # alef with a madda
    "fa": str.maketrans("\u0649\u06c0", "\u064a\u0647"),  # yeh with no dots, and heh with a hamza
    "ro": str.maketrans("şţ", "șț"),  # a cedilla for a comma
    "ru": str.maketrans("\u0451\u0450\u045d", "\u0435\u0435\u0438"),  # yo, and the two letters that include a stress
}
_TURKISH_LOWER_CASE = str.maketrans("I\u0130", "\u0131i")  # The dotted and the dotless I are different letters.

_TOKEN = regex.compile(
    rf"""
    (?P<gap> [^\p{{L}}\p{{M}}0-9]*+ )
    (?:
        (?P<digits> [0-9]++ (?: [.,][0-9]++ | (?<![0-9]{{4}}) ['\ ][0-9]{{3}}(?![0-9]) )*+ )
        (?: [-':.]? (?P<suffix> {_SPACED_LETTER}{{1,6}}+ ) (?!{_SPACED_LETTER}) )?
      | (?P<letters> [\p{{L}}\p{{M}}]{{1,40}} )   # A longer run becomes several tokens with no gap between them.
      | \Z
    )
    """,
    regex.VERBOSE | regex.VERSION1,
)
_NOT_SPOKEN = regex.compile(r"(?:[^\p{L}\p{M}0-9.]|(?<![0-9])\.)+")  # A point stays in a number that has no words.
_DASHES = ("-", "\u2013", "\u2212")


@dataclass
class Token:
    """A run of letters or a number, in a folded text."""

    gap: str  # the spaces and punctuation before it
    spoken: str  # its letters, or a reading of the number, which may have spaces
    number: WrittenNumber | None = None


@lru_cache(maxsize=1 << 17)
def spoken_letters(word: str, language: str | None) -> str:
    """Return only the letters of a word that are compared with speech, or "" if it is punctuation or a note.

    The letters are folded, and digits are spelled in their commonest reading. In a language whose numbers cannot be
    spelled, they stay as ASCII digits. A run of Chinese gives the same letters whole as character by character.
    """
    language = base_language(language)
    tokens = tokenize(without_notes(word), language)
    return "".join(token.spoken for token in tokens).replace(" ", "")


def base_language(language: str | None) -> str | None:
    """Return a language's code in lower case and without its region: "pt" for "pt-BR"."""
    if not language:
        return None
    return language.lower().replace("_", "-").partition("-")[0]


def without_notes(text: str) -> str:
    """Remove a text's notes and invisible characters, and give its letters, digits and apostrophes their plain form."""
    text = _INVISIBLE.sub("", text)
    text = _APOSTROPHE.sub("'", text)
    text = unicodedata.normalize("NFKC", text)  # This also replaces full-width forms and ligatures.
    text = _NATIVE_DIGIT.sub(lambda digit: str(unicodedata.decimal(digit[0], digit[0])), text)
    return _NOTE.sub(" ", text)


def tokenize(text: str, language: str | None) -> list[Token]:
    """Fold a text that `without_notes` returned, and split it into tokens. A number gets its commonest reading."""
    tokens = []
    for match in _TOKEN.finditer(fold(text, language)):
        gap = match["gap"]
        if match["letters"]:
            tokens.append(Token(gap, match["letters"]))
        elif match["digits"]:
            number = WrittenNumber(match["digits"], match["suffix"] or "", has_dash=gap.endswith(_DASHES))
            tokens.append(Token(gap, fold_reading(commonest_reading(number, language), language), number))
    return tokens


def fold_reading(reading: str, language: str | None) -> str:
    """Fold the words of a number, and leave only single spaces between them."""
    return _NOT_SPOKEN.sub(" ", fold(without_notes(reading), language)).strip()


def fold(text: str, language: str | None) -> str:
    """Return the text in lower case, without optional marks, and with one form of each letter that has several."""
    if language in ("tr", "az"):
        text = text.translate(_TURKISH_LOWER_CASE)
    text = text.casefold()
    if text.isascii():
        return text

    text = unicodedata.normalize("NFC", text)  # Case folding splits some letters from their accents.
    text = _OPTIONAL_MARK.sub("", text)
    text = text.translate(_VARIANTS).translate(_VARIANTS_BY_LANGUAGE.get(language or "", {}))
    if language in ("sr", "bs", "hr"):
        text = import_optional("cyrtranslit", _NEEDED_BY).to_latin(text, "sr")
    if language != "ja":  # Japanese tells apart some characters that Simplified Chinese merges.
        text = _HAN.sub(lambda character: _simplified(character[0]), text)
    return text


@cache
def _simplified(character: str) -> str:
    """Return the Simplified form of a Chinese character.

    OpenCC would convert a few characters differently in different phrases. Then one wrong character in a transcript
    could change its neighbour too, so each character is converted alone.
    """
    if character == "著":  # Taiwan writes this for 着 as well.
        return "着"
    converter = _chinese_converter()
    simplified: str = converter.convert(converter.convert(character))  # A few results can be simplified further.
    return simplified


@cache
def _chinese_converter() -> Any:
    return import_optional("opencc", _NEEDED_BY).OpenCC("t2s")
