"""Bound a model's memory on a long clip."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from audiotok.audio.decode import Samples, in_pieces
from audiotok.errors import BadInput


def overlapping(
    blocks: Iterable[Samples], run: Callable[[Samples], NDArray[Any]], hop: int, frames: int, reach: int
) -> Iterator[NDArray[Any]]:
    """Give what `run` would give for the whole stream, `frames` at a time.

    `run` makes a frame of each `hop` rows, and sees no further than `reach` frames either way.
    """
    frames = max(frames, reach)
    pieces = in_pieces(blocks, frames * hop)
    current = next(pieces)
    before = current[:0]
    for following in chain(pieces, [current[:0]]):
        output = run(np.concatenate([before, current, following[: reach * hop]]))[len(before) // hop :]
        if len(following) <= reach * hop and len(following) < frames * hop:  # that window took in the end
            yield output
            return
        yield output[:frames]
        before, current = current[-reach * hop :], following


def whole(blocks: Iterable[Samples], rate_hz: int, max_seconds: int, what: str) -> Samples:
    """For a model that must see all of a clip at once."""
    held, count = [], 0
    for block in blocks:
        held.append(block)
        count += len(block)
        if count > max_seconds * rate_hz:
            raise BadInput(
                "too_long", f"{what} takes a clip whole, up to {max_seconds} s. Cut it into spans or windows."
            )
    return np.concatenate(held)
