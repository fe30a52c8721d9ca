"""Names, numbers and truths, as people write them."""

import math
import re
import unicodedata
from functools import lru_cache

_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0", "0.0"), False
)


def short_repr(value: object) -> str:
    """Quote a user's value, shortened, for a message."""
    quoted = repr(value)
    return quoted if len(quoted) <= 80 else f"{quoted[:77]}..."


@lru_cache(4096)
def normalize_name(name: str) -> str:
    """A column's name without regard to case or spacing."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def parse_number(value: object) -> float | None:
    """Read `1.5`, `1,5`, `1,250.5` or `0:01.5`. Gives None for anything else, `1,500` among them: it may be either."""
    try:
        number = float(text := str(value))
    except ValueError:
        return _as_typed(text)
    return number if math.isfinite(number) else None


def parse_exact_number(value: object) -> int | float | None:
    """Read a number as `as_number` does, but keep every digit of a whole one, such as an id of 19 digits."""
    text = str(value).strip()
    whole = re.fullmatch(r"([+-]?\d{16,100})(\.0*)?", text)
    return int(whole[1]) if whole else parse_number(text)


def _as_typed(text: str) -> float | None:
    text = unicodedata.normalize("NFKC", text).strip()
    if grouped := re.fullmatch(r"[+-]?\d{1,3}([,. ])\d{3}(?:\1\d{3})*(?!\1)[,.]\d+", text):
        text = text.replace(grouped[1], "").replace(",", ".")
    elif re.fullmatch(r"[+-]?(\d+,(\d{1,2}|\d{4,})|0,\d+)|\d+(:\d\d){1,2},\d+", text):
        text = text.replace(",", ".")
    try:
        number = sum(float(part) * 60.0**place for place, part in enumerate(reversed(text.split(":", 2))))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def parse_bool(value: object) -> bool | None:
    return _TRUTHS.get(str(value).strip().lower())
