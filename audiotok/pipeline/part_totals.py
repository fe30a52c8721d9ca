"""End a run of a part of the work: save the stages' indexes, and count what the part held.

The counts take the place of the ledger, which only a run of the whole recipe can write. A clip is *waiting* if
`--only cpu` left it for a run that has a GPU. A *partition* is a slice of the corpus that fits in memory.
"""

from collections.abc import Sequence

from attrs import Factory, frozen

from audiotok.ingest.corpus_shard import FILE_HASH
from audiotok.io.database import open_database
from audiotok.pipeline.run import Run
from audiotok.runtime.run_stage_group import WAITING_FOR_GPU
from audiotok.steps.merge.corpus_records import (
    ProcessedPartition,
    count_rows_by_reason,
    count_stage_inputs,
    gather_records,
)
from audiotok.steps.merge.recording_totals import RecordingTotals, recording_warnings, total_recordings

# The detail of a waiting record's verdict is the name of the step that it waits for.
_WAITING_RECORDS_SQL = f"FROM records WHERE verdict.reason = '{WAITING_FOR_GPU}'"


@frozen
class PartTotals:
    """The counts for the summary of a run of a part. The defaults describe a shard that has no rows."""

    rows: dict[str, int] = Factory(lambda: {"read": 0, "accepted": 0, "rejected": 0})
    reject_counts: dict[str, int] = Factory(dict)  # by reason
    input_counts: dict[str, int] = Factory(dict)  # by stage
    recordings: RecordingTotals | None = None
    waiting_counts: dict[str, int] = Factory(dict)  # by the step that the records wait for
    waiting_shards: list[int] = Factory(list)  # which of the part's `gpu_runs` shards have waiting records
    warnings: list[str] = Factory(list)


def finish_part(run: Run, partitions: Sequence[ProcessedPartition]) -> PartTotals:
    """Save the indexes and the speeds for later runs, and return the totals of the part's partitions."""
    assert run.part
    if not partitions:
        return PartTotals(warnings=["No file of the corpus belongs to this shard."])
    run.runner.save()
    last_partition, _ = partitions[-1]
    with open_database(records=gather_records(partitions)) as db:
        count_by_reason = count_rows_by_reason(db)
        rows = {"read": sum(count_by_reason.values()), "accepted": count_by_reason.pop(None, 0)}
        waiting_count = count_by_reason.pop(WAITING_FOR_GPU, 0)
        rows["rejected"] = sum(count_by_reason.values())
        if not run.config.runs_models:
            rows["waiting"] = waiting_count
        waiting_counts = db.rows(f"SELECT verdict.detail, count(*) {_WAITING_RECORDS_SQL} GROUP BY ALL ORDER BY ALL")
        shards = db.rows(f"SELECT DISTINCT {FILE_HASH} % ? {_WAITING_RECORDS_SQL} ORDER BY ALL", run.part.gpu_runs)
        return PartTotals(
            rows=rows,
            reject_counts=count_by_reason,
            input_counts=count_stage_inputs(db, run.config.publish.stages),
            recordings=total_recordings(db, partitions),
            waiting_counts=dict(waiting_counts),
            waiting_shards=[index for (index,) in shards],
            warnings=[*last_partition.ingest_totals.warnings, *recording_warnings(partitions)],
        )
