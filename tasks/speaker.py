"""The speaker task, which runs once for each partition.

A partition is a slice of the corpus that fits in memory. `group` holds the stages of the recipe's `speaker` entry. The
task's result points at a table that says where each clip's results are stored, and who speaks in it.
"""

from audiotok.pipeline.run import get_open_run
from audiotok.runtime.run_stage_group import StageGroupResults
from audiotok.steps.filter import FilteredPartition
from audiotok.steps.probe.probe_records import ProbeConfig
from audiotok.steps.speakers.identify_speakers import identify_speakers
from audiotok.steps.speakers.speaker_group import SpeakerGroup
from audiotok.tasks.policy import step_task
from audiotok.tasks.stage import stage_task_name


@step_task(stage_task_name)
def speaker(
    run_id: str, partition: FilteredPartition, group: SpeakerGroup, probe_config: ProbeConfig
) -> StageGroupResults:
    """Embed the voices of a partition's clips, and name their speakers."""
    return identify_speakers(partition, group, probe_config, get_open_run(run_id).runner)
