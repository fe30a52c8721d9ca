"""The merge task."""

from collections.abc import Sequence

from audiotok.runtime.stage_runner import StageRunner
from audiotok.steps.merge import merge_partitions as library
from audiotok.steps.merge.corpus_records import ProcessedPartition
from audiotok.steps.merge.merge_partitions import MergeConfig, MergedCorpus
from audiotok.tasks.policy import step_task


@step_task()
def merge(partitions: Sequence[ProcessedPartition], merging: MergeConfig, computer: StageRunner) -> MergedCorpus:
    """Bring the partitions together, make one clip of the rows that name it, and find the copies."""
    return library.merge_partitions(partitions, merging, computer)
