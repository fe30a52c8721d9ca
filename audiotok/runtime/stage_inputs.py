"""Work on a table of a stage's inputs: make the keys of their results, and split the rows into batches.

Each row is one input, usually a clip. `path` is the clip's file and `size` is that file's size in bytes. `cell` is set
if the audio is stored inside that file, as a member of an archive or a cell of a table. A recording is one piece of
encoded audio (a file or a cell), and several clips may be spans of one recording.

Terms:

- A stage computes one result for each clip or caption, such as a clip's tokens.
- A result's key is the hash under which the result is stored.
- The column `content` is a hash that identifies the clip's audio, `seconds` is the clip's length, and `gain_db` is the
  gain to apply to it, or null.
- A job runs one stage on one batch, in a worker process.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from audiotok.io.archives import COMPRESSED_TAR_PATTERN
from audiotok.io.database import select_in_memory
from audiotok.stages.base import Stage

MIN_BATCH_SIZE = 32
MAX_BATCH_SIZE = 1024
MODEL_BATCH_SECONDS = 60  # For a model, this much audio is worth a job even if it is fewer than MIN_BATCH_SIZE clips.
MIN_BATCH_BYTES = 4 << 20
MAX_BATCH_BYTES = 256 << 20
# A GPU is idle between two jobs, so its batches are large and even.
GPU_BATCH_SIZE = 4096
GPU_BATCH_SECONDS = 20_000
GPU_BATCH_CACHE_FRACTION = 0.25  # the most of the decoded-audio cache that one GPU batch should fill

# These are the usual sizes of one second of speech at 16 kHz.
LOSSLESS_BYTES_PER_SECOND = {".wav": 32_000, ".flac": 16_000}
LOSSY_BYTES_PER_SECOND = 8000
ARRAY_BYTES_PER_SECOND = 4000  # a high guess for another stage's arrays, which a job holds in memory all at once
BYTES_PER_SAMPLE = 4  # decoded audio is float32

MIN_RECORDING_PART_SECONDS = 120  # a shorter part is not worth decoding the whole recording again
_KEY_COLUMNS = ("content", "gain_db", "caption", "captions", "row_language", "reference_content")
# This hashes the audio's hash together with its gain. A null gain makes the md5 null, which leaves plain `content`.
_CONTENT_WITH_GAIN_SQL = "coalesce(md5(content || printf(' at %.2f dB', gain_db)), content)"


def key_sql(stage: Stage[Any], content: str = "content") -> str:
    """Return an SQL expression for the key of a result, made from everything that the stage reads.

    `content` is the SQL expression for the hash of the audio. A stage that reads only audio uses that as its key.
    Any other stage gets an expression such as `md5(content || caption)`. A row's language, and the hash of the audio
    that it is compared with, count as part of its audio.
    """
    if stage.depends_on("row_language"):  # A null language makes the md5 null, which leaves the key as it was.
        content = f"coalesce(md5({content} || ' in ' || row_language), {content})"
    if stage.depends_on("reference"):
        content = f"coalesce(md5({content} || ' like ' || reference_content), {content})"
    expressions = []
    if stage.depends_on("audio"):
        expressions.append(content)
    if stage.depends_on("caption"):
        expressions.append("caption")
    if stage.depends_on("captions"):
        expressions.append("to_json(captions)")
    if expressions == [content]:
        return content
    return f"md5({' || '.join(expressions)})"


def result_keys(stage: Stage[Any], inputs: pa.Table) -> pa.ChunkedArray:
    """Return the key of each input's result. The same audio at another gain gets another key."""
    content_sql = _CONTENT_WITH_GAIN_SQL if "gain_db" in inputs.column_names else "content"
    sql = key_sql(stage, content_sql)
    if sql == "content":
        return inputs["content"]
    key_columns = [name for name in _KEY_COLUMNS if name in inputs.column_names]
    return select_in_memory(sql, inputs.select(key_columns))[0]


def drop_duplicate_keys(inputs: pa.Table) -> pa.Table:
    """Return the first row of each key, in the original order."""
    key_ids = inputs["key"].combine_chunks().dictionary_encode().indices.to_numpy()
    _, first_rows = np.unique(key_ids, return_index=True)
    return inputs.take(first_rows)


def copy_rows(inputs: pa.Table, rows: slice) -> pa.Table:
    """Return a copy of some rows, to send to a worker. A plain slice would be pickled with its whole table."""
    return inputs.take(np.arange(rows.start, rows.stop))


