"""The merge task, which is the first to need the whole corpus.

A partition is a slice of the corpus that fits in memory.
"""

from collections.abc import Sequence

from audiotok.pipeline.run import get_open_run
from audiotok.steps.merge.corpus_records import ProcessedPartition
from audiotok.steps.merge.merge_partitions import MergeConfig, MergedCorpus, merge_partitions
from audiotok.tasks.policy import step_task


@step_task()
def merge(run_id: str, partitions: Sequence[ProcessedPartition], config: MergeConfig) -> MergedCorpus:
    """Join the partitions, merge the rows that name the same clip, and find duplicate audio."""
    run = get_open_run(run_id)
    return merge_partitions(partitions, run.with_shared_cache(config), run.runner)
