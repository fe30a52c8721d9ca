"""The cut task."""

from audiotok.compute.computer import StageRunner
from audiotok.cut import step as library
from audiotok.cut.step import CutConfig
from audiotok.probe.step import ProbeConfig, ProbedPartition
from audiotok.tasks.policy import partition_task_name, step_task


@step_task(lambda probed, **_: partition_task_name("cut", probed.number))
def cut(probed: ProbedPartition, settings: CutConfig, probing: ProbeConfig, computer: StageRunner) -> ProbedPartition:
    """Cut a partition's recordings into clips, at pauses or by their subtitles, and probe those."""
    return library.cut_recordings(probed, settings, probing, computer)
