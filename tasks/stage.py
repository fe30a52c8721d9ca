"""The task for any kind of stage that has no task of its own, such as a plug-in's stage.

A partition is a slice of the corpus that fits in memory. The store is the folder that holds the stages' results and the
published datasets. `group` holds the stages of one entry of the recipe's `stages`. The task's result points at a table
that says where each clip's results are stored.
"""

from audiotok.pipeline.run import get_open_run
from audiotok.runtime.run_stage_group import StageGroup, StageGroupResults, run_stage_group
from audiotok.steps.filter import FilteredPartition
from audiotok.tasks.policy import partition_task_name, step_task


def stage_task_name(partition: FilteredPartition, group: StageGroup, **_: object) -> str:
    """Return the name of a stage's task run: its key in the recipe's `stages`, and the partition's number."""
    return partition_task_name(group.name, partition.number)


@step_task(stage_task_name)
def stage(run_id: str, partition: FilteredPartition, group: StageGroup) -> StageGroupResults:
    """Compute a partition's results that are not yet in the store."""
    return run_stage_group(partition, group, get_open_run(run_id).runner)
