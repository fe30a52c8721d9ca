"""The pairs task."""

from audiotok.merge.step import MergedCorpus
from audiotok.pairs.step import PairsConfig, PairsResult, build_pairs
from audiotok.tasks.policy import step_task


@step_task()
def pairs(merged: MergedCorpus, pairing: PairsConfig) -> PairsResult:
    """Count the votes, mine the takes, and deal the pairs to splits."""
    return build_pairs(merged, pairing)
