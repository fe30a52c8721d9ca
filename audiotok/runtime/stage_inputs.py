"""A stage's inputs as a table: their keys, and the batches that they go to the workers in."""

import math
from collections.abc import Iterator
from itertools import pairwise, starmap
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from audiotok.io.archives import COMPRESSED_TAR_PATTERN
from audiotok.io.database import select_in_memory
from audiotok.stages.base import InputKind, Stage

# Batches shrink towards a partition's end, so that no worker ends alone.
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 32, 1024
MIN_BATCH_BYTES, MAX_BATCH_BYTES = 4 << 20, 256 << 20
GPU_BATCH_SIZE, GPU_BATCH_SECONDS = (
    4096,
    20_000,
)  # a card stands idle between two jobs, so its batches are large and even
LOSSLESS_BYTES_PER_SECOND, LOSSY_BYTES_PER_SECOND = {".wav": 32_000, ".flac": 16_000}, 8000  # of speech at 16 kHz
ARRAY_BYTES_PER_SECOND = 4000  # a generous guess for another stage's arrays, which a job holds all at once
MIN_RECORDING_PART_SECONDS = 120  # the least of a recording that is worth decoding all of it again for
_IN_KEYS = ("content", "gain_db", "caption", "captions")


def key_sql(stage: Stage[Any], content: str = "content") -> str:
    """The key of a result, from a record's content, and its `captions` or one `caption`."""
    parts = {"audio": content, "caption": "caption", "captions": "to_json(captions)"}
    used = [part for read, part in parts.items() if stage.depends_on(cast(InputKind, read))]
    return content if used == [content] else f"md5({' || '.join(used)})"


def result_keys(stage: Stage[Any], inputs: pa.Table) -> pa.ChunkedArray:
    """The same audio at another gain is other content."""
    heard = "coalesce(md5(content || printf(' at %.2f dB', gain_db)), content)"
    if (key := key_sql(stage, heard if "gain_db" in inputs.column_names else "content")) == "content":
        return inputs["content"]
    return select_in_memory(key, inputs.select([it for it in _IN_KEYS if it in inputs.column_names]))[0]


def drop_duplicate_keys(inputs: pa.Table) -> pa.Table:
    """One row for each key, in their order."""
    codes = inputs["key"].combine_chunks().dictionary_encode().indices.to_numpy()
    return inputs.take(np.unique(codes, return_index=True)[1])


def recording_ends(inputs: pa.Table) -> NDArray[np.int64]:
    """A recording's spans are neighbours, and stay together, so that it is decoded once. So does a gzipped tar."""
    places = pc.binary_join_element_wise(inputs["path"], _cells_apart(inputs), "\0", null_handling="replace")
    return np.append(np.flatnonzero(pc.not_equal(places[1:], places[:-1])) + 1, len(inputs))


def _cells_apart(inputs: pa.Table) -> pa.ChunkedArray:
    if inputs["cell"].null_count == len(inputs):
        return inputs["cell"]
    return pc.if_else(
        pc.match_substring_regex(inputs["path"], COMPRESSED_TAR_PATTERN, ignore_case=True), None, inputs["cell"]
    )


def estimate_seconds(inputs: pa.Table) -> NDArray[np.float64]:
    """Before any is decoded: each record's even share of its file, at the usual bit rate of such a file."""
    paths = inputs["path"].combine_chunks().fill_null("").dictionary_encode()
    bytes_a_second = np.full(len(paths.dictionary), LOSSY_BYTES_PER_SECOND)
    for suffix, usual in LOSSLESS_BYTES_PER_SECOND.items():
        bytes_a_second[np.asarray(pc.ends_with(paths.dictionary, suffix, ignore_case=True))] = usual
    files = paths.indices.to_numpy()
    return np.asarray(inputs["size"].fill_null(0).to_numpy() / (bytes_a_second * np.bincount(files))[files])


def cpu_batches(stage: Stage[Any], inputs: pa.Table, workers: int) -> Iterator[slice]:
    count = len(inputs)
    least = min(MIN_BATCH_SIZE, math.ceil(count / workers))
    ends, sizes = np.arange(1, count + 1), np.zeros(count, np.int64)  # of each recording
    if "audio" in stage.reads:
        ends = recording_ends(inputs)
        sizes = np.where(_cells_apart(inputs).is_null(), inputs["size"], 0)[ends - 1]
        if stage.has_model and workers > 1:
            ends, sizes = _shared_out(inputs, ends, sizes, workers)
    elif not stage.has_model:
        least = MAX_BATCH_SIZE
        sizes = (inputs["seconds"].fill_null(0).to_numpy() * ARRAY_BYTES_PER_SECOND).astype(np.int64)
    bytes_to = np.cumsum(sizes)
    start = start_bytes = 0
    while start < count:
        enough = max(least, min((count - start) // (2 * workers), MAX_BATCH_SIZE))
        share = (bytes_to[-1] - start_bytes) // (2 * workers)
        enough_bytes = max(MIN_BATCH_BYTES, min(share, MAX_BATCH_BYTES))
        by_count, by_bytes = ends.searchsorted(start + enough), bytes_to.searchsorted(start_bytes + enough_bytes)
        last = min(int(by_count), int(by_bytes), len(ends) - 1)
        yield slice(start, int(ends[last]))
        start, start_bytes = int(ends[last]), int(bytes_to[last])


def _shared_out(
    inputs: pa.Table, ends: NDArray[np.int64], sizes: NDArray[np.int64], workers: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """A model on CPU costs far more than decoding, so the clips of a long recording go to all workers, in parts."""
    counts = np.diff(ends, prepend=0)
    seconds = np.add.reduceat(inputs["seconds"].fill_null(0).to_numpy(), ends - counts)
    parts = (
        np.minimum(seconds // MIN_RECORDING_PART_SECONDS, np.minimum(counts, 2 * workers)).astype(np.int64).clip(min=1)
    )
    of = np.repeat(np.arange(len(ends)), parts)
    later = np.cumsum(parts)[of] - np.arange(len(of)) - 1  # parts of the same recording
    return ends[of] - counts[of] * later // parts[of], np.where(parts > 1, MAX_BATCH_BYTES, sizes)[of]


def gpu_batches(stage: Stage[Any], inputs: pa.Table, cards: int, room: int) -> Iterator[slice]:
    """`room` is that of the stash, of which a batch's audio should fill a quarter at most."""
    most_seconds = room / 4 / (4 * stage.want.rate_hz) if room and stage.want else math.inf
    seconds = inputs["seconds"].fill_null(0).to_numpy().clip(max=stage.max_seconds)
    loads = np.maximum(seconds / min(most_seconds, GPU_BATCH_SECONDS), 1 / GPU_BATCH_SIZE)
    ends = recording_ends(inputs) if "audio" in stage.reads else np.arange(1, len(inputs) + 1)
    return split_evenly(loads, ends, cards * math.ceil(loads.sum() / cards))


def split_evenly(loads: NDArray[np.float64], ends: NDArray[np.int64], count: int) -> Iterator[slice]:
    """Up to `count` runs of rows, which end only at `ends`."""
    parts = np.ceil(np.cumsum(loads)[ends - 1] / loads.sum() * count - 1e-6)
    return starmap(slice, pairwise([0, *ends[np.flatnonzero(np.diff(parts))].tolist(), len(loads)]))


def copy_rows(inputs: pa.Table, rows: slice) -> pa.Table:
    """For a job: a slice would be pickled with all of its table."""
    return inputs.take(np.arange(rows.start, rows.stop))
