"""The codec task."""

from audiotok.compute.computer import Computer
from audiotok.compute.step import Entry, Results, compute
from audiotok.filters.step import Kept
from audiotok.tasks.policy import step
from audiotok.tasks.stage import label


@step(label)
def codec(kept: Kept, entry: Entry, computer: Computer) -> Results:
    """Encode what the store has no tokens for, of a partition's clips and pairs."""
    return compute(kept, entry, computer)
