"""Collect the records and stage results of all partitions in one table, and compute totals over that table.

A partition is a slice of the corpus that fits in memory. A record is one use of some audio: a clip, or one side of a
vote. In SQL, the table is called `records`. Its `verdict` column holds the reason and detail of a record's rejection,
and is null for an accepted record.

A stage is a computation whose results are stored in Parquet files called shards. A source is one of the recipe's
inputs, such as a table. Ingest is the step that reads the sources' rows. The scratch folder is the run's temporary
folder. The queries use these other columns of `records`:

- `role` is 'clip' for an ordinary clip. `id` names the clip, and `content` is the digest of its audio.
- `path`, `cell`, `archive_key`, `start_s`, `end_s` and `channel` together say where the audio is.
- `STAGE_wanted` is true if the record needs the stage named STAGE.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from audiotok.ingest.edits.deferred_rejections import DEFERRED_VERDICT
from audiotok.io.database import Database
from audiotok.io.scratch_tables import Table
from audiotok.runtime.run_stage_group import StageGroupResults, read_with_results, runs_per_caption
from audiotok.runtime.stage_inputs import key_sql
from audiotok.stages.base import Stage
from audiotok.steps.cut.clip_speakers import CUT_FROM
from audiotok.steps.filter import FilteredPartition

# A partition that has been through every stage: its records, and the results of the stages after the last filter.
ProcessedPartition = tuple[FilteredPartition, Sequence[StageGroupResults]]

# No step after the stages reads these.
_UNUSED_COLUMNS = (
    "size",
    "mark",
    "window_s",
    "in_samples",
    "reference_uri",
    "reference_cell",
    CUT_FROM,
    DEFERRED_VERDICT,
)


def scratch_folder_of(partitions: Sequence[ProcessedPartition]) -> str:
    """Return the run's scratch folder, which all partitions share."""
    first_partition, _ = partitions[0]
    return first_partition.scratch


def gather_records(
    partitions: Sequence[ProcessedPartition], add_columns: Callable[[pa.Table], pa.Table] | None = None
) -> Table:
    """Write all records, with their stage results, to one scratch table. `add_columns` is applied to each partition."""

    def read_partitions() -> Iterator[pa.Table]:
        for partition, results in partitions:
            records = read_with_results(partition, results)
            records = records.select([name for name in records.column_names if name not in _UNUSED_COLUMNS])
            yield add_columns(records) if add_columns else records

    return Table.write(scratch_folder_of(partitions), read_partitions())


def count_rows_read(partitions: Sequence[ProcessedPartition]) -> dict[str, int]:
    """Return the number of rows of each source: the rows that ingest read, plus the rows that cutting added."""
    last_partition, _ = partitions[-1]
    counts = Counter(last_partition.ingest_totals.rows)  # ingest's counts are cumulative, so the last has the totals
    for partition, _ in partitions:
        counts += Counter(partition.added_rows)
    return counts


def count_rows_by_reason(db: Database) -> dict[Any, int]:
    """Return the number of rows that were rejected for each reason. The accepted rows are counted under None."""
    # A vote's row has two records, and is rejected if either of them is.
    query = """
        SELECT reason, count(*) FROM (
            SELECT verdict.reason FROM records WHERE role = 'clip'
            UNION ALL
            SELECT min(verdict.reason) FROM records WHERE role <> 'clip' GROUP BY source, row
        )
        GROUP BY reason ORDER BY reason"""
    return dict(db.rows(query))


def empty_caption_locations(partitions: Sequence[ProcessedPartition]) -> dict[str, Any]:
    """Return, for each stage that reads only captions, the shard and row of its result for the empty caption.

    Each value is `{"shard": file name, "row": row number}`. Trainers use that result for classifier-free guidance.
    """
    partition, later_results = partitions[0]  # every partition has the same locations
    locations: dict[str, Any] = {}
    for results in (*partition.stage_results, *later_results):
        locations |= results.empty_caption_at
    return locations


def stage_inputs_sql(stage: Stage[Any], *extra_columns: str) -> str:
    """Return a query over `records` with one row for each input of the stage, which is a clip or a caption.

    Its columns are `key` (under which the result is stored), `item` (which identifies the clip or caption), `seconds`
    and the `extra_columns`. Two copies of one audio file are different items with the same key.
    """
    wanted_records = f"FROM records WHERE {stage.name}_wanted"
    if not runs_per_caption(stage):
        clip_columns = [
            f"{key_sql(stage)} AS key",
            "hash(path, cell, start_s, end_s, archive_key, channel) AS item",
            "seconds",
            *extra_columns,
        ]
        return f"SELECT {', '.join(clip_columns)} {wanted_records}"

    # The extra columns hold lists with one value per caption, so they are unnested together with the captions.
    caption_columns = ["content", "unnest(captions) AS caption"]
    if stage.depends_on("row_language"):
        caption_columns.append("row_language")
    caption_columns += [f"unnest({column}) AS {column}" for column in extra_columns]
    return f"""
        SELECT {key_sql(stage)} AS key, key AS item, 0 AS seconds, *
        FROM (SELECT {", ".join(caption_columns)} {wanted_records})"""


def count_stage_inputs(db: Database, stages: Sequence[Stage[Any]]) -> dict[str, int]:
    """Return how many clips, or distinct captions, each stage has as inputs."""
    counts = {}
    for stage in stages:
        count = db.value(f"SELECT count(DISTINCT item) FROM ({stage_inputs_sql(stage)})")
        if not stage.depends_on("audio"):
            count += 1  # a stage that reads only captions also processes the empty caption
        counts[stage.name] = count
    return counts


def rejected_hours_by_reason(db: Database) -> dict[str, float]:
    """Return the hours of rejected clips for each reason, largest first. Clips of unknown length are not counted.

    The `where` filter's rejections are listed by column, such as "where rating".
    """
    # The detail of a `where` rejection starts with "COLUMN is ".
    query = """
        WITH rejected_clips AS (
            SELECT DISTINCT
                if(verdict.reason = 'where', 'where ' || split_part(verdict.detail, ' is ', 1), verdict.reason)
                    AS label,
                id,
                seconds
            FROM records
            WHERE role = 'clip' AND verdict IS NOT NULL
        )
        SELECT label, round(sum(seconds) / 3600, 6) AS hours
        FROM rejected_clips
        GROUP BY label
        HAVING hours > 0
        ORDER BY hours DESC, label"""
    return dict(db.rows(query))
