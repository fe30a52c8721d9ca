"""The ledger task. The ledger is the table that accounts for every row of the sources."""

from audiotok.steps.merge.merge_partitions import MergedCorpus
from audiotok.steps.pairs.build_pairs import PairsResult
from audiotok.steps.publish.ledger import StagedVersion, build_ledger
from audiotok.tasks.policy import step_task


@step_task()
def ledger(merged: MergedCorpus, pairs: PairsResult) -> StagedVersion:
    """List each row once, either as accepted or with the reason for its rejection."""
    return build_ledger(merged, pairs)
