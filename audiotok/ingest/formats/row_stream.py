"""Define `RowStream`, the open table that every format returns, and the functions that the formats share.

A row is a dict from column name to cell. A row that cannot be parsed does not stop the stream: a `BadInput` takes its
place, so that only this row is rejected. A block is a run of lines whose parsed rows are cached together, under a
digest (hash) of the lines.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeVar

from audiotok.errors import BadInput, wrap_parser_errors
from audiotok.ingest.cells import Row, TableKind, malformed_row
from audiotok.io.digests import digest_of

# Scores how well a list of cells would serve as the header. Higher is better, and 0 means that it is not a header.
HeaderScorer = Callable[[list[str]], int]

Line = str | BadInput  # a line of a text file, or the error for a line that is too long
Rows = Iterator[Row | BadInput]
# A run of rows that is cached on its own: a digest of all that the rows depend on, and a function that reads them.
RowBlock = tuple[str, Callable[[], Rows]]
T = TypeVar("T")

MAX_TITLE_ROWS = 20  # The header is looked for in this many rows, since titles may come above it.
SAMPLE_ROWS = 200
SAMPLE_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class ReadOptions:
    """The settings of a source that affect how its table is parsed."""

    encoding: str
    score_header: HeaderScorer
    recipe_columns: Collection[str] = ()  # the column names that the recipe mentions under `columns`


@dataclass
class RowStream:
    """An open table, whose rows can be read once."""

    names: list[str]  # the column names
    rows: Rows  # every row except the empty ones
    embedded: Sequence[str] = ()  # the columns that hold audio itself, not a path
    # The same rows in blocks, if the format is made of lines. Read either `rows` or `blocks`, never both.
    blocks: Iterator[RowBlock] | None = None
    kind: TableKind = TableKind.PLAIN
    # The first valid rows. A format made of lines must set this itself. For the others, `open_table` does.
    sample: Sequence[Row] | None = None


def peek_head(items: Iterator[T]) -> tuple[list[T], Iterator[T]]:
    """Return a list of the first items, and an iterator over all the items, including those in the list.

    The list has up to `SAMPLE_ROWS` items. If they are very long, it may stop after `MAX_TITLE_ROWS`.
    """
    head = []
    characters = 0
    for item in items:
        head.append(item)
        characters += len(str(item))
        max_items = SAMPLE_ROWS if characters < SAMPLE_CHARACTERS else MAX_TITLE_ROWS
        if len(head) >= max_items:
            break
    return head, chain(head, items)


def valid_rows(rows: Iterable[Row | BadInput]) -> list[Row]:
    """Return the rows that were parsed, and leave out the errors."""
    return [row for row in rows if isinstance(row, dict)]


def unique_keys(rows: Iterable[Row]) -> list[str]:
    """Return the keys of all the rows, in order of first appearance."""
    return list(dict.fromkeys(key for row in rows for key in row))


def to_row_blocks(
    blocks: Iterable[list[Line]], parse_rows: Callable[[Iterator[Line]], Rows], parser_settings: object
) -> Iterator[RowBlock]:
    """Yield, for each block of lines, its digest and a function that parses it. No line is parsed here.

    `parser_settings` is a JSON value of everything besides the lines that affects the result of `parse_rows`.
    """
    for block in blocks:
        text = "".join(map(str, block))
        text_hash = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
        yield digest_of(parser_settings, text_hash), partial(parse_rows, iter(block))


def with_parse_errors(rows: Iterator[T], uri: str, format_name: str) -> Iterator[T]:
    """Yield `rows`, and turn an error in the library that parses them into a message that the file is damaged."""
    with wrap_parser_errors(uri, format_name):
        yield from rows


def find_header(rows: Sequence[list[str]], score_header: HeaderScorer) -> int | None:
    """Return the index of the first row with the best score as a header, or None if no row could be the header."""
    scores = [score_header(cells) for cells in rows]
    return scores.index(max(scores)) if any(scores) else None


def header_names(cells: list[str]) -> list[str]:
    """Return the column names in a header row, with no spaces around them and no empty names at the end."""
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def fits_header(names: list[str], cells: list[str]) -> bool:
    """Return True if there is one cell for each name. Extra empty cells are allowed, since spreadsheets add them."""
    if len(cells) <= len(names):
        return len(cells) == len(names)
    extra_cells = cells[len(names) :]
    return not "".join(extra_cells).strip()


def cells_to_row(names: list[str], cells: list[str]) -> Row | BadInput:
    """Return the cells by column name, or an error if their number does not match the header."""
    if not fits_header(names, cells):
        return malformed_row(f"{len(cells)} cells where the header has {len(names)}, starting {cells[0][:60]!r}")
    return dict(zip(names, cells, strict=False))
