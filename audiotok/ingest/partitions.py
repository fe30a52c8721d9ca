"""Cut a stream of records into partitions of bounded size, between recordings wherever it can."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

PARTITIONS_IN_FLIGHT = (
    3  # partitions: one is probed while one is in the models, and a third keeps every worker fed between them
)
# The first are small, so that the models start soon. Each later one may be twice the last.
FIRST_RECORDS, MAX_RECORDS = 4096, 32_768
FIRST_AUDIO_BYTES, MAX_AUDIO_BYTES = 512 << 20, 4 << 30
MIN_RECORDINGS = 256  # however long they are, so that they can be shared among many workers
MAX_TABLE_BYTES = 16 << 20  # of the records themselves, which long captions swell


def cut_into_partitions(
    batches: Iterable[pa.RecordBatch], most_remote_bytes: float, earlier: int = 0
) -> Iterator[pa.Table]:
    """Records of one file must be neighbours, and share a `first`. Only twice a limit cuts between them.

    `earlier` is how many partitions the run has had.
    """
    held: list[pa.RecordBatch] = []
    totals = np.zeros(5)  # records, table bytes, remote bytes, audio bytes, recordings
    last_first, growth = -1, min(2**earlier, MAX_RECORDS)
    for batch in batches:
        firsts = batch["first"].to_numpy()
        is_new = firsts != np.append(last_first, firsts[:-1])
        last_first = firsts[-1]
        audio_bytes = batch["size"].fill_null(0).to_numpy() * is_new
        is_remote = np.asarray(pc.starts_with(batch["path"], "s3://").fill_null(False))
        ones = np.ones(len(batch))
        costs = np.stack([ones, ones * batch.nbytes / len(batch), audio_bytes * is_remote, audio_bytes, is_new])
        while True:
            records, table, remote, audio, recordings = (
                totals[:, None] + np.cumsum(costs, axis=1) - costs
            )  # before each
            full = (records >= min(FIRST_RECORDS * growth, MAX_RECORDS)) | (table >= MAX_TABLE_BYTES)
            full |= (remote + costs[2] > most_remote_bytes) & (remote > 0)
            full |= (audio >= min(FIRST_AUDIO_BYTES * growth, MAX_AUDIO_BYTES)) & (recordings >= MIN_RECORDINGS)
            ends = np.flatnonzero((full & is_new) | (records >= 2 * MAX_RECORDS) | (table >= 2 * MAX_TABLE_BYTES))
            if not len(ends):
                break
            yield pa.Table.from_batches([*held, batch[: ends[0]]])
            batch, costs, is_new = batch[ends[0] :], costs[:, ends[0] :], is_new[ends[0] :]
            held, totals, growth = [], np.zeros(5), min(2 * growth, MAX_RECORDS)
        held.append(batch)
        totals += costs.sum(axis=1)
    if held:
        yield pa.Table.from_batches(held)
