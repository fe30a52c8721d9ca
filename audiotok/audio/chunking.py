"""Bound a model's memory on a long clip."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from audiotok.errors import BadInput

Samples = NDArray[np.float32]


def rechunk(blocks: Iterable[Samples], size: int) -> Iterator[Samples]:
    """Cut a stream into pieces of `size` rows, and a shorter last one, wherever its blocks happen to end."""
    rest = np.zeros(0, np.float32)
    for block in blocks:
        rest = np.concatenate([rest, block]) if len(rest) else block
        whole = len(rest) - len(rest) % size
        for start in range(0, whole, size):
            yield rest[start : start + size]
        rest = rest[whole:]
    if len(rest):
        yield rest


def context_windows(
    blocks: Iterable[Samples], hop: int, frames: int, context_frames: int
) -> Iterator[tuple[Samples, slice]]:
    """Cut a stream for a model that makes a frame of each `hop` rows, and sees `reach` frames either way.

    With each window comes the part of the model's output that is as it would be for the whole stream.
    """
    frames = max(frames, context_frames)
    pieces = rechunk(blocks, frames * hop)
    current = next(pieces)
    before = current[:0]
    for following in chain(pieces, [current[:0]]):
        window, first = np.concatenate([before, current, following[: context_frames * hop]]), len(before) // hop
        if len(following) <= context_frames * hop and len(following) < frames * hop:  # this window takes in the end
            yield window, slice(first, None)
            return
        yield window, slice(first, first + frames)
        before, current = current[-context_frames * hop :], following


def run_in_windows(
    blocks: Iterable[Samples], run: Callable[[Samples], NDArray[Any]], hop: int, frames: int, context_frames: int
) -> Iterator[NDArray[Any]]:
    return (run(window)[kept] for window, kept in context_windows(blocks, hop, frames, context_frames))


def read_whole_clip(blocks: Iterable[Samples], rate_hz: int, max_seconds: int, what: str) -> Samples:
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
