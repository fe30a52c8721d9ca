"""The pairs task, which builds the preference pairs: a chosen and a rejected clip for one prompt.

A vote is a row that says which of two clips a listener preferred. Mining makes pairs by ranking the clips of one prompt
by a score.
"""

from audiotok.pipeline.run import get_open_run
from audiotok.steps.merge.merge_partitions import MergedCorpus
from audiotok.steps.pairs.build_pairs import PairsConfig, PairsResult, build_pairs
from audiotok.tasks.policy import step_task


@step_task()
def pairs(run_id: str, merged: MergedCorpus, config: PairsConfig) -> PairsResult:
    """Count the votes, mine pairs from scored clips, and assign the pairs to splits."""
    return build_pairs(merged, get_open_run(run_id).with_shared_cache(config))
