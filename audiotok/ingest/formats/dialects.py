"""Parse the lines of a delimited text file into rows.

Python's `csv` module alone would read the rest of the file as one cell after a quote that is never closed. Here,
such a quote causes at most its own row to be rejected.

A line is text, a row is a dict from column name to cell, and a `BadInput` takes the place of either if it is malformed.
A block is a run of lines whose parsed rows are cached together, so it must not end in the middle of a row.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass

from audiotok.errors import BadInput
from audiotok.ingest.cells import MAX_ROW_CHARACTERS, Row, TableKind, has_media_suffix, malformed_row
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
from audiotok.recipe.column_names import TEXT_NAMES

# Two words, or one word that starts with a letter and has no digit, underscore or slash, as an id or a path would.
_PROSE = re.compile(r"\S \S|^\s*[^\W\d_][^\d_/]*$")


@dataclass
class Dialect:
    """The column names and quoting rules of one delimited file, with the methods that parse it.

    The values of the fields, in this order, are part of the cache key of the parsed rows.
    """

    names: list[str]
    delimiter: str
    uses_quotes: bool
    space_after_delimiter: bool
    has_header: bool = True
    # How many cells most rows have. It is set only if rows may leave out the last column, as in LJSpeech.
    usual_cell_count: int | None = None

    def to_row_stream(self, lines: Iterator[Line], kind: TableKind = TableKind.PLAIN) -> RowStream:
        """Return a stream that parses `lines` as they are read. The lines must not include the header."""
        head, lines = peek_head(lines)
        line_blocks = split_into_blocks(lines, self._can_end_block)
        return RowStream(
            self.names,
            self.read_rows(lines),
            blocks=to_row_blocks(line_blocks, self.read_rows, astuple(self)),
            kind=kind,
            sample=valid_rows(self.read_rows(iter(head))),
        )

    def read_rows(self, lines: Iterator[Line]) -> Rows:
        """Yield each row as a dict, or a BadInput for a malformed row.

        A row is held back until the next line is read. That line may turn out to be the rest of the row's caption,
        after a line break with no quotes around it. Then the row is rejected, since its caption would be incomplete.
        """
        names = self.names
        previous_row: Row | BadInput | None = None
        for cells in self.read_cells(lines):
            if isinstance(cells, BadInput):
                row: Row | BadInput = cells
            elif self.has_header and cells[0] == names[0] and cells[: len(names)] == names:
                continue  # The header is repeated where two files were concatenated.
            else:
                row = self._to_row_with_optional_last(cells) if self.usual_cell_count else cells_to_row(names, cells)
                if isinstance(row, BadInput) and isinstance(previous_row, dict) and self._is_rest_of_caption(cells):
                    previous_row = malformed_row(
                        f"its caption seems to go on in the next line, {cells[0][:60]!r}. Quote it"
                    )
            if previous_row is not None:
                yield previous_row
            previous_row = row
        if previous_row is not None:
            yield previous_row

    def _to_row_with_optional_last(self, cells: list[str]) -> Row | BadInput:
        """Return the cells by column name, in a file whose rows may leave out the last column."""
        column_count = len(self.names)
        if len(cells) == column_count - 1:
            cells = [*cells, ""]
        # If most rows leave out the last column, a row that fills it probably has a delimiter inside its caption.
        if len(cells) == column_count and self.usual_cell_count != column_count and cells[-1].strip():
            return malformed_row(f"{len(cells)} cells where most rows have one less, starting {cells[0][:60]!r}")
        return cells_to_row(self.names, cells)

    def _is_rest_of_caption(self, cells: list[str]) -> bool:
        """Return True if a malformed line looks like the continuation of the caption on the line before it.

        Such a line has too few cells, names no audio file, and starts with ordinary words. In addition, the header's
        last column must be a caption. If there is no header, the line's last cell must have a quote in it.
        """
        if len(cells) >= len(self.names):
            return False
        if self.has_header:
            last_column = normalize_name(self.names[-1])
            can_be_caption = last_column in TEXT_NAMES or last_column.startswith("caption")
        else:
            can_be_caption = '"' in cells[-1]
        if not can_be_caption or any(has_media_suffix(cell) for cell in cells):
            return False
        return _PROSE.search(cells[0][:200]) is not None

    def read_cells(
        self, lines: Iterator[Line], on_unclosed_quote: Callable[[], object] = lambda: None
    ) -> Iterator[list[str] | BadInput]:
        """Yield the cells of each row that is not empty. A quoted cell may span several lines.

        `on_unclosed_quote` is called if the lines run out, or a row reaches its size limit, inside a quoted cell.
        If a quote is not closed, its line is split as if the quote were ordinary text, and gives a BadInput if the
        number of cells is then wrong.
        """
        # These lines were read in search of a closing quote that was not found. They are rows of their own.
        lines_to_reread: deque[Line] = deque()

        def next_line() -> Line | None:
            """Return the next line, starting with any that must be read again, or None at the end."""
            return lines_to_reread.popleft() if lines_to_reread else next(lines, None)

        def lines_of_row(first_line: str, extra_lines: list[Line]) -> Iterator[str]:
            """Yield `first_line` to the CSV parser, and then the next lines for as long as it is in a quoted cell.

            Each further line is also appended to `extra_lines`, so that it can be read again if parsing fails. Stopping
            inside a quoted cell makes the parser raise `csv.Error`.
            """
            yield first_line
            length = len(first_line)
            while length < MAX_ROW_CHARACTERS:
                line = next_line()
                if line is None:
                    break
                extra_lines.append(line)
                if isinstance(line, BadInput):
                    return
                # A line with an audio file in the same column as the first line is the next row, not more caption.
                shared_audio_columns = self._audio_indexes(line) & self._audio_indexes(first_line)
                if shared_audio_columns:
                    return
                length += len(line)
                yield line
            on_unclosed_quote()

        while True:
            line = next_line()
            if line is None:
                return
            if isinstance(line, BadInput):
                yield line
                continue
            cells = self._split_line(line)
            if self.uses_quotes and '"' in line:
                extra_lines: list[Line] = []
                try:
                    cells = next(self._csv_reader(lines_of_row(line, extra_lines)))
                except csv.Error:
                    # The quote is ordinary text, so the row is this line alone.
                    lines_to_reread.extendleft(reversed(extra_lines))
                    if not fits_header(self.names, cells):
                        yield malformed_row(f"a quote is not closed in {line[:60]!r}")
                        continue
            if "".join(cells).strip():
                yield cells

    def _split_line(self, line: str) -> list[str]:
        """Split one line at each delimiter, and treat quotes as ordinary text.

        The exception is a file with no header and no quoting, where a line from a CSV writer is parsed as CSV.
        """
        line = line.removesuffix("\n")
        if not self.uses_quotes and not self.has_header and '"' in line:
            csv_cells = self._parse_if_written_by_csv(line)
            if csv_cells:
                return csv_cells
        cells = line.split(self.delimiter)
        if self.space_after_delimiter:
            return [cells[0], *(cell.lstrip(" ") for cell in cells[1:])]
        return cells

    def _parse_if_written_by_csv(self, line: str) -> list[str] | None:
        """Return a line's cells if its quotes are exactly the ones that a CSV writer would add, or else None."""
        rewritten = io.StringIO()
        try:
            cells = next(self._csv_reader(iter([line])))
            csv.writer(rewritten, delimiter=self.delimiter, lineterminator="").writerow(cells)
        except csv.Error:
            return None
        return cells if rewritten.getvalue() == line else None

    def _audio_indexes(self, line: str) -> set[int]:
        """Return the indexes of the cells in a line that name an audio file."""
        return {index for index, cell in enumerate(self._split_line(line)) if has_media_suffix(cell)}

    def _csv_reader(self, lines: Iterator[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.space_after_delimiter, strict=True)

    def _can_end_block(self, block: list[Line], next_line: Line) -> bool:
        """Return True if parsing `block` alone gives the same rows as parsing it within the whole file.

        That is so unless its last row goes on in `next_line`, or one of its quotes is still open at its end.
        """
        return self._is_complete_row(next_line) and not self._has_unclosed_quote(block)

    def _is_complete_row(self, line: Line) -> bool:
        """Return True if a line has enough cells to be a row, and is not a repeat of the header."""
        cells = next(self.read_cells(iter([line])), None)
        min_cells = self.usual_cell_count or len(self.names)
        return isinstance(cells, list) and cells != self.names and len(cells) >= min_cells

    def _has_unclosed_quote(self, block: list[Line]) -> bool:
        """Return True if the parser would look past the end of these lines for a closing quote."""
        if not self.uses_quotes:
            return False

        # A quick check covers the usual case, in which every quote is closed on its own line.
        lines_with_quotes = [line for line in block if isinstance(line, str) and '"' in line]
        with suppress(csv.Error):
            row_count = sum(1 for _ in self._csv_reader(iter(lines_with_quotes)))
            if row_count == len(lines_with_quotes):
                return False

        # Otherwise parse the whole block, only to learn whether the parser calls back about an unclosed quote.
        is_unclosed = False

        def note_unclosed_quote() -> None:
            nonlocal is_unclosed
            is_unclosed = True

        for _ in self.read_cells(iter(block), note_unclosed_quote):
            pass
        return is_unclosed
