"""Spell a number that is written in digits, in each way that a speaker of the language may read it.

The words come from the rules of Unicode's CLDR, through the package unicode-rbnf. A language has several *rule sets*,
one for each grammatical form, such as "spellout-ordinal-feminine". A *reading* is one way to say a number. A
*language* is a lower-case code with no region, such as "de", or None if it is not known.
"""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

from audiotok.errors import import_optional

MAX_DIGITS = 15  # A longer number is read digit by digit.

# The languages whose rules have another name. Serbian is compared in Latin letters.
_RULES_NAME_BY_LANGUAGE = {"nb": "no", "sr": "sr_Latn", "tl": "fil"}
# These languages make an ordinal with a word that is also written beside digits, as in 第3. So "3" is never "third".
_LANGUAGES_WITH_ORDINAL_WORD = {"id", "ja", "km", "lo", "ms", "my", "th", "vi", "yue", "zh"}
# For these, CLDR's words above 10 are often not the ones that people write. Tamil, for example, fuses them.
_LANGUAGES_WITH_ROUGH_RULES = {"am", "lo", "ta"}
# Common forms that CLDR lacks, as (its words, the other form). Any combination of them gives one more reading.
_OTHER_FORMS = {
    "ar": [("ة مائة", "مائة"), ("مائة", "مئة"), ("ون", "ين"), ("ألفين", "ألفان"), ("إثنان", "اثنين")],
    "el": [("χίλιάδες", "χιλιάδες")],
    "hi": [("हज़ार", "हजार"), ("पाँच", "पांच")],
    "hr": [(" i ", " ")],
    "sr": [(" i ", " ")],
    "vi": [("nghìn", "ngàn"), ("mươi tư", "mươi bốn"), ("lẻ", "linh")],
    "zh": [("二千", "两千"), ("二百", "两百")],
}
# CLDR has no word for the decimal point in these languages.
_DECIMAL_POINT_BY_LANGUAGE = {"ja": "点", "ru": "запятая"}
_PLAIN_RULE_SET = "spellout-numbering"
_YEAR_RULE_SET = "spellout-numbering-year"
_LIKELY_YEARS = range(1100, 2100)
_SOFT_HYPHEN = "\u00ad"  # The rules put this between the parts of a compound, as in drei-hundert.

# A whole part, which may have groups of thousands (or India's groups of two digits), and then perhaps a fraction.
# The fraction's separator must differ from that of the groups.
_GROUPED_NUMBER = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<separator>[.,' ])(?:\d{2,3}(?P=separator))*\d{3})"
    r"(?:(?!(?P=separator))[.,](?P<fraction>\d+))?"
)
_PLAIN_NUMBER = re.compile(r"(?P<whole>\d+)(?:[.,](?P<fraction>\d+))?")


class WrittenNumber(NamedTuple):
    """A number as a text has it."""

    digits: str  # ASCII digits with their separators, such as "1.234,5"
    suffix: str = ""  # the letters that are attached to it, such as the "er" of "1er"
    has_dash: bool = False  # True if a dash comes just before it, which may be a minus sign


def can_spell_numbers(language: str | None) -> bool:
    """Return True if there are rules that spell this language's numbers as people write them."""
    return _engine(language) is not None and language not in _LANGUAGES_WITH_ROUGH_RULES


@lru_cache(maxsize=1 << 14)
def commonest_reading(number: WrittenNumber, language: str | None) -> str:
    """Return the likeliest reading of a number. In a language with no rules, this is its digits without groups."""
    if number.suffix:
        return all_readings(number, language)[0]
    return next(_unsigned_readings(number.digits, language))


@lru_cache(maxsize=1 << 10)
def all_readings(number: WrittenNumber, language: str | None) -> tuple[str, ...]:
    """Return a number's readings, the commonest first: in every gender and case, as an ordinal, and as a year."""
    readings = list(_unsigned_readings(number.digits, language))
    for words, other_form in _OTHER_FORMS.get(language or "", ()):
        readings += [reading.replace(words, other_form) for reading in readings if words in reading]
    if number.suffix:
        # A suffix either repeats the end of the word ("1er" is "premier"), or adds to it ("3mal" is "dreimal").
        with_that_ending = [reading for reading in readings if reading.endswith(number.suffix)]
        readings = with_that_ending + [reading + number.suffix for reading in readings]
    if number.has_dash:
        readings += [f"{_minus_sign(language)} {reading}" for reading in readings]
    return tuple(dict.fromkeys(readings))


def compound_parts(language: str | None) -> set[str]:
    """Return the words from which the language builds its numbers, such as "drei", "hundert" and "und"."""
    numbers = [*range(100), *range(100, 1000, 100), 1000, 2000, 5000, 10**6, 2 * 10**6]
    spelled = " ".join(_spell(number, language) or "" for number in numbers)
    return set(spelled.replace(_SOFT_HYPHEN, " ").replace("-", " ").split())


def _unsigned_readings(digits: str, language: str | None) -> Iterator[str]:
    """Yield the readings of digits with separators, the commonest first.

    Writers and Whisper do not keep to their language's separators, so "1.500" is read both as 1500 and as 1.5.
    """
    matches = [match for pattern in (_GROUPED_NUMBER, _PLAIN_NUMBER) if (match := pattern.fullmatch(digits))]
    for match in matches:
        whole = re.sub(r"\D", "", match["whole"])
        if match["fraction"]:
            yield from _decimal_readings(whole, match["fraction"], language)
        else:
            yield from _integer_readings(whole, language)
    if not matches or " " in digits:  # These are, or may be, several numbers, such as the parts of a date.
        yield " ".join(next(_integer_readings(part, language)) for part in re.findall(r"\d+", digits))


