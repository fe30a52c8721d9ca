"""The ingest task."""

from collections.abc import Iterator

from audiotok.ingest.read_sources import IngestRound
from audiotok.pipeline.read_round import read_round
from audiotok.pipeline.run import Run
from audiotok.tasks.policy import step_task


@step_task(lambda previous, **_: "ingest more" if previous else "ingest")
def ingest(run: Run, previous: IngestRound | None) -> IngestRound:
    """Read and count the sources' rows, find their files, and cut them into partitions."""
    return read_round(run, previous)


def each_partition(run: Run) -> Iterator[tuple[IngestRound, int]]:
    ingested = None
    while ingested is None or ingested.unread:
        ingested = ingest.run(run, ingested)
        for index in range(len(ingested.partitions)):
            yield ingested, index
