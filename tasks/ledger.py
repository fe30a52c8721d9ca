"""The ledger task."""

from audiotok.merge.step import Merged
from audiotok.pairs.step import Pairs
from audiotok.publish.ledger import Draft, draw_up
from audiotok.tasks.policy import step


@step()
def ledger(merged: Merged, pairs: Pairs) -> Draft:
    """Enter each row once, as accepted or with the reason for its rejection."""
    return draw_up(merged, pairs)
