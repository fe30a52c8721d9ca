"""The cut task, which runs once for each partition if a source has `cut`.

A partition is a slice of the corpus that fits in memory.
"""

from audiotok.pipeline.run import get_open_run
from audiotok.steps.cut.cut_config import CutConfig
from audiotok.steps.cut.cut_recordings import cut_recordings
from audiotok.steps.probe.probe_records import ProbeConfig, ProbedPartition
from audiotok.tasks.policy import partition_task_name, step_task


def _run_name(partition: ProbedPartition, **_: object) -> str:
    """Return the name of this task run in Prefect's graph, such as "cut" or "cut 2"."""
    return partition_task_name("cut", partition.number)


@step_task(_run_name)
def cut(run_id: str, partition: ProbedPartition, config: CutConfig, probe_config: ProbeConfig) -> ProbedPartition:
    """Cut a partition's recordings into clips, and probe the clips."""
    return cut_recordings(partition, config, probe_config, get_open_run(run_id).runner)
