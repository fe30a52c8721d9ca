"""The codec task."""

from audiotok.runtime.run_stage_group import StageGroup, StageGroupResults, run_stage_group
from audiotok.runtime.stage_runner import StageRunner
from audiotok.steps.filter import FilteredPartition
from audiotok.tasks.policy import step_task
from audiotok.tasks.stage import stage_task_name


@step_task(stage_task_name)
def codec(kept: FilteredPartition, entry: StageGroup, computer: StageRunner) -> StageGroupResults:
    """Encode what the store has no tokens for, of a partition's clips and pairs."""
    return run_stage_group(kept, entry, computer)
