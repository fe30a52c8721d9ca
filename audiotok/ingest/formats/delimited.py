"""Open a CSV, TSV or other delimited text file, and detect its delimiter and its header.

A file may have title lines above its header. It may also have no header at all, like LJSpeech's `id|text|text`. Such a
file is called a pipe list, even if a spreadsheet has saved it with another delimiter. Its columns are named by looking
at their content.

A "candidate" is one of the file's first lines together with one possible delimiter. A "dialect" is a file's column
names, delimiter and quoting rules. The recipe is the user's YAML file, which may name some of the columns.
"""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from audiotok.ingest.cells import MAX_ROW_CHARACTERS, TableKind, has_media_suffix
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
from audiotok.recipe.column_names import AUDIO_NAMES, TEXT_NAMES

DELIMITERS = ",;\t|"
_ID_PATTERN = re.compile(r"\w|[\w-]*\d[\w-]*")  # a single character, or a word that contains a digit


class LineCandidate(NamedTuple):
    """One of a file's first lines, paired with a delimiter to try on it."""

    line_index: int
    line: str
    delimiter: str

    def cells(self) -> list[str]:
        return next(csv.reader([self.line], delimiter=self.delimiter, skipinitialspace=True), [])

    def is_title(self) -> bool:
        """Return True if the line is a title or filler above the table, and so neither a header nor a row."""
        first_cell, *other_cells = self.line.split(self.delimiter)
        if not other_cells:
            return True
        if "".join(other_cells).strip():
            return False
        # All the other cells are empty. The line is a title if its first cell is empty, has several words, or is the
        # "sep=" that Excel may write. A single word is an id with an empty caption, so that line is a row.
        return first_cell in ("", "sep=") or " " in first_cell


@contextmanager
def open_delimited(uri: str, options: ReadOptions) -> Iterator[RowStream]:
    """Open a delimited text file as a stream of rows."""
    # The csv module's limit on a cell's length applies to the whole process, so it is raised but never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(uri, options.encoding) as text:
        yield _detect_table(read_lines(text), options)


def _detect_table(lines: Iterator[Line], options: ReadOptions) -> RowStream:
    """Work out the delimiter and the column names from the first lines, and return the rows that follow.

    A header with known column names is looked for first, and then a pipe list. If there is neither, the stream has
    column names but no rows.
    """
    first_lines, lines = peek_head(lines)
    candidates = [
        LineCandidate(index, line, delimiter)
        for index, line in enumerate(first_lines[:MAX_TITLE_ROWS])
        if isinstance(line, str) and line.strip()
        for delimiter in DELIMITERS
    ]

    header = _find_known_header(candidates, options)
    if header:
        lines_after_header = islice(lines, header.line_index + 1, None)
        return _dialect_from_header(header).to_row_stream(lines_after_header)

    first_row = _find_first_row_of_pipe_list(candidates)
    if not first_row:
        # The layout is unknown. Return the likeliest column names, so that the caller's error message can list them.
        # The first candidates are the first line with each delimiter, and the split with the most names is likeliest.
        ways_to_split_first_line = [header_names(candidate.cells()) for candidate in candidates[: len(DELIMITERS)]]
        return RowStream(max(ways_to_split_first_line, key=len, default=[]), iter(()))

    if pipe_lists.looks_like_header(first_row.cells()):
        dialect = _dialect_from_header(first_row)
        first_row_index = first_row.line_index + 1
    else:
        first_row_index = first_row.line_index
        dialect = _dialect_from_rows(first_lines[first_row_index:], first_row.delimiter, options)
    return dialect.to_row_stream(islice(lines, first_row_index, None), TableKind.PIPES)


def _find_known_header(candidates: list[LineCandidate], options: ReadOptions) -> LineCandidate | None:
    """Return the candidate with the best set of recognized column names, or None if none can be the header."""
    possible_headers = [candidate for candidate in candidates if not _is_data_row(candidate, candidates, options)]
    best_index = find_header([candidate.cells() for candidate in possible_headers], options.score_header)
    return None if best_index is None else possible_headers[best_index]


