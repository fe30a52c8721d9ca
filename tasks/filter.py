"""The filter task, which runs for each partition after the probe, and again after the stages that filters read.

A partition is a slice of the corpus that fits in memory. The probe is the step that hashes and decodes each file, to
find its length and level. `stage_results` holds the columns of the stages that ran just before this task, if any did.
"""

from collections.abc import Sequence

from audiotok.pipeline.run import get_open_run
from audiotok.recipe.filters.filter_set import FilterSet
from audiotok.runtime.run_stage_group import StageGroupResults
from audiotok.steps.filter import FilteredPartition, filter_records
from audiotok.steps.probe.probe_records import ProbedPartition
from audiotok.tasks.policy import partition_task_name, step_task


def _run_name(partition: ProbedPartition, stage_results: Sequence[StageGroupResults], **_: object) -> str:
    """Return the name of this task run in Prefect's graph, such as "filter 2" or "filter by clap"."""
    group_names = ", ".join(results.group_name for results in stage_results)
    return partition_task_name(f"filter by {group_names}" if stage_results else "filter", partition.number)


@step_task(_run_name, name="filter")
def filter_rows(
    run_id: str, partition: ProbedPartition, filters: FilterSet, stage_results: Sequence[StageGroupResults] = ()
) -> FilteredPartition:
    """Apply the recipe's filters to a partition, so that no later stage computes a rejected row."""
    return filter_records(partition, get_open_run(run_id).with_shared_reads(filters), stage_results)
