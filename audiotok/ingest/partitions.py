"""Cut a stream of records into partitions: slices of the corpus that are small enough to process in memory.

A record is one use of a piece of audio, and several records may be spans of one recording. Wherever possible, the
records of one recording stay in one partition, so that the recording is downloaded and decoded once.

The "costs" of a record are what it adds to each of the five sizes that limit a partition: the number of records, the
bytes of the records themselves, the bytes of audio on S3, the bytes of all audio, and the number of recordings.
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
    The batches also need the columns `path` and `size`, which give each record's audio file and its bytes.
    """
    pending: list[pa.RecordBatch] = []  # the start of the current partition
    pending_costs = np.zeros(_COST_COUNT)
    growth = min(2**earlier_partitions, MAX_RECORDS)  # the current partition's limits, as a multiple of the first's
    previous_recording_id = -1
    for batch in batches:
        recording_ids = batch["first"].to_numpy()
        starts_recording = recording_ids != np.append(previous_recording_id, recording_ids[:-1])
        previous_recording_id = recording_ids[-1]
        costs = _record_costs(batch, starts_recording)

        while (end := _find_partition_end(pending_costs, costs, growth, max_remote_bytes)) is not None:
            yield pa.Table.from_batches([*pending, batch[:end]])
            # The remaining records of the batch start the next partition, which may be twice as large.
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
    """Return what each record adds to a partition, with shape [5, records]. A file counts at its first record.

    `starts_recording` is true for the first record of each file. `batch` has that file's `path` and `size` in bytes.
    """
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

    `pending_costs`, of shape [5], is the size of the partition so far. `costs`, of shape [5, records], is what each
    further record would add. `growth` multiplies the limits of the first partition, to give the limits of this one.

    A full partition ends where the next recording starts. It ends inside a recording only at twice the maximum size.
    """
    # This is the partition's size before each record is added, with shape [5, records].
    size_before = pending_costs[:, None] + np.cumsum(costs, axis=1) - costs
    record_limit = min(FIRST_RECORDS * growth, MAX_RECORDS)
    audio_limit = min(FIRST_AUDIO_BYTES * growth, MAX_AUDIO_BYTES)

    has_enough_records = (size_before[_RECORDS] >= record_limit) | (size_before[_TABLE_BYTES] >= MAX_TABLE_BYTES)
    has_enough_audio = (size_before[_AUDIO_BYTES] >= audio_limit) & (size_before[_RECORDINGS] >= MIN_RECORDINGS)
    exceeds_remote_limit = size_before[_REMOTE_BYTES] + costs[_REMOTE_BYTES] > max_remote_bytes
    has_remote_file = size_before[_REMOTE_BYTES] > 0  # The first file on S3 is always accepted, however large it is.
    is_full = has_enough_records | has_enough_audio | (exceeds_remote_limit & has_remote_file)
    is_twice_full = (size_before[_RECORDS] >= 2 * MAX_RECORDS) | (size_before[_TABLE_BYTES] >= 2 * MAX_TABLE_BYTES)
    starts_recording = costs[_RECORDINGS] > 0

    possible_ends = np.flatnonzero((is_full & starts_recording) | is_twice_full)
    return int(possible_ends[0]) if len(possible_ends) else None