def _is_data_row(candidate: LineCandidate, all_candidates: list[LineCandidate], options: ReadOptions) -> bool:
    """Return True if the candidate is a row of a file with no header.

    Without this check, a row whose caption happens to be a column name, such as "file", would be taken for the header.
    A line with clear column names is not a row. Otherwise it is a row if it names an audio file or starts with an
    LJSpeech id. With `|` as the delimiter, any id is enough, and so is an earlier row with as many cells.
    """
    cells = candidate.cells()
    if len(cells) < 2:
        return False

    names = {normalize_name(cell) for cell in cells}
    has_usual_names = any(name in names for name in AUDIO_NAMES) and any(name in names for name in TEXT_NAMES)
    has_recipe_name = any(normalize_name(column) in names for column in options.recipe_columns)
    if has_usual_names or has_recipe_name:
        return False

    if any(has_media_suffix(cell) for cell in cells) or re.fullmatch(pipe_lists.LJSPEECH_ID, cells[0]):
        return True
    if candidate.delimiter != "|":
        return False
    if _ID_PATTERN.fullmatch(cells[0]):
        return True
    # A header would not come below a row of the same width.
    earlier_rows = [
        other
        for other in all_candidates
        if other.line_index < candidate.line_index and other.delimiter == "|" and not other.is_title()
    ]
    return any(len(row.cells()) == len(cells) for row in earlier_rows)


def _find_first_row_of_pipe_list(candidates: list[LineCandidate]) -> LineCandidate | None:
    """Return the first line of a pipe list that is not a title, or None if the file is not a pipe list.

    A pipe list starts its rows with an LJSpeech id or an audio file, or else has a `|` in at least half of its lines.
    """
    known_delimiter = _delimiter_after_ljspeech_id(candidates) or _delimiter_after_audio_file(candidates)
    delimiter = known_delimiter or "|"
    lines = [candidate for candidate in candidates if candidate.delimiter == delimiter]
    rows = [candidate for candidate in lines if not candidate.is_title()]
    if rows and (known_delimiter or 2 * len(rows) >= len(lines)):
        return rows[0]
    return None


def _delimiter_after_ljspeech_id(candidates: list[LineCandidate]) -> str | None:
    """Return the delimiter that follows an id such as LJ001-0001 at the start of a line, if any line has one."""
    for candidate in candidates:
        # The id may be in quotes. The delimiter is in brackets so that `|` is not read as "or".
        if re.match(f'"?{pipe_lists.LJSPEECH_ID}"?[{candidate.delimiter}]', candidate.line):
            return candidate.delimiter
    return None


def _delimiter_after_audio_file(candidates: list[LineCandidate]) -> str | None:
    """Return a delimiter with which the first row starts with the name of an audio file, if there is one.

    Later rows are not checked, because then a header of unknown column names would be taken for a row.
    """
    first_line_by_delimiter = {}
    for candidate in reversed(candidates):  # An earlier line overwrites a later one.
        if not candidate.is_title():
            first_line_by_delimiter[candidate.delimiter] = candidate.line
    for delimiter, line in first_line_by_delimiter.items():
        first_cell = line.partition(delimiter)[0]
        if has_media_suffix(first_cell):
            return delimiter
    return None


def _dialect_from_header(header: LineCandidate) -> Dialect:
    """Return the column names and the quoting rules of a file with this header line."""
    _, line, delimiter = header
    names = header_names(header.cells())
    # Common Voice's TSV files use no quoting, so a quote in a sentence is part of the sentence.
    is_common_voice = delimiter == "\t" and "client_id" in map(normalize_name, names) and '"' not in line
    has_spaces = len(names) > 1 and line.count(delimiter) == line.count(f"{delimiter} ")
    return Dialect(names, delimiter, uses_quotes=not is_common_voice, space_after_delimiter=has_spaces)


def _dialect_from_rows(first_lines: list[Line], delimiter: str, options: ReadOptions) -> Dialect:
    """Guess the column names and the quoting rules of a file with no header. `first_lines` starts at its first row."""
    first_line = str(first_lines[0])
    # Original pipe lists use no quoting. A copy that was saved by a spreadsheet does.
    is_from_spreadsheet = delimiter != "|" or first_line.startswith('"')
    # Start with LJSpeech's three columns, so that the lines can be split. The real columns are guessed afterwards.
    dialect = Dialect(
        pipe_lists.LJSPEECH_NAMES,
        delimiter,
        uses_quotes=is_from_spreadsheet,
        space_after_delimiter=first_line.partition(delimiter)[2].startswith(" "),
        has_header=False,
        usual_cell_count=3,
    )
    rows = [cells for cells in dialect.read_cells(iter(first_lines)) if isinstance(cells, list) and len(cells) > 1]
    if not rows:
        return dialect

    # Drop the empty columns that a spreadsheet may add on the right.
    while len(rows[0]) > 3 and not any(row[-1].strip() for row in rows):
        rows = [row[:-1] or row for row in rows]  # A row keeps at least one cell.

    column_count = pipe_lists.guess_column_count(rows)
    dialect.names = pipe_lists.guess_column_names(rows, column_count, options.recipe_columns)
    is_ljspeech = dialect.names == pipe_lists.LJSPEECH_NAMES
    # Only LJSpeech's rows may leave out their last cell, which is the normalised text.
    dialect.usual_cell_count = max(column_count, 2) if is_ljspeech else None
    return dialect
