"""CSV and its kin: find the header and the delimiter, or for a list with no header, what its columns are."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from audiotok.ingest.cells import AUDIO_NAMES, MAX_ROW_CHARACTERS, TEXT_NAMES, TableKind, has_media_suffix
from audiotok.ingest.formats import pipe_lists
from audiotok.ingest.formats.dialects import Dialect
from audiotok.ingest.formats.row_stream import (
    MAX_TITLE_ROWS,
    Line,
    ReadOptions,
    RowStream,
    find_header,
    header_names,
    peek_head,
)
from audiotok.ingest.formats.text_files import open_text, read_lines
from audiotok.io.user_values import normalize_name

DELIMITERS = ",;\t|"

LineCandidate = tuple[int, str, str]  # a line's number, the line, and a delimiter to try on it


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _first_listed_row(readings: list[LineCandidate]) -> LineCandidate | None:
    """With no header, a list is known by a file or an LJSpeech id in its first cell, or by a `|` in most lines."""
    by_id = (
        delimiter for _, line, delimiter in readings if re.match(f'"?{pipe_lists.LJSPEECH_ID}"?[{delimiter}]', line)
    )
    # Only in the first row, or a header of unknown names would be taken for a row.
    firsts = {mark: line for _, line, mark in reversed(readings) if not _is_title(line, mark)}
    by_file = (mark for mark, line in firsts.items() if has_media_suffix(line.partition(mark)[0]))
    known = next(by_id, None) or next(by_file, None)
    by_it = [reading for reading in readings if reading[2] == (known or "|")]
    rows = [reading for reading in by_it if not _is_title(*reading[1:])]
    return rows[0] if rows and (known or 2 * len(rows) >= len(by_it)) else None


def _is_title(line: str, delimiter: str) -> bool:
    """Words in the first cell alone. An id with an empty caption is a row."""
    first, *rest = line.split(delimiter)
    return not rest or (not "".join(rest).strip() and (first in ("", "sep=") or " " in first))


def _is_listed_row(reading: LineCandidate, readings: list[LineCandidate], hints: ReadOptions) -> bool:
    """Return True for a row of a list with no header, though its caption be a column's name, such as "file"."""
    at, line, delimiter = reading
    cells = _cells(line, delimiter)
    names = set(map(normalize_name, cells))
    is_usual_header = not (names.isdisjoint(AUDIO_NAMES) or names.isdisjoint(TEXT_NAMES))
    if len(cells) < 2 or is_usual_header or not names.isdisjoint(map(normalize_name, hints.named)):
        return False
    if any(map(has_media_suffix, cells)) or re.fullmatch(pipe_lists.LJSPEECH_ID, cells[0]):
        return True
    if delimiter != "|":
        return False
    starts_with_id = re.fullmatch(r"\w|[\w-]*\d[\w-]*", cells[0]) is not None
    earlier = [other for number, other, mark in readings if number < at and mark == "|" and not _is_title(other, "|")]
    return starts_with_id or any(len(_cells(other, "|")) == len(cells) for other in earlier)


def _headed(line: str, delimiter: str) -> Dialect:
    names = header_names(_cells(line, delimiter))
    is_common_voice = delimiter == "\t" and "client_id" in map(normalize_name, names) and '"' not in line
    spaced = len(names) > 1 and line.count(delimiter) == line.count(f"{delimiter} ")
    return Dialect(names, delimiter, quoted=not is_common_voice, spaced=spaced)


def _listed(head: list[Line], delimiter: str, hints: ReadOptions) -> Dialect:
    """`head` starts at the list's first row."""
    line = str(head[0])
    resaved = delimiter != "|" or line.startswith('"')  # the originals have no quoting
    spaced = line.partition(delimiter)[2].startswith(" ")
    dialect = Dialect(pipe_lists.LJSPEECH_NAMES, delimiter, quoted=resaved, spaced=spaced, has_header=False, width=3)
    rows = [cells for cells in dialect.cells(iter(head)) if isinstance(cells, list) and len(cells) > 1]
    if not rows:
        return dialect
    while len(rows[0]) > 3 and not any(row[-1].strip() for row in rows):  # a spreadsheet's padding
        rows = [row[:-1] or row for row in rows]
    dialect.names = pipe_lists.guess_column_names(rows, width := pipe_lists.guess_column_count(rows), hints.named)
    dialect.width = max(width, 2) if dialect.names == pipe_lists.LJSPEECH_NAMES else None
    return dialect


@contextmanager
def open_delimited(uri: str, hints: ReadOptions) -> Iterator[RowStream]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(uri, hints.encoding) as text:
        head, source = peek_head(read_lines(text))
        filled = [(at, line) for at, line in enumerate(head[:MAX_TITLE_ROWS]) if isinstance(line, str) and line.strip()]
        readings = [(at, line, delimiter) for at, line in filled for delimiter in DELIMITERS]
        headers = [reading for reading in readings if not _is_listed_row(reading, readings, hints)]
        if (best := find_header([_cells(line, delimiter) for _, line, delimiter in headers], hints.fit)) is not None:
            at, line, delimiter = headers[best]
            yield _headed(line, delimiter).table(islice(source, at + 1, None))
        elif not (first_row := _first_listed_row(readings)):  # the layout will say what is missing
            line = filled[0][1] if filled else ""
            yield RowStream(max((header_names(_cells(line, mark)) for mark in DELIMITERS), key=len), iter(()))
        elif pipe_lists.looks_like_header(_cells(*first_row[1:])):
            yield _headed(*first_row[1:]).table(islice(source, first_row[0] + 1, None), TableKind.PIPES)
        else:
            at, _, delimiter = first_row
            yield _listed(head[at:], delimiter, hints).table(islice(source, at, None), TableKind.PIPES)
