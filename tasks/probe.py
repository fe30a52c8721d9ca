"""The probe task."""

from audiotok.ingest.read_sources import IngestRound
from audiotok.runtime.stage_runner import StageRunner
from audiotok.steps.probe import probe_records as library
from audiotok.steps.probe.probe_records import ProbeConfig, ProbedPartition
from audiotok.tasks.policy import partition_task_name, step_task


@step_task(lambda ingested, number, **_: partition_task_name("probe", ingested.partitions[number].number))
def probe(ingested: IngestRound, number: int, probing: ProbeConfig, computer: StageRunner) -> ProbedPartition:
    """Digest and decode a partition's new files, for their length and level and to find the broken ones."""
    return library.probe_records(ingested.partitions[number], probing, computer)
