"""The edit task, which runs once for each partition if the recipe's edits file has any edits.

A partition is a slice of the corpus that fits in memory.
"""

from audiotok.steps.edit import EditConfig, apply_edits
from audiotok.steps.probe.probe_records import ProbedPartition
from audiotok.tasks.policy import partition_task_name, step_task


def _run_name(partition: ProbedPartition, **_: object) -> str:
    """Return the name of this task run in Prefect's graph, such as "edit" or "edit 2"."""
    return partition_task_name("edit", partition.number)


@step_task(_run_name)
def edit(partition: ProbedPartition, config: EditConfig) -> ProbedPartition:
    """Drop, keep and correct a partition's clips, as the edits file says."""
    return apply_edits(partition, config)
