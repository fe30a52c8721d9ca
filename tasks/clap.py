"""The clap task, which runs once for each partition.

A partition is a slice of the corpus that fits in memory. The store is the folder that holds the stages' results and the
published datasets. `group` holds the stages of one entry of the recipe's `stages`. The task's result points at a table
that says where each clip's results are stored.
"""

from audiotok.pipeline.run import get_open_run
from audiotok.runtime.run_stage_group import StageGroup, StageGroupResults, run_stage_group
from audiotok.steps.filter import FilteredPartition
from audiotok.tasks.policy import step_task
from audiotok.tasks.stage import stage_task_name


@step_task(stage_task_name)
def clap(run_id: str, partition: FilteredPartition, group: StageGroup) -> StageGroupResults:
    """Embed a partition's new captions and, if the recipe asks, its new audio."""
    return run_stage_group(partition, group, get_open_run(run_id).runner)
