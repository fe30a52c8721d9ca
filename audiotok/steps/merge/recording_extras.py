"""Write the table of clips for a corpus in which long recordings were cut into clips.

The `extras` column holds the other columns of the user's table as JSON, and all clips of a recording have the same
value. If that value is long, earlier steps save memory by keeping it only on the recording's first record, and leaving
it null on the others. This module fills in those nulls while the table is written.

The table `records` has a row for each clip, accepted or not. `position` is the clip's place in the corpus, and the
column `RECORDING_POSITION` is the place of its recording. A scratch table is a temporary Parquet file.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa

from audiotok.io.database import Database, sql_identifier
from audiotok.io.scratch_tables import OrderedTable

# This column identifies a clip's recording. Its name has a space, so that no stage's column can have the same name.
RECORDING_POSITION = "recording position"
GROUP_BYTES = 8 << 20  # the approximate limit on the `extras` in one written row group
_FETCH_ROWS = 64  # few, because each row may be very long


def write_cut_clips(db: Database, clips_sql: str, scratch: str) -> OrderedTable:
    """Write the clips that `clips_sql` selects from `records` to a scratch table, with all `extras` filled in."""
    null_count = db.value("SELECT count(*) - count(extras) FROM records")
    if not null_count:
        return db.to_ordered_parquet(clips_sql, scratch)

    recording = sql_identifier(RECORDING_POSITION)
    # `shared_extras` has the one stored copy of `extras` for each recording whose other records have null.
    db.create(
        "shared_extras",
        f"""
        SELECT {recording}, extras
        FROM records
        WHERE extras IS NOT NULL AND {recording} IN (SELECT {recording} FROM records WHERE extras IS NULL)""",
    )
    clips_with_recording = f"FROM ({clips_sql}) JOIN (SELECT position, {recording} FROM records) USING (position)"
    fill_in = partial(_fill_in_extras, recording_extras=_stream_shared_extras(db))
    # The clips are sorted by `position`, and their batches pass through `fill_in` before they are written.
    return db.to_ordered_parquet(clips_with_recording, scratch, fill_in, dropped_columns=[RECORDING_POSITION])


def _stream_shared_extras(db: Database) -> Iterator[tuple[int, str]]:
    """Yield (recording position, extras) for each row of the table `shared_extras`, in order of recording."""
    query = f"FROM shared_extras ORDER BY {sql_identifier(RECORDING_POSITION)}"
    for batch in db.batches(query, _FETCH_ROWS):
        yield from zip(batch[RECORDING_POSITION].to_pylist(), batch["extras"].to_pylist(), strict=True)


def _fill_in_extras(
    batches: Iterable[pa.RecordBatch], recording_extras: Iterator[tuple[int, str]]
) -> Iterator[pa.RecordBatch]:
    """Yield the clips with each null `extras` replaced by its recording's, in batches of about `GROUP_BYTES` at most.

    The clips and the (recording position, extras) pairs are both in order of recording, so each is read only once.
    """
    current_recording = -1
    current_extras = ""
    for batch in batches:
        recording_positions = batch[RECORDING_POSITION].to_pylist()
        clips = batch.drop_columns([RECORDING_POSITION])
        extras_index = clips.schema.get_field_index("extras")
        pending_extras: list[str] = []  # the `extras` of the rows that have not been yielded yet
        pending_bytes = 0
        for row, stored_extras in enumerate(clips["extras"]):
            if not stored_extras.is_valid:
                # Advance the iterator to this clip's recording.
                while current_recording < recording_positions[row]:
                    current_recording, current_extras = next(recording_extras)
            extras = stored_extras.as_py() or current_extras
            pending_extras.append(extras)
            pending_bytes += len(extras)
            end = row + 1
            if pending_bytes >= GROUP_BYTES or end == len(clips):
                pending_clips = clips[end - len(pending_extras) : end]
                yield pending_clips.set_column(extras_index, "extras", pa.array(pending_extras, pa.string()))
                pending_extras = []
                pending_bytes = 0
