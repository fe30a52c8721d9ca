"""Parse an edits file that is delimited text, and change its cells while all its other lines stay as they are.

People keep the file in git and open it in spreadsheets. So its delimiter, its line endings, its order of columns and
any columns of their own survive a change.
"""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from audiotok.errors import AudiotokError
from audiotok.ingest.formats.delimited import DELIMITERS
from audiotok.ingest.formats.row_stream import MAX_TITLE_ROWS
from audiotok.io.spreadsheet_text import escape_cell
from audiotok.io.user_values import normalize_name, short_repr

COLUMNS = ("id", "action", "text", "speaker")
_GIT_CONFLICT = re.compile(r"<{7} |>{7} ")


@dataclass
class TableRow:
    line: int  # the number of its first line in the file, or 0 if it is new
    cells: dict[str, str]  # by normalised column name, with any apostrophe that `escape_cell` added
    text: str | None = None  # the whole row as the file has it, or None once a cell has changed


class EditsTable:
    """The rows of an edits file, with what it takes to write them back."""

    def __init__(self, text: str, uri: str) -> None:
        """Parse the file's text, which may be empty. Raise AudiotokError, with the line, if it is malformed."""
        self._uri = uri
        lines = io.StringIO(text if text.strip() else f"{','.join(COLUMNS)}\n", newline="").readlines()
        header_index, self._delimiter = self._find_header(lines)
        self._title = "".join(lines[:header_index])  # any lines above the header
        self._header = lines[header_index].rstrip("\r\n")
        self._line_end = lines[header_index].removeprefix(self._header) or "\n"
        names = map(normalize_name, self._split(self._header, self._delimiter))
        # A spreadsheet may add columns with no name. Each is called "#INDEX" here.
        self.names = [name or f"#{index}" for index, name in enumerate(names)]
        if repeated := [name for name in self.names if self.names.count(name) > 1]:
            raise AudiotokError(f"{uri} has two columns named {short_repr(repeated[0])}. Remove one of them.")
        self.rows = list(self._parse_rows(lines, header_index + 1))

    @staticmethod
    def _split(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])

    def _find_header(self, lines: list[str]) -> tuple[int, str]:
        """Return the index of the first line that has a cell `id`, and that line's delimiter."""
        for index, line in enumerate(lines[:MAX_TITLE_ROWS]):
            for delimiter in DELIMITERS:
                if len(line) < csv.field_size_limit() and "id" in map(normalize_name, self._split(line, delimiter)):
                    return index, delimiter
        raise AudiotokError(f"{self._uri} has no column `id`. Its first line should be {','.join(COLUMNS)}.")

    def _parse_rows(self, lines: list[str], first_index: int) -> Iterator[TableRow]:
        reader = csv.reader(lines[first_index:], delimiter=self._delimiter, skipinitialspace=True, strict=True)
        start = first_index
        while start < len(lines):
            place = f"{self._uri}, line {start + 1}"
            if _GIT_CONFLICT.match(lines[start]):
                raise AudiotokError(f"{place} marks a conflict from git. Resolve it.")
            try:
                cells = next(reader)
            except csv.Error as error:
                advice = 'Put a text that has quotes inside quotes, and double its own: "She said ""no""."'
                raise AudiotokError(f"{place} cannot be read ({error}). {advice}") from None
            if any(cell.strip() for cell in cells[len(self.names) :]):
                advice = f"Put a text that has a {self._delimiter!r} inside quotes."
                raise AudiotokError(f"{place} has {len(cells)} cells, and the header has {len(self.names)}. {advice}")
            end = first_index + reader.line_num
            yield TableRow(start + 1, dict(zip(self.names, cells, strict=False)), "".join(lines[start:end]))
            start = end

    def set_cell(self, row: TableRow, column: str, text: str) -> None:
        """Change a cell of one of `rows`. The column is added if the file lacks it."""
        if column not in self.names:
            self.names.append(column)
            self._header += self._delimiter + column
        row.cells[column] = escape_cell(text)
        row.text = None

    def to_text(self) -> str:
        """Return the file's text. A changed row is left out if it now has nothing but its id."""
        output = io.StringIO(newline="")
        output.write(self._title + self._header + self._line_end)
        # Every cell is quoted, so that a spreadsheet set to another delimiter cannot find a formula inside one.
        writer = csv.writer(output, delimiter=self._delimiter, lineterminator=self._line_end, quoting=csv.QUOTE_ALL)
        for row in self.rows:
            if row.text is not None:
                output.write(row.text if row.text.endswith(("\n", "\r")) else row.text + self._line_end)
            elif any(cell.strip() for name, cell in row.cells.items() if name != "id"):
                writer.writerow(row.cells.get(name, "") for name in self.names)
        return output.getvalue()
