"""The ingest task."""

from audiotok.ingest import step as library
from audiotok.ingest.step import Ingested, Sources
from audiotok.tasks.policy import step


@step()
def ingest(sources: Sources) -> Ingested:
    """Read and count every source's rows, find their files, and cut them into partitions."""
    return library.ingest(sources)
