"""Cut a partition of new files so that, decoded, it fits in the stash. One of known files stays whole."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from audiotok.compute.computer import Computer
from audiotok.compute.inputs import likely_seconds, recording_ends
from audiotok.ingest.partitions import LEAST_RECORDINGS
from audiotok.io.database import select
from audiotok.probe.step import FILE_KEY, Probing

FILL = 0.75  # of the room, since the lengths are guesses


def in_slices(probing: Probing, computer: Computer, records: pa.Table) -> Iterator[pa.Table]:
    stashing, bounds = computer.stashing, [0]
    sizes, room = likely_seconds(records) * stashing.bytes_a_second, FILL * stashing.room
    if 0 < room < sizes.sum():
        if not probing.is_forced(probing.probe):
            sizes *= np.asarray(computer.find(probing.digest, select(FILE_KEY, records)[0])["shard"].is_null())
        ends = recording_ends(records)
        sizes_to, last = np.cumsum(sizes)[ends - 1], -1
        while True:
            last = max(int(sizes_to.searchsorted(room + (last >= 0) * sizes_to[last])), last + LEAST_RECORDINGS)
            if last + LEAST_RECORDINGS // 2 >= len(ends):
                break
            bounds.append(int(ends[last]))
    return (records[start:end] for start, end in pairwise([*bounds, len(records)]))
