"""Manage the space of the decoded-audio cache: where it is, how much each job may fill, and when it is cleared.

The cache is a folder, usually in shared memory, where one worker leaves a file's bytes or a clip's samples for the
next worker. Each partition of the corpus has its own folder, with one subfolder for each `AudioSpec` (a stage and its
sample rate). `audiotok.audio.decoded_cache` reads and writes the entries.

Terms:

- A partition is a slice of the corpus that fits in memory.
- A stage computes one result for each clip or caption, such as a clip's tokens.
- A job runs one stage on one batch of inputs.
- `inputs` is a table with one row for each clip. Its column `content` is a hash that identifies the clip's audio and
  names its cache entry, and `seconds` is the clip's length.
- A spare file is a cache file that has been read, and is kept so that a new entry can reuse its memory.
"""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audiotok.audio.decoded_cache import FILE_BYTES_SUBFOLDER, AudioSpec, DecodedAudioCache
from audiotok.io.scratch import SHARED_MEMORY, scratch_folder
from audiotok.runtime.stage_inputs import BYTES_PER_SAMPLE, copy_rows, estimate_seconds, recording_ends, split_evenly
from audiotok.runtime.workers.jobs import DecodeJob, PickledStage
from audiotok.stages.base import Stage
from audiotok.stages.preprocessing import PreprocessingStage

SPARE_FILE_SECONDS = 5  # a used file is kept to be overwritten, but after this long it is not worth its memory
HEADROOM = 8  # a file system must have this many times the size of a partition's cache free
MAX_DECODE_JOBS = 32  # for one GPU job
MIN_DECODE_JOB_SECONDS = 120  # of audio
_MARGIN_SAMPLES = 64  # added to each clip's expected length


@dataclass(frozen=True)
class AudioCacheSpace:
    """The folder and the size limit of one run's decoded-audio cache."""

    folder: str
    specs: tuple[AudioSpec, ...]  # the forms in which the recipe's stages take their audio
    bytes_per_partition: int

    @property
    def bytes_per_second(self) -> int:
        """Return the space that one second of audio takes when it is cached for every stage."""
        return sum(BYTES_PER_SAMPLE * spec.rate_hz for spec in self.specs)

    def for_partition(self, number: int) -> DecodedAudioCache:
        """Return the cache of the partition with this number, which has its own folder and the full size limit."""
        return DecodedAudioCache(f"{self.folder}/{number}", self.specs, self.bytes_per_partition)


@contextmanager
def open_audio_cache_space(
    specs: Sequence[AudioSpec], bytes_per_partition: int, scratch: str
) -> Iterator[AudioCacheSpace]:
    """Yield a cache in shared memory, or in the `scratch` folder if there is too little shared memory.

    Containers and Macs often have too little. Files in the scratch folder still tend to stay in the page cache.
    """
    if bytes_per_partition and _shared_memory_has_free(HEADROOM * bytes_per_partition):
        with scratch_folder(SHARED_MEMORY) as folder:
            yield AudioCacheSpace(folder, tuple(specs), bytes_per_partition)
    else:
        available_bytes = shutil.disk_usage(scratch).free // HEADROOM
        yield AudioCacheSpace(f"{scratch}/stash", tuple(specs), min(bytes_per_partition, available_bytes))


def _shared_memory_has_free(size_bytes: int) -> bool:
    return os.access(SHARED_MEMORY, os.W_OK) and shutil.disk_usage(SHARED_MEMORY).free >= size_bytes


def divide_among_batches(
    cache: DecodedAudioCache, inputs: pa.Table, batches: Sequence[slice]
) -> list[DecodedAudioCache]:
    """Create the cache's subfolders, and return for each batch a view of the cache with that batch's share of space.

    Each batch is a slice of the rows of `inputs`. Its share is proportional to the estimated length of its audio.
    """
    if cache.free_bytes:
        # With no specs, the cache holds the undecoded bytes of files instead of samples.
        subfolders = [spec.subfolder for spec in cache.specs] or [FILE_BYTES_SUBFOLDER]
        for subfolder in subfolders:
            with suppress(OSError):
                os.makedirs(f"{cache.folder}/{subfolder}")
    seconds = estimate_seconds(inputs) + 1e-3  # so that the sum is never zero
    bytes_per_batch = [int(cache.free_bytes * seconds[rows].sum() / seconds.sum()) for rows in batches]
    return [replace(cache, free_bytes=batch_bytes) for batch_bytes in bytes_per_batch]


def plan_decode_jobs(cache: DecodedAudioCache, inputs: pa.Table, stage: Stage[Any] | None = None) -> list[DecodeJob]:
    """Return the CPU jobs that decode a GPU job's `inputs` into the cache before the GPU job starts.

    If the GPU job's `stage` preprocesses its clips, these jobs do that too. Clips that need no work are left out, and
    so are those that do not fit.
    """
    [spec] = cache.specs  # a job runs one stage, so its cache has exactly one spec
    bytes_per_sample: float = BYTES_PER_SAMPLE
    preprocessing_stage = None
    if isinstance(stage, PreprocessingStage):
        bytes_per_sample *= stage.preprocessed_size
        preprocessing_stage = PickledStage.from_stage(stage)
    else:
        cached_contents = pa.array(cache.list_entries(spec.subfolder), pa.string())
        inputs = inputs.filter(pc.invert(pc.is_in(inputs["content"], cached_contents)))
    if not len(inputs):
        return []

    # Take clips in order until the cache is full. A clip that is larger than the whole cache is skipped.
    seconds = inputs["seconds"].to_numpy().clip(max=spec.max_seconds)
    clip_bytes = (seconds * spec.rate_hz + _MARGIN_SAMPLES) * bytes_per_sample
    fits_alone = clip_bytes <= cache.free_bytes
    cumulative_bytes = np.cumsum(np.where(fits_alone, clip_bytes, 0))
    fits = fits_alone & (cumulative_bytes <= cache.free_bytes)
    if not fits.any():
        return []

    # Give each job about the same number of bytes, and keep the clips of one audio file in one job.
    inputs = inputs.filter(fits)
    clip_bytes = clip_bytes[fits]
    job_count = min(int(seconds[fits].sum() // MIN_DECODE_JOB_SECONDS) + 1, MAX_DECODE_JOBS)
    return [
        DecodeJob(copy_rows(inputs, rows), replace(cache, free_bytes=int(clip_bytes[rows].sum())), preprocessing_stage)
        for rows in split_evenly(clip_bytes, recording_ends(inputs), job_count)
    ]


def clear_cache_subfolder(cache: DecodedAudioCache, subfolder: str) -> None:
    """Delete one subfolder of a partition's cache, and the partition's folder too if that leaves it empty.

    Also delete the spare files that have gone unused for longer than SPARE_FILE_SECONDS.
    """
    shutil.rmtree(f"{cache.folder}/{subfolder}", ignore_errors=True)
    with suppress(OSError):  # this succeeds only once the partition's last subfolder is gone
        os.rmdir(cache.folder)
    for spare_file in Path(cache.spare_folder).glob("*/*"):
        with suppress(FileNotFoundError):
            if spare_file.stat().st_ctime < time.time() - SPARE_FILE_SECONDS:
                spare_file.unlink()
