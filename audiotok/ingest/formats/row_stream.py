"""What every table reader gives."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeVar

from audiotok.errors import BadInput, wrap_parser_errors
from audiotok.ingest.cells import Row, TableKind, malformed_row
from audiotok.io.digests import digest_of

# How well some names would serve as the header: 0 for not at all.
HeaderScorer = Callable[[list[str]], int]

Line = str | BadInput
Rows = Iterator[Row | BadInput]
RowBlock = tuple[str, Callable[[], Rows]]  # a digest of all that its rows depend on, and a way to read them
T = TypeVar("T")

MAX_TITLE_ROWS = 20  # how far down a header is looked for
SAMPLE_ROWS, SAMPLE_CHARACTERS = 200, 1 << 20


@dataclass(frozen=True)
class ReadOptions:
    """What the recipe says that bears on reading a table."""

    encoding: str
    fit: HeaderScorer
    named: Collection[str] = ()  # the columns that it gives roles to


@dataclass
class RowStream:
    names: list[str]
    rows: Rows  # every row but the empty ones
    embedded: Sequence[str] = ()
    blocks: Iterator[RowBlock] | None = None  # the same rows, where the table is in lines. Read these or those.
    kind: TableKind = TableKind.PLAIN
    sample: Sequence[Row] | None = None  # the first rows. A table in lines gives them itself.


def peek_head(items: Iterator[T]) -> tuple[list[T], Iterator[T]]:
    """The first items, and all of them."""
    head, characters = [], 0
    for item in items:
        head.append(item)
        if len(head) >= (
            SAMPLE_ROWS if (characters := characters + len(str(item))) < SAMPLE_CHARACTERS else MAX_TITLE_ROWS
        ):
            break
    return head, chain(head, items)


def valid_rows(rows: Iterable[Row | BadInput]) -> list[Row]:
    return [row for row in rows if isinstance(row, dict)]


def unique_keys(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def to_row_blocks(
    blocks: Iterable[list[Line]], rows: Callable[[Iterator[Line]], Rows], dialect: object
) -> Iterator[RowBlock]:
    for block in blocks:
        text = hashlib.sha256("".join(map(str, block)).encode(errors="surrogatepass"))
        yield digest_of(dialect, text.hexdigest()), partial(rows, iter(block))


def with_parse_errors(rows: Iterator[T], uri: str, as_what: str) -> Iterator[T]:
    with wrap_parser_errors(uri, as_what):
        yield from rows


def find_header(rows: Sequence[list[str]], fit: HeaderScorer) -> int | None:
    """Give the first of the rows that fit best, so that a title above the header is passed over."""
    fits = [fit(cells) for cells in rows]
    return fits.index(max(fits)) if any(fits) else None


def header_names(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def fits_header(names: list[str], cells: list[str]) -> bool:
    """Spreadsheets pad rows with empty cells, so those are not too many."""
    return len(cells) == len(names) or (len(cells) > len(names) and not "".join(cells[len(names) :]).strip())


def cells_to_row(names: list[str], cells: list[str]) -> Row | BadInput:
    if not fits_header(names, cells):
        return malformed_row(f"{len(cells)} cells where the header has {len(names)}, starting {cells[0][:60]!r}")
    return dict(zip(names, cells, strict=False))
