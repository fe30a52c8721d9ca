"""What every table reader gives."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeVar

from audiotok.errors import BadInput, parsing
from audiotok.ingest.cells import Kind, Row, malformed
from audiotok.io.digests import digest_of

# How well some names would serve as the header: 0 for not at all.
Fit = Callable[[list[str]], int]

Line = str | BadInput
Rows = Iterator[Row | BadInput]
Block = tuple[str, Callable[[], Rows]]  # a digest of all that its rows depend on, and a way to read them
T = TypeVar("T")

TITLE_ROWS = 20  # how far down a header is looked for
SAMPLE_ROWS, SAMPLE_CHARACTERS = 200, 1 << 20


@dataclass(frozen=True)
class Hints:
    """What the recipe says that bears on reading a table."""

    encoding: str
    fit: Fit
    named: Collection[str] = ()  # the columns that it gives roles to


@dataclass
class Table:
    names: list[str]
    rows: Rows  # every row but the empty ones
    embedded: Sequence[str] = ()
    blocks: Iterator[Block] | None = None  # the same rows, where the table is in lines. Read these or those.
    kind: Kind = Kind.PLAIN
    sample: Sequence[Row] | None = None  # the first rows. A table in lines gives them itself.


def peeked(items: Iterator[T]) -> tuple[list[T], Iterator[T]]:
    """The first items, and all of them."""
    head, characters = [], 0
    for item in items:
        head.append(item)
        if len(head) >= (
            SAMPLE_ROWS if (characters := characters + len(str(item))) < SAMPLE_CHARACTERS else TITLE_ROWS
        ):
            break
    return head, chain(head, items)


def sound_rows(rows: Iterable[Row | BadInput]) -> list[Row]:
    return [row for row in rows if isinstance(row, dict)]


def keys_in(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def line_blocks(
    blocks: Iterable[list[Line]], rows: Callable[[Iterator[Line]], Rows], dialect: object
) -> Iterator[Block]:
    for block in blocks:
        text = hashlib.sha256("".join(map(str, block)).encode(errors="surrogatepass"))
        yield digest_of(dialect, text.hexdigest()), partial(rows, iter(block))


def parsed(rows: Iterator[T], uri: str, as_what: str) -> Iterator[T]:
    with parsing(uri, as_what):
        yield from rows


def find_header(rows: Sequence[list[str]], fit: Fit) -> int | None:
    """Give the first of the rows that fit best, so that a title above the header is passed over."""
    fits = [fit(cells) for cells in rows]
    return fits.index(max(fits)) if any(fits) else None


def header_names(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def fits(names: list[str], cells: list[str]) -> bool:
    """Spreadsheets pad rows with empty cells, so those are not too many."""
    return len(cells) == len(names) or (len(cells) > len(names) and not "".join(cells[len(names) :]).strip())


def named(names: list[str], cells: list[str]) -> Row | BadInput:
    if not fits(names, cells):
        return malformed(f"{len(cells)} cells where the header has {len(names)}, starting {cells[0][:60]!r}")
    return dict(zip(names, cells, strict=False))
