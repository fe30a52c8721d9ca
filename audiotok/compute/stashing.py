"""The flow's side of the stash: where it lies, how much of it each job may fill, and when it is cleared."""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audiotok.audio.stash import FILES, Stash, Want
from audiotok.compute.inputs import copied, even_parts, likely_seconds, recording_ends
from audiotok.io.scratch import SHARED_MEMORY, scratch_folder
from audiotok.workers.jobs import Feed

SPARE_SECONDS = 5  # after which a spare file is not worth its memory
HEADROOM = 8  # a file system must have this many times a partition's room free
FEEDS_A_JOB, LEAST_FEED_SECONDS = 32, 120


@dataclass(frozen=True)
class Stashing:
    folder: str
    wants: tuple[Want, ...]  # of the recipe's stages
    room: int  # bytes, for each partition

    @property
    def bytes_a_second(self) -> int:
        return sum(4 * want.rate_hz for want in self.wants)

    def of_partition(self, number: int) -> Stash:
        return Stash(f"{self.folder}/{number}", self.wants, self.room)


@contextmanager
def open_stashing(wants: Sequence[Want], room: int, scratch: str) -> Iterator[Stashing]:
    """In shared memory, or where a container or a Mac has too little of that, in the scratch folder's page cache."""
    if room and os.access(SHARED_MEMORY, os.W_OK) and shutil.disk_usage(SHARED_MEMORY).free >= HEADROOM * room:
        with scratch_folder(SHARED_MEMORY) as folder:
            yield Stashing(folder, tuple(wants), room)
    else:
        yield Stashing(f"{scratch}/stash", tuple(wants), min(room, shutil.disk_usage(scratch).free // HEADROOM))


def shares(stash: Stash, inputs: pa.Table, batches: Sequence[slice]) -> list[Stash]:
    """Make the shelves, and give each batch its part of the room."""
    for shelf in ([want.shelf for want in stash.wants] or [FILES]) if stash.room else ():
        with suppress(OSError):
            os.makedirs(f"{stash.folder}/{shelf}")
    seconds = likely_seconds(inputs) + 1e-3
    return [replace(stash, room=int(stash.room * seconds[rows].sum() / seconds.sum())) for rows in batches]


def feeds(stash: Stash, inputs: pa.Table) -> list[Feed]:
    """Share out among the cores those clips of a GPU's job that are not in the stash, as far as they fit in it."""
    [want] = stash.wants
    left = stash.contents(want.shelf)
    if not len(inputs := inputs.filter(pc.invert(pc.is_in(inputs["content"], pa.array(left, pa.string()))))):
        return []
    seconds = inputs["seconds"].to_numpy().clip(max=want.max_seconds)
    sizes = (seconds * want.rate_hz + 64) * 4
    fit = np.cumsum(sizes * (sizes <= stash.room)) <= stash.room
    if not (fit := fit & (sizes <= stash.room)).any():
        return []
    inputs, seconds, sizes = inputs.filter(fit), seconds[fit], sizes[fit]
    parts = even_parts(sizes, recording_ends(inputs), min(int(seconds.sum() // LEAST_FEED_SECONDS) + 1, FEEDS_A_JOB))
    return [Feed(copied(inputs, rows), replace(stash, room=int(sizes[rows].sum()))) for rows in parts]


def clear(stash: Stash, shelf: str) -> None:
    shutil.rmtree(f"{stash.folder}/{shelf}", ignore_errors=True)
    with suppress(OSError):  # once its last shelf is gone
        os.rmdir(stash.folder)
    for spare in Path(stash.spares).glob("*/*"):
        with suppress(FileNotFoundError):
            if spare.stat().st_ctime < time.time() - SPARE_SECONDS:
                spare.unlink()
