"""The cut task."""

from audiotok.runtime.stage_runner import StageRunner
from audiotok.steps.cut import cut_recordings as library
from audiotok.steps.cut.cut_recordings import CutConfig
from audiotok.steps.probe.probe_records import ProbeConfig, ProbedPartition
from audiotok.tasks.policy import partition_task_name, step_task


@step_task(lambda probed, **_: partition_task_name("cut", probed.number))
def cut(probed: ProbedPartition, settings: CutConfig, probing: ProbeConfig, computer: StageRunner) -> ProbedPartition:
    """Cut a partition's recordings into clips, at pauses or by their subtitles, and probe those."""
    return library.cut_recordings(probed, settings, probing, computer)
