"""Cut a list into blocks where its own items say, so that adding or removing an item changes only its block."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar
from zlib import crc32

T = TypeVar("T")

MIN_BLOCK_ITEMS, BOUNDARY_INTERVAL = 2048, 8192
MAX_BLOCK_CHARACTERS = 8 << 20


def split_into_blocks(items: Iterable[T], may_end: Callable[[list[T], T], bool] = lambda *_: True) -> Iterator[list[T]]:
    """`may_end` is given a block and the item that would start the next."""
    block: list[T] = []
    room = MAX_BLOCK_CHARACTERS
    for item in items:
        text = str(item)
        if room < 0 or (len(block) >= MIN_BLOCK_ITEMS and not crc32(text.encode(errors="replace")) % BOUNDARY_INTERVAL):
            if may_end(block, item):
                yield block
                block = []
            room = MAX_BLOCK_CHARACTERS // (8 if block else 1)
        block.append(item)
        room -= len(text)
    if block:
        yield block
