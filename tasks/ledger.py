"""The ledger task."""

from audiotok.steps.merge.merge_partitions import MergedCorpus
from audiotok.steps.pairs.build_pairs import PairsResult
from audiotok.steps.publish.ledger import StagedVersion, build_ledger
from audiotok.tasks.policy import step_task


@step_task()
def ledger(merged: MergedCorpus, pairs: PairsResult) -> StagedVersion:
    """Enter each row once, as accepted or with the reason for its rejection."""
    return build_ledger(merged, pairs)
