"""The edit step, which applies the user's edits to a partition, after the cut step and before the filters.

A *partition* is a slice of the corpus that fits in memory. It has one *record* for each use of a piece of audio. A
record's `verdict` says why it was rejected, and is null while it is accepted. The step adds these columns:

- `is_kept` is true if an edit keeps the clip, whatever the filters say.
- `has_edited_text` is true if an edit gave its caption.
- `edit_ids` lists the ids of the edits that apply to it: its own, its recording's, or both.

A *deferred verdict* is a rejection that ingest held back, because an edit may overrule it. This step settles it.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from attrs import evolve

from audiotok.ingest.edits.deferred_rejections import DEFERRED_VERDICT, edited_recordings, recording_ids
from audiotok.ingest.edits.read_edits import DROP, KEEP, Edit, Edits, canonical_id
from audiotok.io.scratch_tables import REJECTION_TYPE, with_columns
from audiotok.recipe.filters.clip_ids import recording_id
from audiotok.recipe.filters.filter_set import FilterSet
from audiotok.steps.probe.probe_records import ProbedPartition

DROPPED_BY_EDIT = "dropped_by_edit"
_EDIT_SCHEMA = pa.schema({**dict.fromkeys(Edit._fields, pa.string()), "ids": pa.list_(pa.string())})


@dataclass(frozen=True)
class EditConfig:
    """The edit step's part of a recipe."""

    edits: Edits
    ingest_filters: FilterSet  # They judged each record before its edit, and so must judge it again.
    split_by_speaker: Collection[str]  # the sources whose `group` is the speaker


def apply_edits(partition: ProbedPartition, config: EditConfig) -> ProbedPartition:
    """Return the partition with its clips' captions, speakers and verdicts as the edits make them."""
    own_columns = ["id", "role", "source", "captions", "speaker", "group_name", DEFERRED_VERDICT]
    records = partition.read([*own_columns, *config.ingest_filters.columns])
    edits = _edit_of_each_record(records, config.edits)
    is_kept = pc.equal(edits["action"], KEEP).fill_null(False)
    has_text = edits["text"].is_valid()

    # Only the edited texts become Python lists. `take` puts each in its record's row, and null in the other rows.
    texts = pa.array([[text] for text in edits["text"].drop_null().to_pylist()], records["captions"].type)
    edited_captions = texts.take(pa.array(np.cumsum(has_text) - 1, mask=~np.asarray(has_text)))
    is_split_by_speaker = pc.is_in(records["source"], pa.array(config.split_by_speaker, pa.string()))
    columns = {
        "captions": pc.coalesce(edited_captions, records["captions"]),
        "speaker": pc.coalesce(edits["speaker"], records["speaker"]),
        "group_name": pc.coalesce(pc.if_else(is_split_by_speaker, edits["speaker"], None), records["group_name"]),
        "is_kept": is_kept,
        "has_edited_text": has_text,
        "edit_ids": edits["ids"],
    }
    columns["verdict"] = _new_verdicts(with_columns(records, columns), edits, config.ingest_filters)
    return evolve(partition, files=partition.add_columns(pa.table(columns)), reused=False)


def _edit_of_each_record(records: pa.Table, edits: Edits) -> pa.Table:
    """Return a row of `_EDIT_SCHEMA` for each record, which is null if no edit applies to it."""
    may_be_edited = pc.is_in(recording_ids(records["id"]), edited_recordings(edits))
    rows = np.flatnonzero(pc.and_(may_be_edited, pc.equal(records["role"], "clip")))
    found = [_edit_of_clip(canonical_id(clip_id), edits) for clip_id in records["id"].take(rows).to_pylist()]
    indices = np.full(len(records), -1)
    indices[rows] = np.arange(len(rows))
    return pa.Table.from_pylist(found, _EDIT_SCHEMA).take(pa.array(indices, mask=indices < 0))


def _edit_of_clip(clip_id: str, edits: Edits) -> dict[str, Any]:
    """Combine a clip's own edit with its recording's, and return a row of `_EDIT_SCHEMA`. The clip's own fields win.

    If the recording's edit has a text, none of that edit is used, since the text would not fit the clip.
    """
    clip_edit = edits.by_id.get(clip_id, Edit())
    recording_edit = edits.by_id.get(recording_id(clip_id), Edit())
    ids = [clip_id] if any(clip_edit) else []
    if any(recording_edit) and not recording_edit.text:
        ids.append(recording_id(clip_id))
    else:
        recording_edit = Edit()
    return {
        "action": clip_edit.action or recording_edit.action,
        "text": clip_edit.text,
        "speaker": clip_edit.speaker or recording_edit.speaker,
        "ids": ids,
    }


def _new_verdicts(records: pa.Table, edits: pa.Table, ingest_filters: FilterSet) -> pa.ChunkedArray:
    """Return the verdicts of records that have their new captions and speakers."""
    is_changed = pc.or_(records["has_edited_text"], edits["speaker"].is_valid())
    is_judged_again = pc.and_not(is_changed, records["is_kept"])
    deferred = records[DEFERRED_VERDICT]
    # A deferred verdict that is `broken` always means an empty caption. The filters would not find that again, so
    # judging the record again must not clear that verdict unless the edit gave a text.
    lacks_caption = pc.and_not(pc.struct_field(deferred, "broken").fill_null(False), records["has_edited_text"])
    is_overruled = pc.or_(records["is_kept"], pc.and_not(is_judged_again, lacks_caption))
    verdicts = pc.coalesce(pc.if_else(is_overruled, None, deferred), records["verdict"])
    verdicts = ingest_filters.rejections(with_columns(records, {"verdict": verdicts}), pc.invert(is_judged_again))

    dropped = pa.scalar((DROPPED_BY_EDIT, "the edits file drops it", False), REJECTION_TYPE)
    return pc.if_else(pc.equal(edits["action"], DROP).fill_null(False), dropped, verdicts)
