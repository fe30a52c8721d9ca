"""Read an Excel workbook (.xlsx) as a table. Only the first sheet that has a usable header is read."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import Any

from audiotok.errors import wrap_parser_errors
from audiotok.ingest.formats.row_stream import (
    MAX_TITLE_ROWS,
    ReadOptions,
    Rows,
    RowStream,
    cells_to_row,
    find_header,
    header_names,
    with_parse_errors,
)
from audiotok.io import downloads

_FORMAT_NAME = "an .xlsx workbook"


@contextmanager
def open_workbook(uri: str, options: ReadOptions) -> Iterator[RowStream]:
    """Open a workbook as a stream of rows."""
    import openpyxl  # It is slow to import.

    with downloads.open_cached(uri) as file:
        with wrap_parser_errors(uri, _FORMAT_NAME):
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with closing(workbook):
            yield _first_usable_sheet(workbook, uri, options)


def _first_usable_sheet(workbook: Any, uri: str, options: ReadOptions) -> RowStream:
    """Return the rows of the first sheet that has a usable header.

    If no sheet has one, return no rows, and the workbook's first row as the names for the caller's error message.
    """
    fallback_names: list[str] = []
    for sheet in workbook.worksheets:
        sheet_rows = with_parse_errors(_read_cells(sheet), uri, _FORMAT_NAME)
        first_rows = list(islice(sheet_rows, MAX_TITLE_ROWS))
        header_index = find_header(first_rows, options.score_header)
        if header_index is not None:
            names = header_names(first_rows[header_index])
            below_header = chain(first_rows[header_index + 1 :], sheet_rows)
            return RowStream(names, _to_rows(names, below_header))
        if first_rows and not fallback_names:
            fallback_names = header_names(first_rows[0])
    return RowStream(fallback_names, iter(()))


def _read_cells(sheet: Any) -> Iterator[list[str]]:
    """Yield the cells of each row that is not empty, as text."""
    sheet.reset_dimensions()  # Some programs write a wrong sheet size, and the rows past it would be lost.
    for values in sheet.iter_rows(values_only=True):
        cells = ["" if value is None else str(value) for value in values]
        if "".join(cells).strip():
            yield cells


def _to_rows(names: list[str], sheet_rows: Iterable[list[str]]) -> Rows:
    """Yield each list of cells as a dict by column name, or as a BadInput if it has more cells than the header."""
    for cells in sheet_rows:
        padding = [""] * (len(names) - len(cells))  # A sheet does not store the empty cells at the end of a row.
        yield cells_to_row(names, cells + padding)
