"""Group the unnamed clips of each cut recording by voice, and name the groups.

A *record* is one clip. Its `verdict` is null while it is accepted, and its `content` is the hash of its audio. A clip
that was cut from a recording has that recording's `position` in the corpus, and the recording's hash as `cut_from`.
"""

import json
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audiotok.io.digests import digest_of
from audiotok.io.scratch_tables import with_columns
from audiotok.runtime.stage_runner import StageRunner
from audiotok.stages.speaker_stages import EMBEDDING_FIELD
from audiotok.steps.cut.clip_speakers import CUT_FROM
from audiotok.steps.speakers.names import name_of_group
from audiotok.steps.speakers.speaker_group import SpeakerGroup


def clips_to_group(records: pa.Table) -> pa.ChunkedArray:
    """Return a mask of the unnamed clips of each recording that still has an accepted one.

    That includes the clips that a filter or an edit has since rejected or named, so that the others keep their names.
    """
    if CUT_FROM not in records.column_names:
        return pa.chunked_array([pa.repeat(False, len(records))])
    is_unnamed_cut_clip = records[CUT_FROM].is_valid()
    is_accepted = pc.and_(is_unnamed_cut_clip, records["verdict"].is_null())
    is_in_kept_recording = pc.is_in(records["position"], records["position"].filter(is_accepted).unique())
    return pc.and_(is_unnamed_cut_clip, is_in_kept_recording)


def name_groups(records: pa.Table, group: SpeakerGroup, runner: StageRunner) -> dict[int, str]:
    """Return each clip's group name by row, for those of the `clips_to_group` that have a stored embedding."""
    stored = runner.find(group.embed, records["content"])
    has_embedding = pc.and_(stored["shard"].is_valid(), stored["reason"].is_null())
    rows = np.flatnonzero(pc.and_(clips_to_group(records), has_embedding))
    rows_by_position = defaultdict(list)
    for row, position in zip(rows.tolist(), records["position"].take(rows).to_pylist(), strict=True):
        rows_by_position[position].append(row)
    recordings = list(rows_by_position.values())  # Each is the rows of one recording's clips.

    keys = pa.array([digest_of(records["content"].take(rows).to_pylist()) for rows in recordings], pa.string())
    inputs = pa.table({"key": keys, "wanted": pa.repeat(True, len(keys)), "seconds": pa.nulls(len(keys), pa.float64())})
    # The embeddings are read only for the recordings whose groups are not stored.
    _, is_missing = runner.find_missing(group.group_voices, inputs, group.recompute)
    embeddings = []
    for clip_rows, needs_embeddings in zip(recordings, is_missing.to_pylist(), strict=True):
        arrays = runner.read_arrays(group.embed, stored.take(clip_rows), EMBEDDING_FIELD) if needs_embeddings else []
        embeddings.append([array.tobytes() for array in arrays])
    inputs = with_columns(inputs, {"clip_embeddings": pa.array(embeddings, pa.list_(pa.binary()))})
    results, _ = runner.get_or_compute(group.group_voices, inputs, group.recompute)

    name_by_row = {}
    for clip_rows, numbers in zip(recordings, results["groups"].to_pylist(), strict=True):
        recording_content = records[CUT_FROM][clip_rows[0]].as_py()
        for row, number in zip(clip_rows, json.loads(numbers), strict=True):
            name_by_row[row] = name_of_group(recording_content, number)
    return name_by_row
