"""Cut a stream of records into partitions: slices of the corpus that are small enough to process in memory.

A record is one use of a piece of audio, and several records may be spans of one recording. Wherever possible, the
records of one recording stay in one partition, so that the recording is downloaded and decoded once.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

# One partition is probed while another is in the models, and a third keeps every worker busy between the two.
PARTITIONS_IN_FLIGHT = 3
# The first partition is small, so that the models start soon. Each later one may be twice as large, up to the maximum.
FIRST_RECORDS = 4096
MAX_RECORDS = 32_768
FIRST_AUDIO_BYTES = 512 << 20
MAX_AUDIO_BYTES = 4 << 30
MIN_RECORDINGS = 256  # however long they are, so that there is work for many workers
MAX_TABLE_BYTES = 16 << 20  # the size of the records themselves, which long captions increase

# A partition is measured in five ways. These are their rows in an array of costs.
_RECORDS, _TABLE_BYTES, _REMOTE_BYTES, _AUDIO_BYTES, _RECORDINGS = range(5)
_COST_COUNT = 5


def cut_into_partitions(
    batches: Iterable[pa.RecordBatch], max_remote_bytes: float, earlier_partitions: int = 0
) -> Iterator[pa.Table]:
    """Yield the records in order, as one table for each partition.

    The records of one recording must be adjacent, and have the same value in the column `first`. `max_remote_bytes`
    limits the size of a partition's files on S3. `earlier_partitions` is how many partitions the run already has.
    """
    pending: list[pa.RecordBatch] = []  # the start of the current partition
    pending_costs = np.zeros(_COST_COUNT)
    growth = min(2**earlier_partitions, MAX_RECORDS)  # the current partition's limits, as a multiple of the first's
    previous_recording = -1
    for batch in batches:
        recordings = batch["first"].to_numpy()
        starts_recording = recordings != np.append(previous_recording, recordings[:-1])
        previous_recording = recordings[-1]
        costs = _record_costs(batch, starts_recording)

        while (end := _find_partition_end(pending_costs, costs, growth, max_remote_bytes)) is not None:
            yield pa.Table.from_batches([*pending, batch[:end]])
            batch = batch[end:]
            costs = costs[:, end:]
            pending = []
            pending_costs = np.zeros(_COST_COUNT)
            growth = min(2 * growth, MAX_RECORDS)
        pending.append(batch)
        pending_costs += costs.sum(axis=1)
    if pending:
        yield pa.Table.from_batches(pending)


def _record_costs(batch: pa.RecordBatch, starts_recording: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return what each record adds to a partition, with shape [5, records]. A file counts at its first record."""
    audio_bytes = np.where(starts_recording, batch["size"].fill_null(0).to_numpy(), 0)
    is_remote = np.asarray(pc.starts_with(batch["path"], "s3://").fill_null(False))
    costs = np.empty((_COST_COUNT, len(batch)))
    costs[_RECORDS] = 1
    costs[_TABLE_BYTES] = batch.nbytes / len(batch)
    costs[_REMOTE_BYTES] = np.where(is_remote, audio_bytes, 0)
    costs[_AUDIO_BYTES] = audio_bytes
    costs[_RECORDINGS] = starts_recording
    return costs


def _find_partition_end(
    pending_costs: NDArray[np.float64], costs: NDArray[np.float64], growth: int, max_remote_bytes: float
) -> int | None:
    """Return the index of the first record that must start a new partition, or None if all the records fit.

    `pending_costs` is the size of the partition so far, and `costs` is what each further record would add. A full
    partition ends where the next recording starts. It ends inside a recording only at twice the maximum size.
    """
    before = pending_costs[:, None] + np.cumsum(costs, axis=1) - costs  # the partition's size before each record
    record_limit = min(FIRST_RECORDS * growth, MAX_RECORDS)
    audio_limit = min(FIRST_AUDIO_BYTES * growth, MAX_AUDIO_BYTES)

    is_full = (before[_RECORDS] >= record_limit) | (before[_TABLE_BYTES] >= MAX_TABLE_BYTES)
    is_full |= (before[_REMOTE_BYTES] + costs[_REMOTE_BYTES] > max_remote_bytes) & (before[_REMOTE_BYTES] > 0)
    is_full |= (before[_AUDIO_BYTES] >= audio_limit) & (before[_RECORDINGS] >= MIN_RECORDINGS)
    is_twice_full = (before[_RECORDS] >= 2 * MAX_RECORDS) | (before[_TABLE_BYTES] >= 2 * MAX_TABLE_BYTES)
    starts_recording = costs[_RECORDINGS] > 0

    ends = np.flatnonzero((is_full & starts_recording) | is_twice_full)
    return int(ends[0]) if len(ends) else None
