"""The pairs task."""

from audiotok.merge.step import Merged
from audiotok.pairs.step import Pairing, Pairs, pair
from audiotok.tasks.policy import step


@step()
def pairs(merged: Merged, pairing: Pairing) -> Pairs:
    """Count the votes, mine the takes, and deal the pairs to splits."""
    return pair(merged, pairing)
