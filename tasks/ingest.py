"""The ingest task."""

from collections.abc import Iterator

from audiotok.ingest import read_sources as library
from audiotok.ingest.read_sources import IngestConfig, IngestRound
from audiotok.tasks.policy import step_task


@step_task(lambda before, **_: "ingest more" if before else "ingest")
def ingest(sources: IngestConfig, before: IngestRound | None) -> IngestRound:
    """Read and count the sources' rows, find their files, and cut them into partitions."""
    return library.ingest(sources, before)


def each_partition(sources: IngestConfig) -> Iterator[tuple[IngestRound, int]]:
    """As a round and a place in it, so that Prefect sees where the partition came from."""
    return ((it, at) for it in library.each_round(sources, ingest.run) for at in range(len(it.partitions)))
