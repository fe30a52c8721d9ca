"""The mel task."""

from audiotok.compute.computer import Computer
from audiotok.compute.step import Entry, Results, compute
from audiotok.filters.step import Kept
from audiotok.tasks.policy import step
from audiotok.tasks.stage import label


@step(label)
def mel(kept: Kept, entry: Entry, computer: Computer) -> Results:
    """Make the mel images that the store lacks for a partition's clips."""
    return compute(kept, entry, computer)
