"""The filter task."""

from collections.abc import Sequence

from audiotok.recipe.filters.filter_set import FilterSet
from audiotok.runtime.run_stage_group import StageGroupResults
from audiotok.steps.filter import FilteredPartition, filter_records
from audiotok.steps.probe.probe_records import ProbedPartition
from audiotok.tasks.policy import partition_task_name, step_task


def _label(probed: ProbedPartition, filters: FilterSet, measured: Sequence[StageGroupResults]) -> str:
    return partition_task_name(
        f"filter by {', '.join(it.group_name for it in measured)}" if measured else "filter", probed.number
    )


@step_task(_label, name="filter")
def filter_rows(
    probed: ProbedPartition, filters: FilterSet, measured: Sequence[StageGroupResults] = ()
) -> FilteredPartition:
    """Put a partition's rows to the recipe's filters, so that no later stage computes a rejected one."""
    return filter_records(probed, filters, measured)
