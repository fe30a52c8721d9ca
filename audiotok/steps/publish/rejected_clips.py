"""Build a version's table of rejected clips, so that people can listen to them and see their scores.

The ledger says why each row was rejected. This table adds where the audio is, and what is known about it. It is not
compared when a run decides whether the dataset has changed, because it also has any results that earlier runs stored
for a clip before it was rejected.

The query reads the database of the staged (not yet published) version, in which `records` has every use of a clip.
"""

from audiotok.io.database import sql_identifier
from audiotok.store.stage_columns import Column


def rejected_clips_sql(stage_columns: list[Column]) -> str:
    """Return a query for the clips of which no row was accepted. Its columns have the names that `clips` has."""
    values = [
        f"{column.in_records} AS {sql_identifier(column.name)}" for column in stage_columns if not column.is_array
    ]
    token_locations = [f"{column.stage}_at" for column in stage_columns if column.field == "tokens" and column.is_array]
    columns = [
        "position, id, source, path AS audio, cell, start_s, end_s, speaker",
        "coalesce(held_split, split, hashed_split) AS split",
        "seconds, rms, captions",
        # A stage may have a column named `reason`, if a prefix or a plug-in's class gives it one.
        'verdict.reason AS "reject reason", verdict.detail AS "reject detail", verdict.broken AS "is broken"',
        *values,
        *token_locations,
    ]
    first_rows = """
        SELECT min(position) AS position
        FROM (SELECT id, position FROM records WHERE role = 'clip' AND verdict IS NOT NULL)
        ANTI JOIN clips USING (id)
        GROUP BY id"""
    return f"SELECT {', '.join(columns)} FROM records SEMI JOIN ({first_rows}) USING (position)"
