"""Cut a partition of new files so that, decoded, it fits in the stash. One of known files stays whole."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from audiotok.ingest.partitions import MIN_RECORDINGS
from audiotok.io.database import select_in_memory
from audiotok.runtime.stage_inputs import estimate_seconds, recording_ends
from audiotok.runtime.stage_runner import StageRunner
from audiotok.steps.probe.probe_records import FILE_KEY_SQL, ProbeConfig

TARGET_FILL_FRACTION = 0.75  # of the room, since the lengths are guesses


def in_slices(probing: ProbeConfig, computer: StageRunner, records: pa.Table) -> Iterator[pa.Table]:
    stashing, bounds = computer.audio_cache_space, [0]
    sizes, room = (
        estimate_seconds(records) * stashing.bytes_per_second,
        TARGET_FILL_FRACTION * stashing.bytes_per_partition,
    )
    if 0 < room < sizes.sum():
        if not probing.should_recompute(probing.probe):
            sizes *= np.asarray(
                computer.find(probing.digest, select_in_memory(FILE_KEY_SQL, records)[0])["shard"].is_null()
            )
        ends = recording_ends(records)
        sizes_to, last = np.cumsum(sizes)[ends - 1], -1
        while True:
            last = max(int(sizes_to.searchsorted(room + (last >= 0) * sizes_to[last])), last + MIN_RECORDINGS)
            if last + MIN_RECORDINGS // 2 >= len(ends):
                break
            bounds.append(int(ends[last]))
    return (records[start:end] for start, end in pairwise([*bounds, len(records)]))
