"""The clap task."""

from audiotok.runtime.run_stage_group import StageGroup, StageGroupResults, run_stage_group
from audiotok.runtime.stage_runner import StageRunner
from audiotok.steps.filter import FilteredPartition
from audiotok.tasks.policy import step_task
from audiotok.tasks.stage import stage_task_name


@step_task(stage_task_name)
def clap(kept: FilteredPartition, entry: StageGroup, computer: StageRunner) -> StageGroupResults:
    """Embed a partition's new captions and, if the recipe asks, its audio."""
    return run_stage_group(kept, entry, computer)
