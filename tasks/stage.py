"""The task for any kind of stage that has none of its own, such as a plug-in's."""

from audiotok.compute.computer import Computer
from audiotok.compute.step import Entry, Results, compute
from audiotok.filters.step import Kept
from audiotok.tasks.policy import numbered, step


def label(kept: Kept, entry: Entry, computer: Computer) -> str:
    return numbered(entry.name, kept.number)


@step(label)
def stage(kept: Kept, entry: Entry, computer: Computer) -> Results:
    """Compute the results that the store lacks for a partition."""
    return compute(kept, entry, computer)
