"""The probe task, which runs once for each partition.

A partition is a slice of the corpus that fits in memory.
"""

from audiotok.ingest.read_sources import IngestRound
from audiotok.pipeline.run import get_open_run
from audiotok.steps.probe.probe_records import ProbeConfig, ProbedPartition, probe_records
from audiotok.tasks.policy import partition_task_name, step_task


def _run_name(ingested: IngestRound, index: int, **_: object) -> str:
    """Return the name of this task run in Prefect's graph, such as "probe" or "probe 2"."""
    return partition_task_name("probe", ingested.partitions[index].number)


@step_task(_run_name)
def probe(run_id: str, ingested: IngestRound, index: int, config: ProbeConfig) -> ProbedPartition:
    """Hash and decode a partition's new files, to measure their length and level and to find the broken ones."""
    return probe_records(ingested.partitions[index], config, get_open_run(run_id).runner)
