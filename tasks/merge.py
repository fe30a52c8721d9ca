"""The merge task."""

from collections.abc import Sequence

from audiotok.compute.computer import Computer
from audiotok.merge import step as library
from audiotok.merge.records import Done
from audiotok.merge.step import Merged, Merging
from audiotok.tasks.policy import step


@step()
def merge(partitions: Sequence[Done], merging: Merging, computer: Computer) -> Merged:
    """Bring the partitions together, make one clip of the rows that name it, and find the copies."""
    return library.merge(partitions, merging, computer)
