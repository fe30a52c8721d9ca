"""Write the table of clips, and give each cut clip its recording's long columns on the way.

Until here, only a recording's first record holds them. The others have null for `extras`.
"""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from audiotok.io.database import Database, sql_identifier
from audiotok.io.scratch_tables import OrderedTable

RECORDING_POSITION = "recording position"  # no stage can give a column of this name
GROUP_BYTES = 8 << 20
_FETCHED_ROWS = 64


def write_cut_clips(db: Database, clips: str, scratch: str) -> OrderedTable:
    """`clips` is a query over the database's `records`."""
    recording = sql_identifier(RECORDING_POSITION)
    if not db.value("SELECT count(*) - count(extras) FROM records"):
        return db.to_ordered_parquet(clips, scratch)

    shared = f"""
        SELECT {recording}, extras FROM records
        WHERE extras IS NOT NULL AND {recording} IN (SELECT {recording} FROM records WHERE extras IS NULL)"""
    db.create("shared_extras", shared)
    in_order = db.batches(f"FROM shared_extras ORDER BY {recording}", _FETCHED_ROWS)
    extras = (pair for batch in in_order for pair in zip(*batch.to_pydict().values(), strict=True))
    keyed = f"FROM ({clips}) JOIN (SELECT position, {recording} FROM records) USING (position)"
    return db.to_ordered_parquet(
        keyed, scratch, lambda batches: _filled_in(batches, extras), dropped_columns=[RECORDING_POSITION]
    )


def _filled_in(batches: Iterable[pa.RecordBatch], extras: Iterator[tuple[int, str]]) -> Iterator[pa.RecordBatch]:
    """Both the clips and the `extras` come in the order of their recordings. Each batch is of bounded size."""
    current, shared = -1, ""
    for batch in batches:
        clips, start, size = batch.drop_columns([RECORDING_POSITION]), 0, 0
        texts: list[str] = []
        for end, (recording, own) in enumerate(
            zip(batch[RECORDING_POSITION].to_pylist(), clips["extras"], strict=True), 1
        ):
            while not own.is_valid and current < recording:
                current, shared = next(extras)
            texts.append(own.as_py() or shared)
            size += len(texts[-1])
            if size >= GROUP_BYTES or end == len(clips):
                column = clips.schema.get_field_index("extras")
                yield clips[start:end].set_column(column, "extras", pa.array(texts, pa.string()))
                start, size, texts = end, 0, []
