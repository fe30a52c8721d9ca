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

from audiotok.audio.decoded_cache import FILE_BYTES_SUBFOLDER, AudioSpec, DecodedAudioCache
from audiotok.io.scratch import SHARED_MEMORY, scratch_folder
from audiotok.runtime.stage_inputs import copy_rows, estimate_seconds, recording_ends, split_evenly
from audiotok.runtime.workers.jobs import DecodeJob

SPARE_FILE_SECONDS = 5  # after which a spare file is not worth its memory
HEADROOM = 8  # a file system must have this many times a partition's room free
MAX_DECODE_JOBS, MIN_DECODE_JOB_SECONDS = 32, 120


@dataclass(frozen=True)
class AudioCacheSpace:
    folder: str
    specs: tuple[AudioSpec, ...]  # of the recipe's stages
    bytes_per_partition: int  # bytes, for each partition

    @property
    def bytes_per_second(self) -> int:
        return sum(4 * want.rate_hz for want in self.specs)

    def for_partition(self, number: int) -> DecodedAudioCache:
        return DecodedAudioCache(f"{self.folder}/{number}", self.specs, self.bytes_per_partition)


@contextmanager
def open_audio_cache_space(wants: Sequence[AudioSpec], room: int, scratch: str) -> Iterator[AudioCacheSpace]:
    """In shared memory, or where a container or a Mac has too little of that, in the scratch folder's page cache."""
    if room and os.access(SHARED_MEMORY, os.W_OK) and shutil.disk_usage(SHARED_MEMORY).free >= HEADROOM * room:
        with scratch_folder(SHARED_MEMORY) as folder:
            yield AudioCacheSpace(folder, tuple(wants), room)
    else:
        yield AudioCacheSpace(f"{scratch}/stash", tuple(wants), min(room, shutil.disk_usage(scratch).free // HEADROOM))


def divide_among_batches(
    stash: DecodedAudioCache, inputs: pa.Table, batches: Sequence[slice]
) -> list[DecodedAudioCache]:
    """Make the shelves, and give each batch its part of the room."""
    for shelf in ([want.subfolder for want in stash.specs] or [FILE_BYTES_SUBFOLDER]) if stash.free_bytes else ():
        with suppress(OSError):
            os.makedirs(f"{stash.folder}/{shelf}")
    seconds = estimate_seconds(inputs) + 1e-3
    return [replace(stash, free_bytes=int(stash.free_bytes * seconds[rows].sum() / seconds.sum())) for rows in batches]


def plan_decode_jobs(stash: DecodedAudioCache, inputs: pa.Table) -> list[DecodeJob]:
    """Share out among the cores those clips of a GPU's job that are not in the stash, as far as they fit in it."""
    [want] = stash.specs
    left = stash.list_entries(want.subfolder)
    if not len(inputs := inputs.filter(pc.invert(pc.is_in(inputs["content"], pa.array(left, pa.string()))))):
        return []
    seconds = inputs["seconds"].to_numpy().clip(max=want.max_seconds)
    sizes = (seconds * want.rate_hz + 64) * 4
    fit = np.cumsum(sizes * (sizes <= stash.free_bytes)) <= stash.free_bytes
    if not (fit := fit & (sizes <= stash.free_bytes)).any():
        return []
    inputs, seconds, sizes = inputs.filter(fit), seconds[fit], sizes[fit]
    parts = split_evenly(
        sizes, recording_ends(inputs), min(int(seconds.sum() // MIN_DECODE_JOB_SECONDS) + 1, MAX_DECODE_JOBS)
    )
    return [DecodeJob(copy_rows(inputs, rows), replace(stash, free_bytes=int(sizes[rows].sum()))) for rows in parts]


def clear_cache_subfolder(stash: DecodedAudioCache, shelf: str) -> None:
    shutil.rmtree(f"{stash.folder}/{shelf}", ignore_errors=True)
    with suppress(OSError):  # once its last shelf is gone
        os.rmdir(stash.folder)
    for spare in Path(stash.spare_folder).glob("*/*"):
        with suppress(FileNotFoundError):
            if spare.stat().st_ctime < time.time() - SPARE_FILE_SECONDS:
                spare.unlink()
