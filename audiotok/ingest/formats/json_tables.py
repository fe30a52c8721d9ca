"""Read a JSON table, which is either one array of objects or one object per line (JSON Lines).

The content decides which of the two it is, since manifests in JSON Lines are often named `.json`. If the objects are
Lhotse cuts, they are converted to rows by `lhotse.py`.

A row is a dict from column name to cell, and the objects' keys are the column names. A `BadInput` takes the place of a
row that is malformed.
"""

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

MAX_DEPTH = 64  # levels of nesting within one row
MAX_KEYS = 1000  # different keys in all the rows of one file

_decode = json.JSONDecoder(parse_float=Decimal).decode  # Decimal keeps an id such as 1.10 as it was written.
_DEPTH_CHANGE_BY_EVENT = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


@contextmanager
def open_json(uri: str, options: ReadOptions) -> Iterator[RowStream]:
    """Open a JSON or JSON Lines file as a stream of rows.

    Lhotse cuts are converted to rows. For JSON Lines, the stream also offers its rows in blocks of lines, which can be
    cached separately. Raise AudiotokError if the file holds values, but no objects with keys.
    """
    file_stat = archive_paths.stat_path(uri)
    keys = _scan_keys(uri, options.encoding, file_stat)
    is_lhotse = is_cut_manifest(keys)

    def values_to_rows(values: Iterator[Any]) -> Rows:
        """Return the rows for parsed JSON values: the objects themselves, or the supervisions of Lhotse cuts."""
        objects = _require_objects(values)
        return cuts_to_rows(objects) if is_lhotse else objects

    def lines_to_rows(lines: Iterator[Line]) -> Rows:
        return values_to_rows(_parse_lines(lines))

    with open_text(uri, options.encoding, file_stat) as text_file:
        if _starts_with_array(text_file):
            first_rows, rows = peek_head(values_to_rows(_parse_array(uri, text_file)))
            table = RowStream(keys, rows, sample=valid_rows(first_rows))
        else:
            first_lines, lines = peek_head(read_lines(text_file))
            blocks = to_row_blocks(split_into_blocks(lines), lines_to_rows, keys)
            sample = valid_rows(lines_to_rows(iter(first_lines)))
            table = RowStream(keys, lines_to_rows(lines), blocks=blocks, sample=sample)

        if not keys:
            # The file has no object with a key, so any row is a BadInput that says what it has instead.
            first_row = next(table.rows, None)
            if first_row:
                raise AudiotokError(f"{uri} should hold a list of objects, or one object a line. Row 1 is {first_row}")
        if is_lhotse:
            table.kind = TableKind.CUTS
            table.names = unique_keys([dict.fromkeys(CUT_COLUMNS), *(table.sample or ())])
        yield table


def parse_json(text: str) -> Any:
    """Return the JSON value in `text`. If it is invalid or nested too deeply, return a BadInput without raising it."""
    try:
        value = _decode(text)
        # Counting brackets is cheap, and rules out deep nesting in almost every row.
        if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
            raise RecursionError  # The decoder raises this too, for much deeper nesting. Both are handled below.
        # Half of a surrogate pair is valid JSON, but cannot be stored as UTF-8. Encoding it raises a ValueError.
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False, default=str).encode()
    except RecursionError:
        return malformed_row(f"the row is nested past the limit of {MAX_DEPTH} levels")
    except (ArithmeticError, ValueError) as error:
        return malformed_row(f"not valid JSON ({error}): {short_repr(text.strip())}")
    return value


def _is_too_deep(value: Any) -> bool:
    """Return True if lists and dicts are nested more than `MAX_DEPTH` levels deep in `value`."""
    level = [value]  # all the values at one depth; each pass of the loop goes one level deeper
    for _ in range(MAX_DEPTH):
        children: list[Any] = []
        for parent in level:
            if isinstance(parent, dict):
                children.extend(parent.values())
            elif isinstance(parent, list):
                children.extend(parent)
        level = children
    return any(isinstance(child, dict | list) for child in level)


@lru_cache(4096)
def _scan_keys(uri: str, encoding: str, file_stat: files.FileStat) -> list[str]:
    """Return the keys of all the objects in a file, in order of first appearance.

    Any row may be the first to have some key, so this takes a full pass over the file before its rows are read.
    """
    keys: dict[str, None] = {}  # an ordered set
    with open_text(uri, encoding, file_stat) as text_file:
        every_key = _keys_in_array(uri, text_file) if _starts_with_array(text_file) else _keys_in_lines(text_file)
        for key in every_key:
            keys[key] = None
            if is_cut_manifest(keys):  # The columns of Lhotse cuts are not their keys, so there is no need to go on.
                break
            if len(keys) > MAX_KEYS:
                raise AudiotokError(f"The rows of {uri} have over {MAX_KEYS:,} different keys, which is the limit.")
    return list(keys)


def _keys_in_lines(text: TextIO) -> Iterator[str]:
    """Yield the top-level keys of each object in a JSON Lines file. Lines that are not objects are skipped."""
    for value in _parse_lines(read_lines(text)):
        if isinstance(value, dict):
            yield from value


def _keys_in_array(uri: str, text: TextIO) -> Iterator[str]:
    """Yield the top-level keys of each object in a JSON array.

    This reads the parser's events and builds no objects, so it can safely refuse a row that is too deep to build.
    """
    depth = 0  # 1 inside the array, and 2 inside one of its objects
    with _wrap_json_errors(uri):
        for event, value in ijson.basic_parse(_Utf8Stream(text)):
            depth += _DEPTH_CHANGE_BY_EVENT.get(event, 0)
            if depth > MAX_DEPTH + 1:
                raise AudiotokError(f"{uri} has a row that is nested past the limit of {MAX_DEPTH} levels.")
            if depth == 2 and event == "map_key":
                yield value


def _starts_with_array(text: TextIO) -> bool:
    """Return True if the file starts with `[`. The file is rewound afterwards."""
    start = text.read(4096)
    text.seek(0)
    return start.lstrip().startswith("[")


def _parse_array(uri: str, text: TextIO) -> Iterator[Any]:
    """Yield the elements of a JSON array, without loading the whole file."""
    with _wrap_json_errors(uri):
        yield from ijson.items(_Utf8Stream(text), "item")  # "item" is ijson's name for an element of the top array.


def _parse_lines(lines: Iterator[Line]) -> Iterator[Any]:
    """Yield the JSON value of each line that is not blank, or a BadInput for an invalid line."""
    for line in lines:
        if isinstance(line, BadInput):
            yield line
        elif line.strip():
            yield parse_json(line)


def _require_objects(values: Iterator[Any]) -> Rows:
    """Yield the JSON objects, skip the empty ones, and yield a BadInput for any other value."""
    for value in values:
        if not isinstance(value, dict | BadInput):
            yield malformed_row(f"not a JSON object: {short_repr(value)}")
        elif value != {}:
            yield value


@contextmanager
def _wrap_json_errors(uri: str) -> Iterator[None]:
    """Turn an error from ijson into a message that the file is not valid JSON."""
    try:
        yield
    except UnicodeError:
        raise  # `open_text` reports this as a wrong encoding.
    except (ijson.JSONError, ArithmeticError, ValueError, SystemError) as error:
        one_line = " ".join(str(error).split())
        raise AudiotokError(f"{uri} is not valid JSON: {one_line}") from error


class _Utf8Stream:
    """An adapter that presents a text file of any encoding as the UTF-8 bytes that ijson needs."""

    def __init__(self, text: TextIO) -> None:
        self._text = text

    def read(self, size: int) -> bytes:
        return self._text.read(size).encode()
