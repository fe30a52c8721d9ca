"""Cut a list into blocks where its own items say, so that adding or removing an item changes only its block."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar
from zlib import crc32

T = TypeVar("T")

LEAST_ITEMS, USUAL_ITEMS = 2048, 8192
MOST_CHARACTERS = 8 << 20


def in_blocks(items: Iterable[T], may_end: Callable[[list[T], T], bool] = lambda *_: True) -> Iterator[list[T]]:
    """`may_end` is given a block and the item that would start the next."""
    block: list[T] = []
    room = MOST_CHARACTERS
    for item in items:
        text = str(item)
        if room < 0 or (len(block) >= LEAST_ITEMS and not crc32(text.encode(errors="replace")) % USUAL_ITEMS):
            if may_end(block, item):
                yield block
                block = []
            room = MOST_CHARACTERS // (8 if block else 1)
        block.append(item)
        room -= len(text)
    if block:
        yield block
