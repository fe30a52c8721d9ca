"""The probe task."""

from audiotok.compute.computer import Computer
from audiotok.ingest.step import Ingested
from audiotok.probe import step as library
from audiotok.probe.step import Probed, Probing
from audiotok.tasks.policy import numbered, step


@step(lambda ingested, number, **_: numbered("probe", ingested.partitions[number].number))
def probe(ingested: Ingested, number: int, probing: Probing, computer: Computer) -> Probed:
    """Digest and decode a partition's new files, for their length and level and to find the broken ones."""
    return library.probe(ingested.partitions[number], probing, computer)
