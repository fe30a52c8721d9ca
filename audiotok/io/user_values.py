"""Parse names, numbers and booleans in the many forms in which people write them in tables."""

import math
import re
import unicodedata
from functools import lru_cache

_MAX_REPR_LENGTH = 80

_TRUE_WORDS = ("true", "t", "yes", "y", "1", "1.0")
_FALSE_WORDS = ("false", "f", "no", "n", "0", "0.0")
_BOOL_BY_WORD = dict.fromkeys(_TRUE_WORDS, True) | dict.fromkeys(_FALSE_WORDS, False)

# A whole number with more digits than a float is sure to hold.
_LONG_INTEGER = re.compile(r"(?P<digits>[+-]?\d{16,100})(\.0*)?")
# A number with thousands separators and a different decimal mark: `1,250.5`, `1.250,5` or `1 250,5`.
_WITH_THOUSANDS = re.compile(r"[+-]?\d{1,3}(?P<separator>[,. ])\d{3}(?:\1\d{3})*(?!\1)[,.]\d+")
# A number or a time whose comma can only be a decimal mark: `1,5`, `0,500` or `0:01,500`, but not `1,500`.
_WITH_DECIMAL_COMMA = re.compile(r"[+-]?(\d+,(\d{1,2}|\d{4,})|0,\d+)|\d+(:\d\d){1,2},\d+")


def short_repr(value: object) -> str:
    """Return `repr(value)`, shortened to fit in a message."""
    text = repr(value)
    if len(text) <= _MAX_REPR_LENGTH:
        return text
    return text[: _MAX_REPR_LENGTH - 3] + "..."


@lru_cache(4096)
def normalize_name(name: str) -> str:
    """Return a column's name in lower case, with underscores for spaces and hyphens: `File Name` gives `file_name`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def parse_number(value: object) -> float | None:
    """Parse a finite number such as `1.5`, `1,5` or `1,250.5`, or a time such as `0:01.5`, which gives seconds.

    Returns None for anything else. That includes `1,500`, which could mean either 1.5 or 1500.
    """
    text = str(value)
    try:
        number = float(text)
    except ValueError:
        return _parse_formatted_number(text)
    return number if math.isfinite(number) else None


def parse_exact_number(value: object) -> int | float | None:
    """Parse a number as `parse_number` does, but return a long whole number, such as an id, as an exact int."""
    text = str(value).strip()
    if match := _LONG_INTEGER.fullmatch(text):
        return int(match["digits"])
    return parse_number(text)


def _parse_formatted_number(text: str) -> float | None:
    """Parse a number with thousands separators or a decimal comma, or a time `[HOURS:]MINUTES:SECONDS`."""
    text = unicodedata.normalize("NFKC", text).strip()  # Makes full-width digits and no-break spaces ordinary.
    if match := _WITH_THOUSANDS.fullmatch(text):
        text = text.replace(match["separator"], "").replace(",", ".")
    elif _WITH_DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")

    # "1:02:03" gives "03", "02" and "1", which are multiplied by 1, 60 and 3600. A plain number has only one part.
    parts = reversed(text.split(":", 2))
    try:
        number = sum(float(part) * 60.0**power for power, part in enumerate(parts))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def parse_bool(value: object) -> bool | None:
    """Parse a word such as `yes`, `F` or `1` as a boolean. Returns None for anything else."""
    return _BOOL_BY_WORD.get(str(value).strip().lower())
