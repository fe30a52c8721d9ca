"""The count task, which ends a run that has `only` or `shard`. It takes the place of merging and publishing.

A partition is a slice of the corpus that fits in memory.
"""

from collections.abc import Sequence

from audiotok.pipeline.part_totals import PartTotals, finish_part
from audiotok.pipeline.run import get_open_run
from audiotok.steps.merge.corpus_records import ProcessedPartition
from audiotok.tasks.policy import step_task


@step_task()
def count(run_id: str, partitions: Sequence[ProcessedPartition]) -> PartTotals:
    """Save the stages' indexes, and count the rows and the results of this part of the work."""
    return finish_part(get_open_run(run_id), partitions)
