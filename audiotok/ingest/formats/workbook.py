"""An .xlsx workbook: the first sheet that has a header we can use."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import Any

from audiotok.errors import wrap_parser_errors
from audiotok.ingest.formats.row_stream import (
    MAX_TITLE_ROWS,
    ReadOptions,
    RowStream,
    cells_to_row,
    find_header,
    header_names,
    with_parse_errors,
)
from audiotok.io import downloads

_KIND = "an .xlsx workbook"


def _filled_rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs state a wrong size, and rows past it would be lost
    for values in sheet.iter_rows(values_only=True):
        cells = ["" if value is None else str(value) for value in values]
        if "".join(cells).strip():
            yield cells


@contextmanager
def open_workbook(uri: str, hints: ReadOptions) -> Iterator[RowStream]:
    import openpyxl  # slow to import

    with downloads.open_cached(uri) as file:
        with wrap_parser_errors(uri, _KIND):
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with closing(workbook):
            names: list[str] = []
            for sheet in workbook.worksheets:
                rows = with_parse_errors(_filled_rows(sheet), uri, _KIND)
                head = list(islice(rows, MAX_TITLE_ROWS))
                if (at := find_header(head, hints.fit)) is not None:
                    names = header_names(head[at])
                    # A sheet does not store a row's empty last cells.
                    padded = (cells + [""] * (len(names) - len(cells)) for cells in chain(head[at + 1 :], rows))
                    yield RowStream(names, (cells_to_row(names, cells) for cells in padded))
                    return
                names = names or header_names(head[0] if head else [])
            yield RowStream(names, iter(()))
