"""CSV and its kin. A stray quote costs at most its own row."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from itertools import chain, islice

from audiotok.errors import BadInput
from audiotok.ingest.blocks import in_blocks
from audiotok.ingest.cells import MAX_ROW_CHARACTERS, MEDIA_SUFFIXES, malformed
from audiotok.ingest.formats.base import (
    TITLE_ROWS,
    Fit,
    Line,
    Rows,
    Table,
    find_header,
    fits,
    header_names,
    line_blocks,
    named,
)
from audiotok.ingest.formats.text import lines, open_text
from audiotok.io.values import plain

DELIMITERS = ",;\t|"
LJSPEECH_NAMES = ["id", "raw", "normalised"]

Reading = tuple[int, str, str]  # a line's number, the line, and a delimiter to try on it


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


@dataclass
class _Dialect:
    names: list[str]
    delimiter: str
    quoted: bool
    spaced: bool  # typed with a space after each delimiter
    last_is_optional: bool = False

    def split(self, line: str) -> list[str]:
        cells = line.removesuffix("\n").split(self.delimiter)
        return [cells[0], *(cell.lstrip(" ") for cell in cells[1:])] if self.spaced else cells

    def table(self, source: Iterator[Line]) -> Table:
        blocks = line_blocks(in_blocks(source, self._may_end), self.rows, astuple(self))
        return Table(self.names, self.rows(source), blocks=blocks)

    def _may_end(self, block: list[Line], _following: Line) -> bool:
        """Whether no row of it looks past its end for a closing quote."""
        quoted = [line for line in block if isinstance(line, str) and '"' in line] if self.quoted else []
        with suppress(csv.Error):
            if sum(1 for _ in self._reader(iter(quoted))) == len(quoted):
                return True
        left_open: list[bool] = []
        deque(self.rows(iter(block), lambda: left_open.append(True)), maxlen=0)
        return not left_open

    def _reader(self, lines: Iterator[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.spaced, strict=True)

    def rows(self, source: Iterator[Line], ends_in_quote: Callable[[], object] = lambda: None) -> Rows:
        unread: deque[Line] = deque()

        def next_line() -> Line | None:
            return unread.popleft() if unread else next(source, None)

        def continued(first: str, taken: list[Line]) -> Iterator[str]:
            yield first
            length = len(first)
            while length < MAX_ROW_CHARACTERS and (line := next_line()) is not None:
                taken.append(line)
                # A line that names audio in the same column as the first is the next row, not more of a caption.
                if isinstance(line, BadInput) or self._audio_places(line) & self._audio_places(first):
                    return
                length += len(line)
                yield line
            ends_in_quote()

        while (line := next_line()) is not None:
            if isinstance(line, BadInput):
                yield line
                continue
            cells = self.split(line)
            if self.quoted and '"' in line:
                taken: list[Line] = []
                try:
                    cells = next(self._reader(continued(line, taken)))
                except csv.Error:  # the quote is part of the text, so the row is this line alone
                    unread.extendleft(reversed(taken))
                    if not fits(self.names, cells):
                        yield malformed(f"a quote is not closed in {line[:60]!r}")
                        continue
            if "".join(cells).strip():
                lacks_last = self.last_is_optional and len(cells) == len(self.names) - 1
                yield named(self.names, [*cells, ""] if lacks_last else cells)

    def _audio_places(self, line: str) -> set[int]:
        return {at for at, cell in enumerate(self.split(line)) if cell.strip('" ').lower().endswith(MEDIA_SUFFIXES)}


def _first_ljspeech_row(readings: list[Reading]) -> Reading | None:
    """A table with no header is known by LJSpeech's own ids, or else by a `|` in most of its lines."""
    by_id = (delimiter for _, line, delimiter in readings if re.match(rf'"?LJ\d+-\d+"?[{delimiter}]', line))
    known = next(by_id, None)
    by_it = [reading for reading in readings if reading[2] == (known or "|")]
    rows = [reading for reading in by_it if not _is_title(*reading[1:])]
    return rows[0] if rows and (known or 2 * len(rows) >= len(by_it)) else None


def _is_title(line: str, delimiter: str) -> bool:
    """Words in the first cell alone. An id with an empty caption is a row."""
    first, *rest = line.split(delimiter)
    return not rest or (not "".join(rest).strip() and (first in ("", "sep=") or " " in first))


@contextmanager
def open_delimited(uri: str, encoding: str, fit: Fit) -> Iterator[Table]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(uri, encoding) as text:
        source = lines(text)
        head = list(islice(source, TITLE_ROWS))
        filled = [(at, line) for at, line in enumerate(head) if isinstance(line, str) and line.strip()]
        readings = [(at, line, delimiter) for at, line in filled for delimiter in DELIMITERS]
        if (best := find_header([_cells(line, delimiter) for _, line, delimiter in readings], fit)) is not None:
            at, line, delimiter = readings[best]
            names = header_names(_cells(line, delimiter))
            is_common_voice = delimiter == "\t" and "client_id" in map(plain, names) and '"' not in line
            spaced = len(names) > 1 and line.count(delimiter) == line.count(f"{delimiter} ")
            dialect = _Dialect(names, delimiter, quoted=not is_common_voice, spaced=spaced)
            yield dialect.table(chain(head[at + 1 :], source))
        elif first_row := _first_ljspeech_row(readings):
            at, line, delimiter = first_row
            resaved = delimiter != "|" or line.startswith('"')  # the original has no quoting
            spaced = line.partition(delimiter)[2].startswith(" ")
            dialect = _Dialect(LJSPEECH_NAMES, delimiter, quoted=resaved, spaced=spaced, last_is_optional=True)
            yield dialect.table(chain(head[at:], source))
        else:  # the layout will say what is missing
            line = filled[0][1] if filled else ""
            yield Table(max((header_names(_cells(line, mark)) for mark in DELIMITERS), key=len), iter(()))
