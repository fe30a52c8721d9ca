"""Every partition's records and results, as one table."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from audiotok.io.database import Database
from audiotok.io.scratch_tables import Table
from audiotok.runtime.run_stage_group import StageGroupResults, read_with_results, runs_per_caption
from audiotok.runtime.stage_inputs import key_sql
from audiotok.stages.base import Stage
from audiotok.steps.filter import FilteredPartition

ProcessedPartition = tuple[
    FilteredPartition, Sequence[StageGroupResults]
]  # a partition that has been through every stage

_UNUSED = ("size", "mark", "window_s", "in_samples")


def gather_records(
    partitions: Sequence[ProcessedPartition], extend: Callable[[pa.Table], pa.Table] = lambda records: records
) -> Table:
    def tables() -> Iterator[pa.Table]:
        for kept, results in partitions:
            yield extend(read_with_results(kept, results).drop_columns(_UNUSED))

    return Table.write(partitions[0][0].scratch, tables())


def count_rows_read(partitions: Sequence[ProcessedPartition]) -> dict[str, int]:
    """By source: what ingest counted, and a row for each further window."""
    return sum((Counter(kept.added_rows) for kept, _ in partitions), Counter(partitions[-1][0].reading.rows))


def empty_caption_locations(partitions: Sequence[ProcessedPartition]) -> dict[str, Any]:
    kept, results = partitions[0]
    return {stage: place for it in (*kept.stage_results, *results) for stage, place in it.empty_caption_at.items()}


def stage_inputs_sql(stage: Stage[Any], *more: str) -> str:
    """SQL over `records`: a row for each `key` that a stage needs, and each `item`, a clip or a caption, that needs it.

    `more` are columns of the stage's to bring along.
    """
    wanted = f"FROM records WHERE {stage.name}_wanted"
    if not runs_per_caption(stage):
        item = "hash(path, cell, start_s, end_s, archive_key, channel)"
        return f"SELECT {', '.join([f'{key_sql(stage)} AS key, {item} AS item, seconds', *more])} {wanted}"
    each = ", ".join(["content, unnest(captions) AS caption", *(f"unnest({it}) AS {it}" for it in more)])
    return f"SELECT {key_sql(stage)} AS key, key AS item, 0 AS seconds, * FROM (SELECT {each} {wanted})"


def count_stage_inputs(db: Database, stages: Sequence[Stage[Any]]) -> dict[str, int]:
    """How many clips, or distinct captions, each stage serves. A stage that reads captions alone has the empty one."""
    return {
        stage.name: db.value(f"SELECT count(DISTINCT item) FROM ({stage_inputs_sql(stage)})")
        + (not stage.depends_on("audio"))
        for stage in stages
    }


def rejected_hours_by_reason(db: Database) -> dict[str, float]:
    """Of the rejected `records` whose length is known, by reason, and for `where`, by column. The most come first."""
    why = "if(verdict.reason = 'where', 'where ' || split_part(verdict.detail, ' is ', 1), verdict.reason)"
    each = f"SELECT DISTINCT {why} AS why, id, seconds FROM records WHERE role = 'clip' AND verdict IS NOT NULL"
    summed = f"SELECT why, round(sum(seconds) / 3600, 6) AS hours FROM ({each}) GROUP BY why HAVING hours > 0"
    return dict(db.rows(f"{summed} ORDER BY hours DESC, why"))
