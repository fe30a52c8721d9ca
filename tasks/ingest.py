"""The ingest task, which reads one round of the sources. Most corpora take a single round.

A source is one input that the recipe lists, such as a table or a folder of audio. A round is the portion of the sources
that one call of ingest reads. A partition is a slice of the corpus that fits in memory.
"""

from collections.abc import Iterator

from audiotok.ingest.read_sources import IngestRound
from audiotok.pipeline.read_round import read_round
from audiotok.pipeline.run import get_open_run
from audiotok.pipeline.run_config import RunConfig
from audiotok.tasks.policy import step_task


def _run_name(previous: IngestRound | None, **_: object) -> str:
    """Return the name of this task run in Prefect's graph. `previous` is None for the first round."""
    return "ingest more" if previous else "ingest"


@step_task(_run_name)
def ingest(config: RunConfig, previous: IngestRound | None) -> IngestRound:
    """Read and count the rows of the round after `previous`, find their files, and divide them into partitions."""
    return read_round(get_open_run(config.run_id), config, previous)


def ingest_partitions(config: RunConfig) -> Iterator[tuple[IngestRound, int]]:
    """Run the ingest task as often as needed, and yield each partition as its round and its index in that round.

    Prefect draws an edge to the next task only if that task is given the ingest task's whole result.
    """
    ingested = None
    while ingested is None or ingested.unread:
        ingested = ingest.run(config, ingested)
        for index in range(len(ingested.partitions)):
            yield ingested, index
