"""The ingest task."""

from collections.abc import Iterator

from audiotok.ingest import step as library
from audiotok.ingest.step import Ingested, Sources
from audiotok.tasks.policy import step


@step(lambda before, **_: "ingest more" if before else "ingest")
def ingest(sources: Sources, before: Ingested | None) -> Ingested:
    """Read and count the sources' rows, find their files, and cut them into partitions."""
    return library.ingest(sources, before)


def each_partition(sources: Sources) -> Iterator[tuple[Ingested, int]]:
    """As a round and a place in it, so that Prefect sees where the partition came from."""
    return ((it, at) for it in library.each_round(sources, ingest.run) for at in range(len(it.partitions)))
