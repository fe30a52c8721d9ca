"""Keep text as text in a CSV file that a spreadsheet opens, by putting an apostrophe before it where needed."""

import re

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# A spreadsheet turns these into numbers, dates, times or truth values, and saves them in another form.
_CONVERTED = re.compile(
    rf"[\W_]*\d[\d\W_]*(e[+-]?\d+|[ap]m)?|true|false|{_MONTH}[ ./-]+\d[\d ,./-]*|\d+[ ./-]+{_MONTH}[\d ,./-]*",
    re.IGNORECASE,
)
_MAX_CONVERTED_CHARACTERS = 100  # A longer text is not matched against `_CONVERTED`.


def could_be_formula(text: str) -> bool:
    return text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))


def escape_cell(text: str) -> str:
    """Return a cell that a spreadsheet neither runs nor converts. `unescape_cell` gives the text back."""
    return f"'{text}" if _needs_apostrophe(text) else text


def unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_apostrophe(cell) else cell


def _needs_apostrophe(text: str) -> bool:
    bare = text.lstrip("'")  # A text that looks escaped already is escaped once more.
    is_converted = len(bare) <= _MAX_CONVERTED_CHARACTERS and _CONVERTED.fullmatch(bare.strip())
    return could_be_formula(bare) or bare.startswith("#") or bool(is_converted)
