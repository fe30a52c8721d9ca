"""Split freshly ingested partitions so that the decoded audio of each one fits in the decoded-audio cache.

The probe decodes every new file and leaves its samples in that cache for the later stages. A clip that does not fit is
decoded again. A file that an earlier run hashed is not decoded by the probe, so it takes no space here, and a partition
of such files stays whole.

Terms:

- A partition is a slice of the corpus that fits in memory.
- The probe is the step that hashes and decodes each file, to find its length and level.
- A round is the portion of the sources that one call of ingest reads.
- A recording is one file, or one member of an archive. Several rows may be clips of one recording.
"""

import os
from itertools import pairwise

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from audiotok.ingest.partitions import MIN_RECORDINGS
from audiotok.ingest.read_sources import IngestedPartition, IngestRound
from audiotok.io.database import select_in_memory
from audiotok.io.scratch_tables import write_columns
from audiotok.runtime.stage_inputs import estimate_seconds, recording_ends
from audiotok.runtime.stage_runner import StageRunner
from audiotok.steps.probe.probe_records import FILE_KEY_SQL, ProbeConfig

TARGET_FILL_FRACTION = 0.75  # of the cache, since the lengths of the clips are only estimates


def split_to_fit_audio_cache(ingested: IngestRound, probe: ProbeConfig, runner: StageRunner) -> IngestRound:
    """Return the same round of records in partitions that fit the cache, numbered again. Nothing is computed.

    A partition that is split has its temporary file replaced by one file for each part.
    """
    paths: list[str] = []
    for partition in ingested.partitions:
        split_rows = _find_split_rows(partition, probe, runner)
        paths += _write_parts(partition, split_rows) if split_rows else partition.files

    # `ingest_totals.partitions` counts the partitions of all rounds so far, including this one.
    first_number = ingested.ingest_totals.partitions - len(ingested.partitions)
    totals = evolve(ingested.ingest_totals, partitions=first_number + len(paths))
    partitions = [IngestedPartition(number, (path,), totals) for number, path in enumerate(paths, first_number)]
    return evolve(ingested, partitions=tuple(partitions), ingest_totals=totals)


def _find_split_rows(partition: IngestedPartition, probe: ProbeConfig, runner: StageRunner) -> list[int]:
    """Return the rows at which a new partition must start. The list is empty if the whole partition fits."""
    cache_space = runner.audio_cache_space
    budget_bytes = TARGET_FILL_FRACTION * cache_space.bytes_per_partition
    if not budget_bytes or not cache_space.bytes_per_second:  # there is no cache, or no stage that reads from it
        return []

    # `cell` locates audio inside an archive or a table. `size` and `mark` (the etag) identify the file's version.
    records = partition.read(["path", "cell", "size", "mark"])
    decoded_bytes = estimate_seconds(records) * cache_space.bytes_per_second
    if decoded_bytes.sum() <= budget_bytes:
        return []

    if not probe.should_recompute(probe.probe):
        # Only new files will be decoded. A file is new if the store has no hash of it yet.
        file_keys = select_in_memory(FILE_KEY_SQL, records)[0]
        stored_digests = runner.find(probe.digest, file_keys)
        is_new_file = np.asarray(stored_digests["shard"].is_null())  # `shard` is the file that holds the stored hash
        decoded_bytes = np.where(is_new_file, decoded_bytes, 0)
    return _split_by_budget(decoded_bytes, recording_ends(records), budget_bytes)


def _split_by_budget(row_bytes: NDArray[np.float64], end_rows: NDArray[np.int64], budget_bytes: float) -> list[int]:
    """Return the rows at which to split, so that each part has about `budget_bytes`.

    `end_rows` has the row just past each recording, and a split falls only there. So that every worker has work, a
    part has at least MIN_RECORDINGS recordings, and the last part has at least half as many.
    """
    cumulative_bytes = np.cumsum(row_bytes)[end_rows - 1]  # up to the end of each recording
    split_rows: list[int] = []
    last_recording = -1  # the index of the recording that ends the latest part
    bytes_so_far = 0.0
    while True:
        recording_that_fills_part = int(cumulative_bytes.searchsorted(bytes_so_far + budget_bytes))
        last_recording = max(recording_that_fills_part, last_recording + MIN_RECORDINGS)
        if last_recording + MIN_RECORDINGS // 2 >= len(end_rows):  # too few are left for another part
            return split_rows
        split_rows.append(int(end_rows[last_recording]))
        bytes_so_far = cumulative_bytes[last_recording]


def _write_parts(partition: IngestedPartition, split_rows: list[int]) -> list[str]:
    """Replace a partition's file with one file for each part, and return the paths of the new files."""
    records = partition.read()
    bounds = [0, *split_rows, len(records)]
    paths = [write_columns(partition.scratch, records[start:end]) for start, end in pairwise(bounds)]
    for old_path in partition.files:
        os.remove(old_path)
    return paths
