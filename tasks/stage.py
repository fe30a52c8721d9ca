"""The task for any kind of stage that has none of its own, such as a plug-in's."""

from audiotok.runtime.run_stage_group import StageGroup, StageGroupResults, run_stage_group
from audiotok.runtime.stage_runner import StageRunner
from audiotok.steps.filter import FilteredPartition
from audiotok.tasks.policy import partition_task_name, step_task


def stage_task_name(kept: FilteredPartition, entry: StageGroup, computer: StageRunner) -> str:
    return partition_task_name(entry.name, kept.number)


@step_task(stage_task_name)
def stage(kept: FilteredPartition, entry: StageGroup, computer: StageRunner) -> StageGroupResults:
    """Compute the results that the store lacks for a partition."""
    return run_stage_group(kept, entry, computer)