def recording_ends(inputs: pa.Table) -> NDArray[np.int64]:
    """Return the row index just past each recording's last row. The spans of one recording must be adjacent.

    Batches end only at these rows, so that a recording is decoded once. A compressed tar counts as one recording.
    """
    # Each row's path and cell, joined into one string, identify its recording.
    locations = pc.binary_join_element_wise(inputs["path"], _seekable_cells(inputs), "\0", null_handling="replace")
    differs_from_next = pc.not_equal(locations[1:], locations[:-1])
    return np.append(np.flatnonzero(differs_from_next) + 1, len(inputs))


def _seekable_cells(inputs: pa.Table) -> pa.ChunkedArray:
    """Return the `cell` column, with null for the members of a compressed tar, which can be read only in order."""
    if inputs["cell"].null_count == len(inputs):
        return inputs["cell"]
    is_in_compressed_tar = pc.match_substring_regex(inputs["path"], COMPRESSED_TAR_PATTERN, ignore_case=True)
    return pc.if_else(is_in_compressed_tar, None, inputs["cell"])


def estimate_seconds(inputs: pa.Table) -> NDArray[np.float64]:
    """Estimate each row's length without decoding it: an equal share of its file, at the format's usual bit rate."""
    paths = inputs["path"].combine_chunks().fill_null("").dictionary_encode()
    file_of_row = paths.indices.to_numpy()
    rows_per_file = np.bincount(file_of_row)

    bytes_per_second = np.full(len(paths.dictionary), LOSSY_BYTES_PER_SECOND)  # one value for each file
    for suffix, usual_rate in LOSSLESS_BYTES_PER_SECOND.items():
        has_suffix = np.asarray(pc.ends_with(paths.dictionary, suffix, ignore_case=True))
        bytes_per_second[has_suffix] = usual_rate

    file_bytes = inputs["size"].fill_null(0).to_numpy()
    divisor_of_file = bytes_per_second * rows_per_file  # this turns a file's bytes into the seconds of one of its rows
    return np.asarray(file_bytes / divisor_of_file[file_of_row])


def cpu_batches(stage: Stage[Any], inputs: pa.Table, workers: int) -> Iterator[slice]:
    """Yield the rows of each batch for a stage that runs on CPUs. `workers` is the number of CPU workers.

    A batch is limited by both its rows and its bytes. Batches shrink towards the end of the inputs, so that the
    workers finish at about the same time.
    """
    row_count = len(inputs)
    min_rows = min(MIN_BATCH_SIZE, math.ceil(row_count / workers))
    if "audio" not in stage.reads and not stage.has_model:
        min_rows = MAX_BATCH_SIZE  # each input costs very little
    mean_seconds = pc.mean(inputs["seconds"]).as_py()
    if "audio" in stage.reads and stage.has_model and mean_seconds:
        min_rows = min(min_rows, math.ceil(MODEL_BATCH_SECONDS / mean_seconds))
    # A unit is a run of rows that must stay in one batch, such as the clips of one recording.
    unit_ends, unit_bytes = _indivisible_units(stage, inputs, workers)
    cumulative_bytes = np.cumsum(unit_bytes)

    start_row = 0
    start_bytes = 0
    while start_row < row_count:
        # Aim at half of one worker's share of what is left.
        row_share = (row_count - start_row) // (2 * workers)
        byte_share = (cumulative_bytes[-1] - start_bytes) // (2 * workers)
        target_rows = max(min_rows, min(row_share, MAX_BATCH_SIZE))
        target_bytes = max(MIN_BATCH_BYTES, min(byte_share, MAX_BATCH_BYTES))

        # The batch ends with the first unit that reaches either target.
        last_unit_by_rows = int(unit_ends.searchsorted(start_row + target_rows))
        last_unit_by_bytes = int(cumulative_bytes.searchsorted(start_bytes + target_bytes))
        last_unit = min(last_unit_by_rows, last_unit_by_bytes, len(unit_ends) - 1)
        end_row = int(unit_ends[last_unit])
        yield slice(start_row, end_row)
        start_row = end_row
        start_bytes = int(cumulative_bytes[last_unit])


