"""The ledger task."""

from audiotok.merge.step import MergedCorpus
from audiotok.pairs.step import PairsResult
from audiotok.publish.ledger import StagedVersion, build_ledger
from audiotok.tasks.policy import step_task


@step_task()
def ledger(merged: MergedCorpus, pairs: PairsResult) -> StagedVersion:
    """Enter each row once, as accepted or with the reason for its rejection."""
    return build_ledger(merged, pairs)
