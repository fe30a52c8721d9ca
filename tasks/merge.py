"""The merge task."""

from collections.abc import Sequence

from audiotok.compute.computer import StageRunner
from audiotok.merge import step as library
from audiotok.merge.records import ProcessedPartition
from audiotok.merge.step import MergeConfig, MergedCorpus
from audiotok.tasks.policy import step_task


@step_task()
def merge(partitions: Sequence[ProcessedPartition], merging: MergeConfig, computer: StageRunner) -> MergedCorpus:
    """Bring the partitions together, make one clip of the rows that name it, and find the copies."""
    return library.merge_partitions(partitions, merging, computer)