def _indivisible_units(
    stage: Stage[Any], inputs: pa.Table, workers: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Group the rows into units that must stay in one batch. Return each unit's end row and its size in bytes.

    A unit is a recording if the stage reads audio, and otherwise a single row. For a stage with a model, a long
    recording may be several units. A size of 0 means that the unit does not count towards a batch's limit on bytes.
    """
    if "audio" in stage.reads:
        ends = recording_ends(inputs)
        is_whole_file = _seekable_cells(inputs).is_null()
        row_sizes = np.where(is_whole_file, inputs["size"], 0)  # the size of a single cell is not known
        sizes = row_sizes[ends - 1]  # each recording's size is taken from its last row
        if stage.has_model and workers > 1:
            return _split_long_recordings(inputs, ends, sizes, workers)
        return ends, sizes

    ends = np.arange(1, len(inputs) + 1)
    if stage.has_model:
        return ends, np.zeros(len(inputs), np.int64)
    # A stage with neither audio nor a model may read another stage's arrays, whose size follows the clip's length.
    array_bytes = inputs["seconds"].fill_null(0).to_numpy() * ARRAY_BYTES_PER_SECOND
    return ends, array_bytes.astype(np.int64)


def _split_long_recordings(
    inputs: pa.Table, ends: NDArray[np.int64], sizes: NDArray[np.int64], workers: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Split the clips of each long recording into parts, and return the end row and byte size of every part.

    On a CPU a model costs far more than decoding, so it pays to let several workers decode the same recording.
    `ends` and `sizes` have each recording's end row and byte size. For example, a recording with 10 clips that ends at
    row 10, split into three parts, gives the end rows 4, 7 and 10.
    """
    clip_counts = np.diff(ends, prepend=0)
    starts = ends - clip_counts
    clip_seconds = inputs["seconds"].fill_null(0).to_numpy()
    recording_seconds = np.add.reduceat(clip_seconds, starts)  # the sum over each recording's clips
    max_parts = np.minimum(clip_counts, 2 * workers)
    part_counts = np.minimum(recording_seconds // MIN_RECORDING_PART_SECONDS, max_parts).astype(np.int64).clip(min=1)

    # The arrays below have one value for each part.
    recording_of_part = np.repeat(np.arange(len(ends)), part_counts)
    last_part_of_recording = np.cumsum(part_counts)[recording_of_part] - 1
    later_parts = last_part_of_recording - np.arange(len(recording_of_part))  # how many follow in the same recording
    clips_in_later_parts = clip_counts[recording_of_part] * later_parts // part_counts[recording_of_part]
    part_ends = ends[recording_of_part] - clips_in_later_parts
    # A part of a split recording gets the largest size, so that it ends its batch.
    part_sizes = np.where(part_counts > 1, MAX_BATCH_BYTES, sizes)[recording_of_part]
    return part_ends, part_sizes


def gpu_batches(stage: Stage[Any], inputs: pa.Table, gpu_count: int, audio_cache_bytes: int) -> Iterator[slice]:
    """Yield the rows of each batch for a stage that runs on GPUs. Every GPU gets the same number of even batches.

    A batch is limited by its rows, by its seconds of audio, and by the share of the decoded-audio cache that it fills.
    `audio_cache_bytes` is the size of that cache, or 0 if there is none.
    """
    max_batch_seconds: float = GPU_BATCH_SECONDS
    if audio_cache_bytes and stage.want:  # `want` is set if the stage reads decoded audio
        bytes_per_second = BYTES_PER_SAMPLE * stage.want.rate_hz
        max_batch_seconds = min(max_batch_seconds, audio_cache_bytes * GPU_BATCH_CACHE_FRACTION / bytes_per_second)

    seconds = inputs["seconds"].fill_null(0).to_numpy().clip(max=stage.max_seconds)
    batch_fractions = np.maximum(seconds / max_batch_seconds, 1 / GPU_BATCH_SIZE)  # how much of a batch each row fills
    batches_per_gpu = math.ceil(batch_fractions.sum() / gpu_count)
    batch_count = gpu_count * batches_per_gpu
    ends = recording_ends(inputs) if "audio" in stage.reads else np.arange(1, len(inputs) + 1)
    return split_evenly(batch_fractions, ends, batch_count)


def split_evenly(weights: NDArray[np.float64], allowed_ends: NDArray[np.int64], max_parts: int) -> Iterator[slice]:
    """Split rows into at most `max_parts` slices of about equal total weight. Each ends at one of `allowed_ends`."""
    # At each allowed end, the fraction of the total weight so far decides the part. Split where the part changes.
    weight_fraction = np.cumsum(weights)[allowed_ends - 1] / weights.sum()
    part_numbers = np.ceil(weight_fraction * max_parts - 1e-6)  # the margin absorbs rounding errors
    boundaries = allowed_ends[np.flatnonzero(np.diff(part_numbers))].tolist()
    return (slice(start, end) for start, end in pairwise([0, *boundaries, len(weights)]))
