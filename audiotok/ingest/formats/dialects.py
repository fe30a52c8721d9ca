"""The rows in a delimited table's lines. A stray quote costs at most its own row."""

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass

from audiotok.errors import BadInput
from audiotok.ingest.cells import MAX_ROW_CHARACTERS, TEXT_NAMES, Row, TableKind, has_media_suffix, malformed_row
from audiotok.ingest.formats.row_stream import (
    Line,
    Rows,
    RowStream,
    cells_to_row,
    fits_header,
    peek_head,
    to_row_blocks,
    valid_rows,
)
from audiotok.ingest.line_blocks import split_into_blocks
from audiotok.io.user_values import normalize_name


def _is_text(cells: list[str]) -> bool:
    """And not the start of a row: it names no audio, and starts with words."""
    return (
        not any(map(has_media_suffix, cells)) and re.search(r"\S \S|^\s*[^\W\d_][^\d_/]*$", cells[0][:200]) is not None
    )


@dataclass
class Dialect:
    names: list[str]
    delimiter: str
    quoted: bool
    spaced: bool  # typed with a space after each delimiter
    has_header: bool = True
    width: int | None = None  # of most rows, in a list whose last column may be left out

    def split(self, line: str) -> list[str]:
        line = line.removesuffix("\n")
        if not (self.quoted or self.has_header) and '"' in line and (cells := self._as_csv_wrote_it(line)):
            return cells
        cells = line.split(self.delimiter)
        return [cells[0], *(cell.lstrip(" ") for cell in cells[1:])] if self.spaced else cells

    def _as_csv_wrote_it(self, line: str) -> list[str] | None:
        """In a list with no quoting, quotes are text, unless they are exactly those that a CSV writer adds."""
        with suppress(csv.Error):
            cells = next(self._reader(iter([line])))
            csv.writer(written := io.StringIO(), delimiter=self.delimiter, lineterminator="").writerow(cells)
            return cells if written.getvalue() == line else None
        return None

    def table(self, source: Iterator[Line], kind: TableKind = TableKind.PLAIN) -> RowStream:
        head, source = peek_head(source)
        blocks = to_row_blocks(split_into_blocks(source, self._may_end), self.rows, astuple(self))
        return RowStream(
            self.names, self.rows(source), blocks=blocks, kind=kind, sample=valid_rows(self.rows(iter(head)))
        )

    def _may_end(self, block: list[Line], following: Line) -> bool:
        """Whether no row of it looks past its end, for a closing quote or for more of a caption."""
        if not self._is_a_whole_row(following):
            return False
        quoted = [line for line in block if isinstance(line, str) and '"' in line] if self.quoted else []
        with suppress(csv.Error):
            if sum(1 for _ in self._reader(iter(quoted))) == len(quoted):
                return True
        left_open: list[bool] = []
        deque(self.cells(iter(block), lambda: left_open.append(True)), maxlen=0)
        return not left_open

    def _is_a_whole_row(self, line: Line) -> bool:
        cells = next(self.cells(iter([line])), None)
        return isinstance(cells, list) and cells != self.names and len(cells) >= (self.width or len(self.names))

    def _reader(self, lines: Iterator[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.spaced, strict=True)

    def rows(self, source: Iterator[Line]) -> Rows:
        """Each waits for the next, which may show that its caption was broken in two."""
        names, last = self.names, normalize_name(self.names[-1])
        ends_in_text = self.has_header and (last in TEXT_NAMES or last.startswith("caption"))
        waiting: Row | BadInput | None = None
        for cells in self.cells(source):
            if isinstance(cells, BadInput):
                row: Row | BadInput = cells
            elif self.has_header and cells[0] == names[0] and cells[: len(names)] == names:  # two files were joined
                continue
            else:
                row = self._named_with_optional_last(cells) if self.width else cells_to_row(names, cells)
                is_short = isinstance(row, BadInput) and len(cells) < len(names) and isinstance(waiting, dict)
                if is_short and (ends_in_text or (not self.has_header and '"' in cells[-1])) and _is_text(cells):
                    waiting = malformed_row(f"its caption seems to go on in the next line, {cells[0][:60]!r}. Quote it")
            if waiting is not None:
                yield waiting
            waiting = row
        if waiting is not None:
            yield waiting

    def _named_with_optional_last(self, cells: list[str]) -> Row | BadInput:
        cells = [*cells, ""] if len(cells) == len(self.names) - 1 else cells
        if len(cells) == len(self.names) != self.width and cells[-1].strip():
            return malformed_row(f"{len(cells)} cells where most rows have one less, starting {cells[0][:60]!r}")
        return cells_to_row(self.names, cells)

    def cells(
        self, source: Iterator[Line], ends_in_quote: Callable[[], object] = lambda: None
    ) -> Iterator[list[str] | BadInput]:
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
                    if not fits_header(self.names, cells):
                        yield malformed_row(f"a quote is not closed in {line[:60]!r}")
                        continue
            if "".join(cells).strip():
                yield cells

    def _audio_places(self, line: str) -> set[int]:
        return {at for at, cell in enumerate(self.split(line)) if has_media_suffix(cell)}
