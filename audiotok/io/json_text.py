"""Encode the cells of users' tables as JSON text, including values for which JSON has no type."""

import json
from decimal import Decimal


def _to_json_value(value: object) -> object:
    """Convert a value that JSON has no type for: a Decimal becomes a float, and anything else becomes text."""
    return float(value) if isinstance(value, Decimal) else str(value)


# This is like `json.dumps`, but accepts any cell that a table may hold.
to_json = json.JSONEncoder(ensure_ascii=False, default=_to_json_value).encode
