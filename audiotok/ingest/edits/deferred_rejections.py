"""Put off the rejections that ingest would make, for the records that an edit may change.

Edits come before filters. But a clip's final id is known only after the probe and the cut step, which a rejected record
never reaches. So its rejection waits in the column `DEFERRED_VERDICT`, until the edit step decides whether it stands.

A record's `verdict` is its rejection, or null. A *span* is the `@START-END` at the end of a cut clip's id.
"""

import pyarrow as pa
import pyarrow.compute as pc

from audiotok.ingest.edits.read_edits import Edits
from audiotok.io.database import select_in_memory
from audiotok.io.scratch_tables import with_columns
from audiotok.recipe.filters.clip_ids import SPAN_SUFFIX, recording_id

DEFERRED_VERDICT = "deferred_verdict"
# These are the ids that a record may end up with. The last two are for records that would share an id.
_POSSIBLE_IDS_SQL = "id, source || '/' || folder || id[length(source) + 1:], id || '#' || row"


def recording_ids(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the ids without their spans, in Unicode's NFC form, which the edits' ids also have."""
    return pc.replace_substring_regex(pc.utf8_normalize(ids, "NFC"), SPAN_SUFFIX.pattern, "")


def edited_recordings(edits: Edits) -> pa.Array:
    """Return the id, without any span, of everything that the edits name."""
    return pa.array({recording_id(clip_id) for clip_id in edits.by_id}, pa.string())


def defer_rejections(records: pa.Table, edited: pa.Array) -> pa.Table:
    """Move the `verdict` of each record that an edit may name to `DEFERRED_VERDICT`, unless its row is unreadable.

    `edited` is the result of `edited_recordings`.
    """
    may_be_edited = pa.repeat(False, len(records))
    for ids in select_in_memory(_POSSIBLE_IDS_SQL, records).columns:
        may_be_edited = pc.or_(may_be_edited, pc.is_in(recording_ids(ids), edited))
    is_deferred = pc.and_(may_be_edited, records["reason"].is_null())
    verdicts = records["verdict"]
    columns = {
        DEFERRED_VERDICT: pc.if_else(is_deferred, verdicts, None),
        "verdict": pc.if_else(is_deferred, None, verdicts),
    }
    return with_columns(records, columns)
