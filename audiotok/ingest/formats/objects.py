"""JSON: a list of objects, or one object a line. The content decides, since manifests of lines are named `.json`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from itertools import chain, islice
from typing import Any, TextIO

import ijson

from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest.cells import Row, malformed
from audiotok.ingest.formats.base import Fit, Table
from audiotok.ingest.formats.text import lines, open_text
from audiotok.io.values import shown

NAMING_ROWS = 1000  # the keys of this many rows are the header

_decode = json.JSONDecoder(parse_float=Decimal).decode  # so that an id of 1.10 stays 1.10


class _AsUtf8:
    def __init__(self, text: TextIO) -> None:
        self._text = text

    def read(self, size: int) -> bytes:
        return self._text.read(size).encode()


def _list_items(uri: str, text: TextIO) -> Iterator[Any]:
    try:
        yield from ijson.items(_AsUtf8(text), "item")
    except ijson.JSONError as error:
        raise AudiotokError(f"{uri} is not valid JSON: {' '.join(str(error).split())}") from error


def _line_items(text: TextIO) -> Iterator[Any]:
    for line in lines(text):
        if isinstance(line, BadInput):
            yield line
        elif line.strip():
            try:
                item = _decode(line)
                if "\\ud" in line or "\\uD" in line:  # half of a surrogate pair cannot be stored
                    json.dumps(item, ensure_ascii=False, default=str).encode()
                yield item
            except (ValueError, RecursionError) as error:
                yield malformed(f"not valid JSON ({error}): {shown(line.strip())}")


@contextmanager
def open_json(uri: str, encoding: str, _fit: Fit) -> Iterator[Table]:
    with open_text(uri, encoding) as text:
        is_list = text.read(4096).lstrip().startswith("[")
        text.seek(0)
        rows: Iterator[Row | BadInput] = (
            item if isinstance(item, dict | BadInput) else malformed(f"not a JSON object: {shown(item)}")
            for item in (_list_items(uri, text) if is_list else _line_items(text))
            if item != {}
        )
        head = list(islice(rows, NAMING_ROWS))
        names = list(dict.fromkeys(key for row in head if isinstance(row, dict) for key in row))
        if head and not names:
            raise AudiotokError(f"{uri} should hold a list of objects, or one object a line. Row 1 is {head[0]}")
        yield Table(names, chain(head, rows))
