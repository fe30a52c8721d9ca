"""Merge the rows that name the same audio into one clip, in SQL.

The input is the table `records`, in which `position` is a row's place in the corpus, `id` names its clip, and `verdict`
is null unless the row was rejected. A merged clip has the captions of all its rows in order, and takes everything else
from its first row. A caption that an earlier row already gave is not repeated.

`merge_rows` leaves these tables and views in the database for its caller:

- `split_conflicts`: the `position` and `verdict` of each row that is rejected for naming a second split for its clip.
- `accepted`: the clip records that are not rejected.
- `repeated_captions`: the `position` of each row that repeats a caption, and those captions as `given_before`.
- `clips`: one row per clip.

`multi_row_clips` has the `id` of each clip that several rows name. A stage is a computation that runs on every clip,
and a `Column` describes one of its outputs. A record has up to three candidate splits: `held_split` from the recipe's
`held_out` rules, `split` from the user's table, and `hashed_split` from a hash.
"""

from audiotok.audio.audio_stats import AUDIO_STAT_TYPES
from audiotok.io.database import Database, sql_identifier
from audiotok.store.stage_columns import Column

_MULTI_ROW_CLIPS_SQL = "SELECT id, count(*) AS rows FROM records WHERE role = 'clip' GROUP BY id HAVING rows > 1"
_SPLIT_CONFLICTS_SQL = """
    SELECT
        position,
        {reason: 'malformed_row', detail: 'an earlier row puts this clip in ' || first_split, broken: true} AS verdict
    FROM records
    JOIN (
        SELECT id, arg_min(split, position) AS first_split
        FROM records SEMI JOIN multi_row_clips USING (id)
        GROUP BY id
    ) USING (id)
    WHERE records.verdict IS NULL AND split <> first_split"""
_ACCEPTED_SQL = "FROM records ANTI JOIN split_conflicts USING (position) WHERE role = 'clip' AND verdict IS NULL"
# `Database.create_in_parts` replaces `{part}` with a condition that selects some of the ids.
_REPEATED_CAPTIONS_SQL = """
    SELECT position, list(caption) AS given_before
    FROM (
        SELECT position, caption
        FROM (
            SELECT id, position, unnest(captions) AS caption
            FROM accepted SEMI JOIN multi_row_clips USING (id)
            WHERE {part}
        )
        QUALIFY position > min(position) OVER (PARTITION BY id, caption)
    )
    GROUP BY position"""
# A list of booleans that says which of a row's captions no earlier row of its clip gave.
_IS_NEW_CAPTION_SQL = """
    list_transform(
        captions, lambda caption: NOT coalesce(list_contains(repeated_captions.given_before, caption), false)
    )"""


def merge_rows(db: Database, stage_columns: list[Column]) -> None:
    """Create the view `clips` from the table `records`, and the other tables listed at the top of this file."""
    db.create("multi_row_clips", _MULTI_ROW_CLIPS_SQL)
    rows_to_merge = db.value("SELECT coalesce(sum(rows), 0)::BIGINT FROM multi_row_clips")
    db.create("split_conflicts", _SPLIT_CONFLICTS_SQL)
    db.view("accepted", _ACCEPTED_SQL)

    # Both dicts map a column's name in `clips` to its name in `records`.
    per_clip = _published_columns([column for column in stage_columns if not column.per_caption])
    per_caption = {"captions": "captions"}
    per_caption |= _published_columns([column for column in stage_columns if column.per_caption])
    # These two queries build lists, which DuckDB cannot spill to disk. So each runs on one part of the ids at a time.
    db.create_in_parts("repeated_captions", _REPEATED_CAPTIONS_SQL, rows_to_merge, "id")
    db.create_in_parts("merged", _merged_rows_sql(list(per_caption.values())), rows_to_merge, "id")
    db.view("clips", _clips_sql(per_clip, per_caption))


def _published_columns(stage_columns: list[Column]) -> dict[str, str]:
    """Map the name of each column that `clips` needs for these stage columns to its name in `records`.

    `clips` holds plain values itself. For a stage's arrays it holds one `STAGE_at` column, with their shard and row.
    """
    scalar_columns = {column.name: column.in_records for column in stage_columns if not column.is_array}
    location_columns = {f"{column.stage}_at": f"{column.stage}_at" for column in stage_columns if column.is_array}
    return scalar_columns | location_columns


def _merged_rows_sql(list_columns: list[str]) -> str:
    """Return a query with one row for each clip that has several rows: its first position, its split and its lists.

    Each of `list_columns` holds one value per caption. The rows' lists are concatenated, without repeated captions.
    """
    # From the inside out: `list_where` keeps a row's values for its new captions, `list` collects the clip's rows in
    # order, and `flatten` joins them. For example, the captions [a, b] and [b, c] give [a, b, c].
    concatenated = [
        f"flatten(list(list_where({column}, {_IS_NEW_CAPTION_SQL}) ORDER BY position)) AS {column}"
        for column in list_columns
    ]
    return f"""
        SELECT
            id,
            min(position) AS position,
            coalesce(arg_min(held_split, position), arg_min(split, position)) AS split,
            {", ".join(concatenated)}
        FROM accepted
        SEMI JOIN multi_row_clips USING (id)
        LEFT JOIN repeated_captions USING (position)
        WHERE {{part}}
        GROUP BY id"""


def _clips_sql(per_clip: dict[str, str], per_caption: dict[str, str]) -> str:
    """Return the query for the view `clips`. Each argument maps names in `clips` to names in `records`.

    A clip's split is the split that `held_out` gives it, or else the split that its row names, or else `hashed_split`.
    In the query, `first` is the clip's first accepted row. `merged` is the table from `_merged_rows_sql`, which has a
    row only for a clip with several rows. `soundprint` is the clip's acoustic fingerprint.
    """
    columns = list(AUDIO_STAT_TYPES)
    for name, name_in_records in per_clip.items():
        columns.append(f"first.{name_in_records} AS {sql_identifier(name)}")
    for name, name_in_records in per_caption.items():
        columns.append(f"coalesce(merged.{name_in_records}, first.{name_in_records}) AS {sql_identifier(name)}")
    # A clip's later rows are removed before the join, which would otherwise copy all its captions to each of its rows.
    first_rows = "FROM accepted ANTI JOIN merged ON accepted.id = merged.id AND accepted.position <> merged.position"
    return f"""
        SELECT
            position, first.id, source, row, first.audio AS name, path AS audio, cell, start_s, end_s, speaker,
            group_name AS "group",
            coalesce(merged.split, held_split, first.split, hashed_split) AS split,
            extras, content, {", ".join(columns)}, soundprint
        FROM ({first_rows}) AS first
        LEFT JOIN merged USING (position)"""
