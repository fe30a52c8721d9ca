"""The clap task."""

from audiotok.compute.computer import Computer
from audiotok.compute.step import Entry, Results, compute
from audiotok.filters.step import Kept
from audiotok.tasks.policy import step
from audiotok.tasks.stage import label


@step(label)
def clap(kept: Kept, entry: Entry, computer: Computer) -> Results:
    """Embed a partition's new captions and, if the recipe asks, its audio."""
    return compute(kept, entry, computer)
