"""JSON: a list of objects, or one object a line. The content decides, since manifests of lines are named `.json`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import lru_cache
from typing import Any, TextIO

import ijson

from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest import archive_paths
from audiotok.ingest.cells import TableKind, malformed_row
from audiotok.ingest.formats.lhotse import CUT_COLUMNS, cuts_to_rows, is_cut_manifest
from audiotok.ingest.formats.row_stream import (
    Line,
    ReadOptions,
    Rows,
    RowStream,
    peek_head,
    to_row_blocks,
    unique_keys,
    valid_rows,
)
from audiotok.ingest.formats.text_files import open_text, read_lines
from audiotok.ingest.line_blocks import split_into_blocks
from audiotok.io import files
from audiotok.io.user_values import short_repr

MAX_DEPTH = 64
MAX_KEYS = 1000

_decode = json.JSONDecoder(parse_float=Decimal).decode  # so that an id of 1.10 stays 1.10
_DEEPER = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


class _AsUtf8:
    def __init__(self, text: TextIO) -> None:
        self._text = text

    def read(self, size: int) -> bytes:
        return self._text.read(size).encode()


@contextmanager
def _parsing(uri: str) -> Iterator[None]:
    try:
        yield
    except (ijson.JSONError, ArithmeticError, ValueError, SystemError) as error:
        if isinstance(error, UnicodeError):
            raise
        raise AudiotokError(f"{uri} is not valid JSON: {' '.join(str(error).split())}") from error


def _list_items(uri: str, text: TextIO) -> Iterator[Any]:
    with _parsing(uri):
        yield from ijson.items(_AsUtf8(text), "item")


def _list_keys(uri: str, text: TextIO) -> Iterator[str]:
    """It builds no item, so it is what finds a list that is too deep to build."""
    depth = 0
    with _parsing(uri):
        for event, value in ijson.basic_parse(_AsUtf8(text)):
            if (depth := depth + _DEEPER.get(event, 0)) > MAX_DEPTH + 1:
                raise AudiotokError(f"{uri} has a row that is nested past the limit of {MAX_DEPTH} levels.")
            if depth == 2 and event == "map_key":
                yield value


def _is_too_deep(item: Any) -> bool:
    level = [item]
    for _ in range(MAX_DEPTH):
        level = [
            it for at in level if isinstance(at, dict | list) for it in (at.values() if isinstance(at, dict) else at)
        ]
    return any(isinstance(it, dict | list) for it in level)


def parse_json(text: str) -> Any:
    """Or the BadInput that it is."""
    try:
        item = _decode(text)
        if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(item):
            raise RecursionError
        if "\\ud" in text or "\\uD" in text:  # half of a surrogate pair cannot be stored
            json.dumps(item, ensure_ascii=False, default=str).encode()
    except RecursionError:
        return malformed_row(f"the row is nested past the limit of {MAX_DEPTH} levels")
    except (ArithmeticError, ValueError) as error:
        return malformed_row(f"not valid JSON ({error}): {short_repr(text.strip())}")
    return item


def _line_items(source: Iterator[Line]) -> Iterator[Any]:
    return (
        it if isinstance(it, BadInput) else parse_json(it) for it in source if isinstance(it, BadInput) or it.strip()
    )


def _is_list(text: TextIO) -> bool:
    starts_so = text.read(4096).lstrip().startswith("[")
    text.seek(0)
    return starts_so


@lru_cache(4096)
def _keys(uri: str, encoding: str, stamp: files.FileStat) -> list[str]:
    """Of every row, since any may be the first to have one. So a table is passed over once before it is read."""
    found: dict[str, None] = {}
    with open_text(uri, encoding, stamp) as text:
        by_line = (key for item in _line_items(read_lines(text)) if isinstance(item, dict) for key in item)
        for key in _list_keys(uri, text) if _is_list(text) else by_line:
            found[key] = None
            if is_cut_manifest(found):  # whose columns are not their keys
                break
            if len(found) > MAX_KEYS:
                raise AudiotokError(f"The rows of {uri} have over {MAX_KEYS:,} different keys, which is the limit.")
    return list(found)


def _rows(items: Iterator[Any]) -> Rows:
    return (
        item if isinstance(item, dict | BadInput) else malformed_row(f"not a JSON object: {short_repr(item)}")
        for item in items
        if item != {}
    )


@contextmanager
def open_json(uri: str, hints: ReadOptions) -> Iterator[RowStream]:
    names = _keys(uri, hints.encoding, stamp := archive_paths.stat_path(uri))

    def rows(items: Iterator[Any]) -> Rows:
        return cuts_to_rows(_rows(items)) if is_cut_manifest(names) else _rows(items)

    def line_rows(source: Iterator[Line]) -> Rows:
        return rows(_line_items(source))

    with open_text(uri, hints.encoding, stamp) as text:
        if _is_list(text):
            first_rows, all_rows = peek_head(rows(_list_items(uri, text)))
            table = RowStream(names, all_rows, sample=valid_rows(first_rows))
        else:
            head, source = peek_head(read_lines(text))
            blocks = to_row_blocks(split_into_blocks(source), line_rows, names)
            table = RowStream(names, line_rows(source), blocks=blocks, sample=valid_rows(line_rows(iter(head))))
        if not names and (first := next(table.rows, None)):
            raise AudiotokError(f"{uri} should hold a list of objects, or one object a line. Row 1 is {first}")
        if is_cut_manifest(names):
            table.kind, table.names = TableKind.CUTS, unique_keys([dict.fromkeys(CUT_COLUMNS), *(table.sample or ())])
        yield table
