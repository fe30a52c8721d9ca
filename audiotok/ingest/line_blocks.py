"""Split a sequence of lines or file names into blocks, by content-defined chunking.

A block does not end after a fixed count. It ends before a boundary item, which is one whose hash is a multiple of
`BOUNDARY_INTERVAL`. Adding or removing an item therefore changes only the block that holds it, and the cached results
of the other blocks can still be used.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar
from zlib import crc32

T = TypeVar("T")

MIN_BLOCK_ITEMS = 2048
BOUNDARY_INTERVAL = 8192  # Once a block has its minimum size, one item in this many starts a new block, on average.
MAX_BLOCK_CHARACTERS = 8 << 20


def split_into_blocks(items: Iterable[T], can_end: Callable[[list[T], T], bool] = lambda *_: True) -> Iterator[list[T]]:
    """Yield the items in blocks. A block ends at a boundary item, or when it exceeds `MAX_BLOCK_CHARACTERS`.

    `can_end(block, next_item)` returns False to keep the block open, for example inside a row of several lines.
    """
    block: list[T] = []
    characters_left = MAX_BLOCK_CHARACTERS
    for item in items:
        text = str(item)
        is_boundary = len(block) >= MIN_BLOCK_ITEMS and crc32(text.encode(errors="replace")) % BOUNDARY_INTERVAL == 0
        if is_boundary or characters_left < 0:
            if can_end(block, item):
                yield block
                block = []
                characters_left = MAX_BLOCK_CHARACTERS
            else:
                # Try again a little later. Asking at every item would be slow, since `can_end` may parse the block.
                characters_left = MAX_BLOCK_CHARACTERS // 8
        block.append(item)
        characters_left -= len(text)
    if block:
        yield block
