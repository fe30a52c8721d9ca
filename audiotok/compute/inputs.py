"""A stage's inputs as a table: their keys, and the batches that they go to the workers in."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audiotok.io.archives import COMPRESSED_TAR
from audiotok.io.database import select
from audiotok.stages.base import Stage

# Batches shrink towards a partition's end, so that no worker ends alone.
SMALL_BATCH, LARGE_BATCH = 32, 1024
SMALL_BATCH_BYTES, LARGE_BATCH_BYTES = 4 << 20, 256 << 20
STORED_BYTES_A_SECOND = 4000  # a generous guess for another stage's arrays, which a job holds all at once


def key_sql(stage: Stage[Any]) -> str:
    """The key of a result, from a record's `content` and one `caption`."""
    if not stage.depends_on("caption"):
        return "content"
    return "md5(content || caption)" if stage.depends_on("audio") else "md5(caption)"


def keys_of(stage: Stage[Any], inputs: pa.Table) -> pa.ChunkedArray:
    if not stage.depends_on("caption"):
        return inputs["content"]
    return select(key_sql(stage), inputs.select(["content", "caption"]))[0]


def first_of_each(inputs: pa.Table) -> pa.Table:
    """One row for each key, in their order."""
    codes = inputs["key"].combine_chunks().dictionary_encode().indices.to_numpy()
    return inputs.take(np.unique(codes, return_index=True)[1])


def batches(stage: Stage[Any], inputs: pa.Table, workers: int) -> Iterator[pa.Table]:
    """A recording's spans are neighbours, and stay in one batch, so that it is decoded once. So does a gzipped tar."""
    count = len(inputs)
    least = min(SMALL_BATCH, math.ceil(count / workers))
    ends, sizes = np.arange(1, count + 1), np.zeros(count, np.int64)  # of each recording
    if "audio" in stage.reads:
        in_order = pc.match_substring_regex(inputs["path"], COMPRESSED_TAR, ignore_case=True)
        cells = pc.if_else(in_order, None, inputs["cell"])
        places = pc.binary_join_element_wise(inputs["path"], cells, "\0", null_handling="replace")
        ends = np.append(np.flatnonzero(pc.not_equal(places[1:], places[:-1])) + 1, count)
        sizes = np.where(cells.is_null(), inputs["size"], 0)[ends - 1]
    elif not stage.has_model:
        least = LARGE_BATCH
        sizes = (inputs["seconds"].fill_null(0).to_numpy() * STORED_BYTES_A_SECOND).astype(np.int64)
    bytes_to = np.cumsum(sizes)
    start = start_bytes = 0
    while start < count:
        enough = max(least, min((count - start) // (2 * workers), LARGE_BATCH))
        enough_bytes = max(SMALL_BATCH_BYTES, min((bytes_to[-1] - start_bytes) // (2 * workers), LARGE_BATCH_BYTES))
        by_count, by_bytes = ends.searchsorted(start + enough), bytes_to.searchsorted(start_bytes + enough_bytes)
        last = min(int(by_count), int(by_bytes), len(ends) - 1)
        yield inputs.take(np.arange(start, ends[last]))  # a slice would be pickled with all of its table
        start, start_bytes = int(ends[last]), int(bytes_to[last])
