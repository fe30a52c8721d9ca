"""Give clips the speakers that a step has found for them. A speaker that a clip already has always wins."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

# The cut step adds this column. It has the hash of the recording's audio for each accepted clip with no speaker.
CUT_FROM = "cut_from"


def fill_in_speakers(
    records: pa.Table, speakers: pa.Array | pa.ChunkedArray, split_by_speaker: Collection[str]
) -> dict[str, pa.ChunkedArray]:
    """Return the records' new `speaker` and `group_name` columns.

    In the sources that `split_by_speaker` names, the speaker is also the group, whose clips all go to one split.
    """
    speakers = pc.coalesce(records["speaker"], speakers)
    is_split_by_speaker = pc.is_in(records["source"], pa.array(split_by_speaker, pa.string()))
    group_names = pc.coalesce(records["group_name"], pc.if_else(is_split_by_speaker, speakers, None))
    return {"speaker": speakers, "group_name": group_names}
