"""The pairs task."""

from audiotok.steps.merge.merge_partitions import MergedCorpus
from audiotok.steps.pairs.build_pairs import PairsConfig, PairsResult, build_pairs
from audiotok.tasks.policy import step_task


@step_task()
def pairs(merged: MergedCorpus, pairing: PairsConfig) -> PairsResult:
    """Count the votes, mine the takes, and deal the pairs to splits."""
    return build_pairs(merged, pairing)