def _integer_readings(digits: str, language: str | None) -> Iterator[str]:
    """Yield the readings of a run of digits, the commonest first. There is always at least one."""
    if len(digits) > MAX_DIGITS or _engine(language) is None:
        yield _digit_by_digit(digits, language)
        return

    value = int(digits)
    if value in _LIKELY_YEARS and value % 100 and (year := _spell(value, language, _YEAR_RULE_SET)):
        yield year
    # People leave out the "one" of "one hundred", "one thousand" and "one million".
    may_drop_one = digits[0] == "1" and len(digits) in (3, 4, 7)
    for rule_set in _rule_sets(language):
        if reading := _spell(value, language, rule_set):
            yield reading
            if may_drop_one:
                yield from _without_leading_one(reading, language)
    if len(digits) > 2 or digits[0] == "0" or not _spell(value, language):
        yield _digit_by_digit(digits, language)


def _without_leading_one(reading: str, language: str | None) -> Iterator[str]:
    """Yield the rest of a reading, if it starts with a form of the word "one"."""
    ones = [one for one in all_readings(WrittenNumber("1"), language) if reading.startswith(one)]
    if ones:
        yield reading.removeprefix(max(ones, key=len))


def _decimal_readings(whole: str, fraction: str, language: str | None) -> Iterator[str]:
    """Yield the readings of a decimal number. Its fraction is read digit by digit, or as a number of its own."""
    if _engine(language) is None:
        yield f"{whole}.{fraction}"
        return

    fraction_readings = [_digit_by_digit(fraction, language)]
    if significant := fraction.lstrip("0"):
        leading_zeros = _digit_by_digit(fraction.removesuffix(significant), language)
        fraction_readings.append(f"{leading_zeros} {next(_integer_readings(significant, language))}")
    for whole_reading in _integer_readings(whole, language):
        for fraction_reading in fraction_readings:
            yield f"{whole_reading} {_decimal_point(language)} {fraction_reading}"
    if language == "ru" and len(whole + fraction) <= MAX_DIGITS:
        yield _russian_decimal(int(whole), fraction)


def _russian_decimal(whole: int, fraction: str) -> str:
    """Return a decimal as Russian reads it: 2.5 is "two wholes, five tenths". unicode-rbnf gets this form wrong."""
    whole_words = _spell(whole, "ru", "spellout-cardinal-feminine") or ""
    numerator = _spell(int(fraction), "ru", "spellout-cardinal-feminine") or ""
    wholes = "целая" if whole_words.endswith("одна") else "целых"
    denominator_form = "feminine" if numerator.endswith("одна") else "plural-genitive"
    denominator = _spell(10 ** len(fraction), "ru", f"spellout-ordinal-{denominator_form}")
    return f"{whole_words} {wholes} {numerator} {denominator}"


@cache
def _decimal_point(language: str | None) -> str:
    """Return the word for the decimal point, which is what stands between "seven" and "eight" in 7.8."""
    if language in _DECIMAL_POINT_BY_LANGUAGE:
        return _DECIMAL_POINT_BY_LANGUAGE[language]
    for rule_set in _rule_sets(language):
        if spelled := _spell("7.8", language, rule_set):
            seven, eight, zero = (_spell(digit, language, rule_set) or "" for digit in (7, 8, 0))
            return spelled.removeprefix(seven).removesuffix(eight).removesuffix(zero)  # Polish gives "zero" in error.
    return ""


@cache
def _minus_sign(language: str | None) -> str:
    """Return the word for the minus sign, or "" if it is not known."""
    for rule_set in _rule_sets(language):
        if spelled := _spell(-7, language, rule_set):
            return spelled.removesuffix(_spell(7, language, rule_set) or "")
    return ""


def _digit_by_digit(digits: str, language: str | None) -> str:
    """Return the name of each digit, or the digits themselves in a language with no rules."""
    if _engine(language) is None:
        return digits
    return " ".join(_spell(int(digit), language) or digit for digit in digits)


@lru_cache(maxsize=1 << 12)
def _spell(value: int | str, language: str | None, rule_set: str = _PLAIN_RULE_SET) -> str | None:
    """Return a number's words by one rule set, or None if the rule set has no words for it."""
    engine = _engine(language)
    if engine is None:
        return None
    from unicode_rbnf.engine import RbnfError

    try:
        words = "".join(engine.iter_format_number(value, rule_set))
    except (RbnfError, RecursionError):  # Some rule sets refer to themselves without end for a large number.
        return None
    return None if re.search(r"\d", words) else words


@cache
def _rule_sets(language: str | None) -> list[str]:
    """Return the names of the rule sets that spell numbers in words, the plain one first."""
    engine = _engine(language)
    rule_sets = engine.rulesets.values() if engine else []
    names = [rules.name for rules in rule_sets if rules.name.startswith("spellout") and not rules.is_private]
    if language in _LANGUAGES_WITH_ORDINAL_WORD:
        names = [name for name in names if "ordinal" not in name]
    # A shorter name is a plainer form: "spellout-ordinal" comes before "spellout-ordinal-feminine".
    return sorted(names, key=lambda name: (name != _PLAIN_RULE_SET, len(name)))


@cache
def _engine(language: str | None) -> Any:
    """Return unicode-rbnf's `RbnfEngine` for a language, or None if it has no rules for the language."""
    engine_class = import_optional("unicode_rbnf", "Comparing text with speech").RbnfEngine
    name = _RULES_NAME_BY_LANGUAGE.get(language or "", language)
    if name not in engine_class.get_supported_languages():
        return None
    return engine_class.for_language(name)
